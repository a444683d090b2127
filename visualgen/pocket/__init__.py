"""How the bundled pocket checkpoints are made and judged: a teaching aid, outside the API promise."""
