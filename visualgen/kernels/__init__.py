"""Our own attention kernels. They need only torch, so they can be tested on a bare machine."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from visualgen.kernels.int8 import int8_attention

__all__ = ["int8_attention"]


def __getattr__(name: str) -> Any:
    """Import torch on first use: the execution plan reads arithmetic.py and library.py without it."""
    if name != "int8_attention":
        raise AttributeError(f"module 'visualgen.kernels' has no attribute {name!r}")
    from visualgen.kernels.int8 import int8_attention

    return int8_attention
