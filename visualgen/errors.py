class VisualGenError(Exception):
    pass
