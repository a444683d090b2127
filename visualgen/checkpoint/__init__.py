"""Finding a model and reading its JSON files. No weights are touched."""
