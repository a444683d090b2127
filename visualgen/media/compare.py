"""How far apart two pictures or clips are."""

import math
from typing import Any

import numpy as np


def psnr(a: Any, b: Any) -> float:
    """Of uint8 arrays or CPU tensors, in dB. Infinite if they are the same."""
    error = float(np.square(np.subtract(np.asarray(a), np.asarray(b), dtype=np.float32)).mean())
    return 10 * math.log10(255**2 / error) if error else math.inf
