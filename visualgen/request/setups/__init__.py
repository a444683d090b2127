"""The part of `resolve` that differs by mode. Each file refuses its mode's conflicts, and fills in a `Setup`."""
