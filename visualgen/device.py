"""Asks torch about this machine's device."""

import importlib.util
from functools import cache

import torch

from visualgen.errors import ConfigError
from visualgen.execution.devices import Device, this_cpu
from visualgen.execution.vendors import installed_vendors
from visualgen.kernels.measure import sm_of

SHORTAGES = ("can't allocate", "CUDA error: out of memory", "STATUS_ALLOC_FAILED", "ALLOCATION_FAILED")


def choose_device(wanted: str | None) -> str:
    """Return cpu or cuda: the one that is wanted, or else cuda if there is a GPU."""
    if wanted == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"the device is cuda, but torch {torch.__version__} finds no GPU")
    if wanted:
        return wanted
    return "cuda" if torch.cuda.is_available() else "cpu"


def probe_device(device: torch.device | str) -> Device:
    """Gather the facts that planning needs. Trying the compiler takes seconds, so `compiler_problem` is apart."""
    device_type = torch.device(device).type
    if device_type == "cpu":
        return this_cpu()
    if device_type != "cuda":
        return Device(device_type, device_type)
    return Device(
        "cuda",
        torch.cuda.get_device_name(device),
        sm_of(device),
        has_triton=importlib.util.find_spec("triton") is not None,
        shares_host_memory=bool(torch.cuda.get_device_properties(device).is_integrated),
        vendors=installed_vendors(),
    )


@cache
def compiler_problem(device: str) -> str:
    """Try torch.compile, and return why it fails, or "". It needs a C++ compiler, and on a GPU Triton."""
    try:
        torch.compile(lambda x: 2 * x + 1)(torch.ones(8, device=device))
    except Exception as error:  # Dynamo, Inductor and Triton each have their own
        first_line = str(error).strip().partition("\n")[0]
        return f"torch.compile does not work here: {first_line}"
    return ""


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise a lack of memory. torch's CPU allocator, the driver, cuBLAS and cuDNN say so only in words."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(words in str(error) for words in SHORTAGES)
