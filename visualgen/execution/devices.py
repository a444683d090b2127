"""What planning needs to know of a device: of this machine's CPU, or of a GPU that is only named."""

import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from visualgen.errors import ConfigError, quote, suggest
from visualgen.execution.vendors import installed_vendors
from visualgen.kernels import library

RESERVE = 2e9  # bytes that no tensor gets: CUDA's context, the libraries' workspaces and the allocator's slack
LEAST_SM = 80
OLD_GPU = f"before sm_{LEAST_SM}, attention has no fused kernel for bfloat16, and may store all of its scores"
CPU_INFO = Path("/proc/cpuinfo")
BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # the last is Arm's


@dataclass(frozen=True)
class Device:
    """`visualgen.device.probe_device` asks a real one for these facts, and `Gpu.as_device` looks them up."""

    type: str  # cpu or cuda
    name: str
    sm: int = 0  # a GPU's compute capability, times ten
    instruction_set: str | None = None  # of our C++ kernels on a CPU; None if they were not built
    has_triton: bool = True
    compiler_problem: str = ""  # why torch.compile does not work on it
    shares_host_memory: bool = False
    has_bfloat16: bool = False  # of a CPU: whether it multiplies bfloat16 natively
    vendors: frozenset[str] = frozenset()  # of a GPU: the other makers' attention kernels that are installed


UNNAMED_GPU = Device("cuda", "GPU")


@cache
def read_cpu_info() -> dict[str, str]:
    """Read what Linux says of the first core. It is empty on other systems."""
    try:
        first_core, _, _ = CPU_INFO.read_text().partition("\n\n")
    except OSError:
        return {}
    lines = (line.partition(":") for line in first_core.splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def cpu_has_bfloat16() -> bool:
    """Say whether this CPU has bfloat16 instructions that torch uses. VISUALGEN_CPU_BF16 overrules the answer."""
    forced = os.environ.get("VISUALGEN_CPU_BF16")
    if forced:
        if forced not in ("0", "1"):
            raise ConfigError(f"VISUALGEN_CPU_BF16 must be 0 or 1 (got {quote(forced)})")
        return forced == "1"
    info = read_cpu_info()
    flags = info.get("flags") or info.get("Features", "")
    return not BFLOAT16_FLAGS.isdisjoint(flags.split())


def this_cpu() -> Device:
    """Describe this machine's CPU, without trying torch.compile on it."""
    try:
        instruction_set = library.instruction_set()
    except ValueError as error:  # the environment asks for one that this CPU lacks
        raise ConfigError(str(error)) from None
    return Device(
        "cpu", "cpu", instruction_set=instruction_set, shares_host_memory=True, has_bfloat16=cpu_has_bfloat16()
    )


def as_words(name: str) -> str:
    """Put a GPU's name in capitals, and join "RTX 4090" or "RTX PRO 6000" into one word."""
    joined = re.sub(r"(RTX|PRO)[ _-]", r"\1", name.upper())
    return re.sub(r"(?<=\d)[ _-](TI|ADA|NVL|LAPTOP)\b", r"\1", joined).replace("_", " ")


class Gpu(NamedTuple):
    name: str
    sm: int  # compute capability, times ten; 0 if only the memory is known
    memory_gb: float | None = None
    other_sizes: tuple[int, ...] = ()  # in which the card is also sold; empty once the size is known

    def is_called(self, name: str) -> bool:
        """Say whether `name`, which may be as nvidia-smi prints it, means this GPU."""
        return bool(re.search(rf"\b{self.name}\b", as_words(name)))

    @property
    def shares_host_memory(self) -> bool:
        return self.name == "GB10"

    def as_device(self) -> Device:
        """Describe a machine with this GPU, on which Triton and torch.compile work, and with this one's packages."""
        return Device(
            "cuda", self.name, self.sm, shares_host_memory=self.shares_host_memory, vendors=installed_vendors()
        )

    def holds(self, size: float) -> bool:
        """Say whether tensors of so many bytes fit beside what CUDA itself takes."""
        assert self.memory_gb
        return size + RESERVE <= self.memory_gb * 1e9


GPUS = [
    Gpu("A30", 80, 24),
    Gpu("A100", 80, 80, (40,)),
    Gpu("A800", 80, 80, (40,)),
    Gpu("A10", 86, 24),
    Gpu("A10G", 86, 24),
    Gpu("A40", 86, 48),
    Gpu("RTX3090", 86, 24),
    Gpu("RTX3090TI", 86, 24),
    Gpu("RTXA5000", 86, 24),
    Gpu("RTXA6000", 86, 48),
    Gpu("L4", 89, 24),
    Gpu("L20", 89, 48),
    Gpu("L40", 89, 48),
    Gpu("L40S", 89, 48),
    Gpu("RTX4080", 89, 16),
    Gpu("RTX4090", 89, 24),
    Gpu("RTX4090LAPTOP", 89, 16),
    Gpu("RTX6000ADA", 89, 48),
    Gpu("H20", 90, 96),
    Gpu("H100", 90, 80),
    Gpu("H100NVL", 90, 94),
    Gpu("H800", 90, 80),
    Gpu("H200", 90, 141),
    Gpu("H200NVL", 90, 141),
    Gpu("GH200", 90, 96, (144,)),
    Gpu("B200", 100, 180),
    Gpu("GB200", 100, 186),
    Gpu("B300", 103, 288),
    Gpu("GB300", 103, 288),
    Gpu("RTX5080", 120, 16),
    Gpu("RTX5090", 120, 32),
    Gpu("RTX5090LAPTOP", 120, 24),
    Gpu("RTXPRO6000", 120, 96),
    Gpu("GB10", 121, 128),
]


def stated_size(name: str, gpu: Gpu) -> int | None:
    """Read the memory in a name such as A100-SXM4-40GB. The last counts, as a MIG slice's follows its card's."""
    sizes = [int(size) for size in re.findall(r"(?<![A-Z\d])(\d{1,3}) ?G(?:I?B)?\b(?!\.)", as_words(name))]
    if gpu.name == "GH200":  # its name may state the host's memory, as in "GH200 480GB"
        sizes = [size for size in sizes if size in (gpu.memory_gb, *gpu.other_sizes)]
    return sizes[-1] if sizes else None


def find_gpu(name: str, memory_gb: float | None = None) -> Gpu:
    """Look up H100, sm_90, or a name as nvidia-smi prints it. `memory_gb` overrules the name."""
    if found := re.fullmatch(r"sm_?(\d{2,3})a?", name.lower()):
        return Gpu(f"sm_{found[1]}", int(found[1]), memory_gb)
    for gpu in GPUS:
        if gpu.is_called(name):
            known = memory_gb or stated_size(name, gpu)
            return gpu._replace(memory_gb=known, other_sizes=()) if known else gpu
    names = [gpu.name for gpu in GPUS]
    raise ValueError(
        f"unknown GPU {quote(name)}{suggest(name, names)}: give its compute capability and its memory, "
        f"as in --gpu sm_86 --gpu_memory 24, or one of {', '.join(names)}"
    )
