"""GPUs by name."""

import re
from typing import NamedTuple

from visualgen.hints import quote, suggest


class Gpu(NamedTuple):
    name: str
    sm: int  # compute capability, times ten
    memory_gb: int | None = None  # of the largest common variant

    def is_called(self, name: str) -> bool:
        """`name` may be as nvidia-smi prints it."""
        return bool(re.search(rf"\b{self.name}\b", re.sub(r"(RTX|PRO)[ _-]", r"\1", name.upper())))


GPUS = [
    Gpu("A100", 80, 80),
    Gpu("L4", 89, 24),
    Gpu("L40S", 89, 48),
    Gpu("RTX4090", 89, 24),
    Gpu("H20", 90, 96),
    Gpu("H100", 90, 80),
    Gpu("H200", 90, 141),
    Gpu("GH200", 90, 144),
    Gpu("B200", 100, 180),
    Gpu("GB200", 100, 186),
    Gpu("B300", 103, 288),
    Gpu("GB300", 103, 288),
    Gpu("RTX5090", 120, 32),
    Gpu("RTXPRO6000", 120, 96),
    Gpu("GB10", 121, 128),
]


def find_gpu(name: str) -> Gpu:
    """Takes H100, sm_90, or a name as nvidia-smi prints it."""
    if found := re.fullmatch(r"sm_?(\d{2,3})a?", name.lower()):
        return Gpu(f"sm_{found[1]}", int(found[1]))
    for gpu in GPUS:
        if gpu.is_called(name):
            return gpu
    names = [gpu.name for gpu in GPUS]
    raise ValueError(f"unknown GPU {quote(name)}: use sm_90 or the like, or {', '.join(names)}{suggest(name, names)}")
