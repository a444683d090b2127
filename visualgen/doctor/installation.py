"""Checks of the software: versions, settings and compilers."""

import importlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from importlib import metadata

import visualgen
from visualgen.doctor.findings import Diagnosis

# pyproject.toml's dependencies, each with the module to import.
PACKAGES = {
    "accelerate": "accelerate",
    "av": "av",
    "charset-normalizer": "charset_normalizer",
    "diffusers": "diffusers",
    "einops": "einops",
    "fastapi": "fastapi",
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
    "tokenizers": "tokenizers",
    "torch": "torch",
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
