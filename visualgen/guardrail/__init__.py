"""A word-list guardrail that explains itself, and a prediction of NVIDIA's. No torch."""

from visualgen.guardrail.matcher import Guardrail

__all__ = ["Guardrail"]
