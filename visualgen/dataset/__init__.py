"""Data sets: from rows of requests to files that are scored, reviewed and exported. See docs/guides/data-sets.md."""
