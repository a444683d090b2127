"""The `fast` switch: times the candidates, probes their quality, and remembers the choice."""
