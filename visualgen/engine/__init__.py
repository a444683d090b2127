"""`VisualGen`: the model in this process, under TensorRT-LLM's offline API."""

from visualgen.engine.api import VisualGen

__all__ = ["VisualGen"]
