"""From a sentence to a Cosmos3 prompt: the layout, the language model that fills it, and that model's decoder."""
