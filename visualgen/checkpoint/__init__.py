"""Finds a model, reads its JSON files and fingerprints it. Nothing here loads a tensor or imports torch."""
