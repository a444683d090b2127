"""Checks of what is installed: versions, settings, compilers and devices."""

import importlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from importlib import metadata

import visualgen
from visualgen.doctor.checks import Diagnosis

# pyproject.toml's dependencies, each with the module to import.
PACKAGES = {
    "accelerate": "accelerate",
    "av": "av",
    "charset-normalizer": "charset_normalizer",
    "diffusers": "diffusers",
    "einops": "einops",
    "fastapi": "fastapi",
    "fastapi-offline": "fastapi_offline",
    "filelock": "filelock",
    "ftfy": "ftfy",
    "huggingface-hub": "huggingface_hub",
    "jinja2": "jinja2",
    "numpy": "numpy",
    "packaging": "packaging",
    "pillow": "PIL.Image",
    "prometheus-client": "prometheus_client",
    "psutil": "psutil",
    "pydantic": "pydantic",
    "python-multipart": "python_multipart",
    "pyyaml": "yaml",
    "requests": "requests",
    "rich": "rich",
    "safetensors": "safetensors",
    "scipy": "scipy",
    "starlette": "starlette",
    "tokenizers": "tokenizers",
    "torch": "torch",
    "tqdm": "tqdm",
    "transformers": "transformers",
    "typer": "typer",
    "urllib3": "urllib3",
    "uvicorn": "uvicorn",
}
# Variables that change what runs. Only these are shown with their values.
SETTINGS = (
    "CUDA_VISIBLE_DEVICES",
    "DIFFUSERS_ATTN_BACKEND",
    "HF_HUB_OFFLINE",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TRITON_INTERPRET",
    "VISUALGEN_CPU_BF16",
    "VISUALGEN_CPU_ISA",
    "VISUALGEN_DEVICE",
)
PRIVATE_SETTINGS = ("HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE", "HF_TOKEN", "VISUALGEN_API_KEY")
GPU_QUERY = "--query-gpu=driver_version,name"


def describe_system() -> Iterator[Diagnosis]:
    yield Diagnosis("ok", "visualgen", visualgen.__version__)
    yield Diagnosis("ok", "Python", f"{platform.python_version()} on {platform.platform()}")
    settings = [f"{name}={os.environ[name]}" for name in SETTINGS if name in os.environ]
    settings += [f"{name} is set" for name in PRIVATE_SETTINGS if name in os.environ]
    yield Diagnosis("ok", "settings", ", ".join(settings) if settings else "none")


def accepted_range(package: str) -> str:
    """Look up the versions of a package that visualgen accepts. This is empty in a clone that was not installed."""
    installed = next(iter(metadata.distributions(name="visualgen")), None)
    if installed is None or installed.requires is None:
        return ""
    for requirement in installed.requires:
        is_conditional = ";" in requirement  # on an extra, or on the platform
        if requirement.startswith((f"{package}>", f"{package}<")) and not is_conditional:
            return requirement.removeprefix(package)
    return ""


def check_package(package: str) -> Iterator[Diagnosis]:
    """Check that a package is installed, can be imported, and has a version that we accept."""
    version = metadata.version(package)
    try:
        importlib.import_module(PACKAGES[package])
    except Exception as error:  # a broken installation can raise anything
        yield Diagnosis("FAIL", package, f"{version} cannot be imported: {type(error).__name__}: {error}")
        return
    from packaging.specifiers import SpecifierSet

    accepted = accepted_range(package)
    if SpecifierSet(accepted).contains(version, prereleases=True):
        yield Diagnosis("ok", package, version)
    else:
        yield Diagnosis("FAIL", package, f"{version}, but visualgen needs {accepted}")


def first_line_of(*command: str) -> str:
    """Run a command, and return the first line of its output. Raise if it fails."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    if result.returncode:
        raise RuntimeError(f"{command[0]} ended with code {result.returncode}: {result.stderr or result.stdout}")
    return result.stdout.partition("\n")[0]


def check_compiler() -> Iterator[Diagnosis]:
    named = shlex.split(os.environ.get("CXX", ""))
    if named:
        commands = [named]
        absent = f"CXX names {named[0]}, which is not there"
    else:
        commands = [["g++"], ["clang++"]]
        absent = "there is no g++ or clang++"
    for command in commands:
        if shutil.which(command[0]):
            yield Diagnosis("ok", "compiler", first_line_of(*command, "--version"))
            return
    yield Diagnosis("skip", "compiler", f"{absent}. Building the CPU kernel, Triton and torch.compile all need one")


def check_driver() -> Iterator[Diagnosis]:
    """Ask nvidia-smi for the driver, so that a GPU shows even if torch was built without CUDA."""
    if not shutil.which("nvidia-smi"):
        yield Diagnosis("skip", "NVIDIA driver", "there is no nvidia-smi")
        return
    try:
        yield Diagnosis("ok", "NVIDIA driver", first_line_of("nvidia-smi", GPU_QUERY, "--format=csv,noheader"))
    except RuntimeError as error:  # containers ship the program to machines that have no GPU
        yield Diagnosis("skip", "NVIDIA driver", str(error))


def find_device(asked: str | None) -> str:
    """Choose the device as the engine does. Here and below, `asked` is the one that the user named, if any."""
    from visualgen.device import choose_device
    from visualgen.request.service import asked_device

    return choose_device(asked_device(asked))


def describe_memory(free: int, total: int) -> str:
    return f"{free / 1e9:.1f} GB free of {total / 1e9:.1f}"


def describe_host() -> Iterator[Diagnosis]:
    import psutil

    memory = psutil.virtual_memory()
    yield Diagnosis("ok", "host memory", describe_memory(memory.available, memory.total))


def describe_devices(asked: str | None) -> Iterator[Diagnosis]:
    """Describe the CPU and each GPU as torch sees them, and say which runs the tests."""
    import psutil
    import torch

    from visualgen.kernels.measure import device_name
    from visualgen.optimize.offload import room_in_container

    room = room_in_container()
    if room is not None and room < psutil.virtual_memory().available:
        yield Diagnosis("ok", "container memory", f"its limit leaves {room / 1e9:.1f} GB")
    yield Diagnosis("ok", "CPU", f"{device_name('cpu')}, {torch.get_num_threads()} thread(s)")
    if torch.cuda.is_available():
        yield Diagnosis("ok", "CUDA", f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}")
        for index in range(torch.cuda.device_count()):
            major, minor = torch.cuda.get_device_capability(index)
            memory = describe_memory(*torch.cuda.mem_get_info(index))
            yield Diagnosis("ok", f"GPU {index}", f"{torch.cuda.get_device_name(index)}, sm_{major}{minor}, {memory}")
    elif torch.version.cuda:
        yield Diagnosis("skip", "CUDA", f"torch was built for {torch.version.cuda}, but finds no GPU")
    else:
        yield Diagnosis("skip", "CUDA", "this torch was built without it")
    matmul = "on" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "off"
    convolution = "on" if torch.backends.cudnn.conv.fp32_precision == "tf32" else "off"  # type: ignore[attr-defined]
    yield Diagnosis("ok", "TF32", f"{matmul} for CUDA's matrix products, {convolution} for cuDNN's convolutions")
    yield Diagnosis("ok", "device", f"{find_device(asked)} runs the tests below")


def check_cpu_kernel(asked: str | None) -> Iterator[Diagnosis]:
    from visualgen.kernels import library

    path = library.instruction_set()
    if path:
        yield Diagnosis("ok", "CPU kernel", f"{path} (this CPU can run {', '.join(library.usable_paths())})")
    elif find_device(asked) == "cpu":
        yield Diagnosis("FAIL", "CPU kernel", library.NOT_BUILT)
    else:
        yield Diagnosis("skip", "CPU kernel", library.NOT_BUILT)


def check_triton(asked: str | None) -> Iterator[Diagnosis]:
    if importlib.util.find_spec("triton"):
        import triton

        yield Diagnosis("ok", "Triton", triton.__version__)
    elif find_device(asked) == "cuda":
        yield Diagnosis("FAIL", "Triton", "it is not installed, and the GPU kernels need it: install the gpu extra")
    else:
        yield Diagnosis("skip", "Triton", "it is not installed, and only a GPU needs it")
