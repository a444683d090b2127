"""Our own attention kernels. They need only torch, so they can be tested on a bare machine."""

from visualgen.kernels.int8 import int8_attention

__all__ = ["int8_attention"]
