"""Checks of the machine, as torch sees it. `asked` is the device that the user named, if any."""

import importlib.util
from collections.abc import Iterator

from visualgen.doctor.findings import Finding


def find_device(asked: str | None) -> str:
    from visualgen.models.device import choose_device
    from visualgen.request.service import asked_device

    return choose_device(asked_device(asked))


def free_of(free: int, total: int) -> str:
    return f"{free / 1e9:.1f} GB free of {total / 1e9:.1f}"


def describe_host() -> Iterator[Finding]:
    import psutil

    memory = psutil.virtual_memory()
    yield Finding("ok", "host memory", free_of(memory.available, memory.total))


def describe_devices(asked: str | None) -> Iterator[Finding]:
    import psutil
    import torch

    from visualgen.kernels.measure import device_name
    from visualgen.optimize.offload import room_in_container

    room = room_in_container()
    if room is not None and room < psutil.virtual_memory().available:
        yield Finding("ok", "container memory", f"its limit leaves {room / 1e9:.1f} GB")
    yield Finding("ok", "CPU", f"{device_name('cpu')}, {torch.get_num_threads()} thread(s)")
    if torch.cuda.is_available():
        yield Finding("ok", "CUDA", f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}")
        for index in range(torch.cuda.device_count()):
            major, minor = torch.cuda.get_device_capability(index)
            memory = free_of(*torch.cuda.mem_get_info(index))
            yield Finding("ok", f"GPU {index}", f"{torch.cuda.get_device_name(index)}, sm_{major}{minor}, {memory}")
    elif torch.version.cuda:
        yield Finding("skip", "CUDA", f"torch was built for {torch.version.cuda}, but finds no GPU")
    else:
        yield Finding("skip", "CUDA", "this torch was built without it")
    matmul = "on" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "off"
    convolution = "on" if torch.backends.cudnn.conv.fp32_precision == "tf32" else "off"  # type: ignore[attr-defined]
    yield Finding("ok", "TF32", f"{matmul} for CUDA's matrix products, {convolution} for cuDNN's convolutions")
    yield Finding("ok", "device", f"{find_device(asked)} runs the tests below")


def check_cpu_kernel(asked: str | None) -> Iterator[Finding]:
    from visualgen.kernels import library

    if path := library.instruction_set():
        yield Finding("ok", "CPU kernel", f"{path} (this CPU can run {', '.join(library.usable_paths())})")
    else:
        yield Finding("FAIL" if find_device(asked) == "cpu" else "skip", "CPU kernel", library.NOT_BUILT)


def check_triton(asked: str | None) -> Iterator[Finding]:
    if importlib.util.find_spec("triton"):
        import triton

        yield Finding("ok", "Triton", triton.__version__)
    elif find_device(asked) == "cuda":
        yield Finding("FAIL", "Triton", "it is not installed, and the GPU kernels need it: install the gpu extra")
    else:
        yield Finding("skip", "Triton", "it is not installed, and only a GPU needs it")
