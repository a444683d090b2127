"""Attention as an `attention_config` asks for it."""

from visualgen.attention.api import attend

__all__ = ["attend"]
