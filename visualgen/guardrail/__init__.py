"""A word-list guardrail that explains itself, and a prediction of NVIDIA's. No torch."""

from visualgen.guardrail.api import Guardrail

__all__ = ["Guardrail"]
