"""One file for each way to save time or memory outside attention. None knows any family of models."""
