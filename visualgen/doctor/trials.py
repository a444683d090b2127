"""Checks that compute something: the kernels' self-tests, a picture and a clip's encoding."""

import importlib.util
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from visualgen.doctor.checks import Diagnosis, attempt
from visualgen.doctor.installation import find_device

if TYPE_CHECKING:
    from visualgen.execution.devices import Device
    from visualgen.execution.kernels import AttentionKernel

HEAD_SIZE = 128  # as in every published model
LINEAR_WIDTH = 256  # a multiple of every format's block
MOST_LINEAR_ERROR = 0.2  # NVFP4, the coarsest, rounds Gaussian data by about 13%; a wrong layout gives 100% or more
SPARSE_METHODS = ("skip_softmax", "sol_attn", "vsa")


def probe(asked: str | None) -> "Device":
    from visualgen.device import probe_device

    return probe_device(find_device(asked))


def try_attention(kernel: "AttentionKernel", device: "Device", sparse_method: str | None = None) -> str:
    """Run a kernel's self-test, and describe its error."""
    import torch

    from visualgen.attention.self_test import self_test
    from visualgen.checkpoint.family import Heads
    from visualgen.execution.plan import default_dtype

    heads = Heads(HEAD_SIZE, queries=8, key_values=2)
    return str(self_test(kernel, heads, device.type, getattr(torch, default_dtype(device)), sparse_method))


def list_attention_kernels(device: "Device") -> list["AttentionKernel"]:
    """Walk the table: SDPA, and each kernel that is built for this device, with each format that it has there."""
    from visualgen.errors import ConfigError
    from visualgen.execution.kernels import ATTENTION_KERNELS, DENSE, SDPA, SPARSE
    from visualgen.kernels.arithmetic import SAMPLES

    kernels = [SDPA]
    for entry in ATTENTION_KERNELS:
        if entry.device_type != device.type or entry.vendor:  # `check_vendors` has those
            continue
        if DENSE in entry.computes or SPARSE in entry.computes:
            with suppress(ConfigError):  # this GPU is too old for it, or Triton is missing, which its own line says
                kernels.append(entry.set_up(None, device))
        for recipe in SAMPLES:
            if recipe.qk in entry.computes:
                with suppress(ConfigError):
                    kernels.append(entry.set_up(recipe, device))
    by_name = {kernel.name: kernel for kernel in kernels}  # a kernel that was not built falls back on SDPA
    return list(by_name.values())


def check_attention(asked: str | None) -> Iterator[Diagnosis]:
    """Test each attention kernel of this device. The INT8 one and the 16-bit one also run each sparse method."""
    from visualgen.kernels.arithmetic import WIDE

    device = probe(asked)
    for kernel in list_attention_kernels(device):
        yield attempt(f"attention {kernel.name}", partial(try_attention, kernel, device))
        for method in SPARSE_METHODS:
            trial = partial(try_attention, kernel, device, method)
            if kernel.recipe == WIDE:
                yield attempt(f"attention {method}, 16 bits", trial)
            elif kernel.recipe and kernel.recipe.qk == "int8":
                yield attempt(f"attention {method}", trial)


def check_vendors(asked: str | None) -> Iterator[Diagnosis]:
    """Test flash-attn-4 and SageAttention 2, or say why this machine does not use them."""
    from visualgen.execution.kernels import ATTENTION_KERNELS
    from visualgen.execution.plan import default_dtype

    device = probe(asked)
    for entry in ATTENTION_KERNELS:
        vendor = entry.vendor
        if vendor is None:
            continue
        name = f"attention {vendor.name}"
        version = vendor.installed_version()
        if device.type != entry.device_type:
            yield Diagnosis("skip", name, "it needs a GPU")
        elif version and not vendor.is_installed():
            yield Diagnosis("skip", name, f"{vendor.package} {version} is another kernel ({vendor.how_to_install})")
        elif obstacle := entry.obstacle(device, HEAD_SIZE, default_dtype(device)):
            yield Diagnosis("skip", name, obstacle)
        else:
            found = attempt(name, partial(try_attention, entry.set_up(None, device), device))
            yield found._replace(text=f"{version}, {found.text}")


def try_weight_format(algo: str, device: "Device") -> str:
    """Run a layer on the kernel that the table gives it. A fast one must agree with emulation, and any with float64."""
    import torch

    from visualgen.execution.kernels import has_fast_linear
    from visualgen.execution.plan import default_dtype
    from visualgen.kernels.measure import find_error
    from visualgen.optimize.linear import QuantizedLinear, find_fault
    from visualgen.optimize.weight_formats import FORMATS, pack_weight

    dtype = getattr(torch, default_dtype(device))
    weight, x = torch.randn(2, LINEAR_WIDTH, LINEAR_WIDTH, generator=torch.Generator().manual_seed(0))
    layer = QuantizedLinear(algo, pack_weight(weight.to(device.type), FORMATS[algo]), LINEAR_WIDTH, device)
    name = layer.kernel.name
    if has_fast_linear(algo, device):
        fault = find_fault(layer, device.type, dtype)
        if fault:
            raise ValueError(f"{name} failed its self-test: {fault}")
    error = find_error(layer(x.to(device.type, dtype)).cpu(), x.double() @ weight.double().T)
    if not error.relative_l1 <= MOST_LINEAR_ERROR:
        raise ValueError(f"{name} has {error} against float64")
    return f"{name}, {error}"


def check_weight_formats(asked: str | None) -> Iterator[Diagnosis]:
    """Test every weight format. On a GPU they compile, if the engine's would."""
    from visualgen.device import compiler_problem
    from visualgen.optimize.weight_formats import FORMATS

    device = probe(asked)
    if device.type == "cuda":
        problem = compiler_problem(device.type)
        device = replace(device, compiler_problem=problem)
        if problem:
            yield Diagnosis("skip", "torch.compile", problem)
    for algo in FORMATS:
        yield attempt(f"weights {algo}", partial(try_weight_format, algo, device))


def check_picture(asked: str | None, path: Path) -> Iterator[Diagnosis]:
    """Have the pocket model draw a red car, and its judge look for one in the file."""
    import numpy as np
    from PIL import Image

    import visualgen as vg
    from visualgen.pocket.judge import judge

    params = vg.VisualGenParams(seed=0, extra_params={"output_type": "image"})
    config = {"compilation_config": {"skip_warmup": True}, "torch_compile_config": {"enable": False}}
    with vg.VisualGen("pocket-4step", config, device=find_device(asked)) as engine:
        engine.generate("a red car", params).save(path)
    verdict = judge(np.array(Image.open(path).convert("RGB")))
    if verdict.matches(subject="car", colour="red"):
        yield Diagnosis("ok", "picture", f"{path} shows the red car that was asked for")
    else:
        yield Diagnosis("FAIL", "picture", f"{path} should show one red car, but the judge reads {verdict}")


def check_video() -> Iterator[Diagnosis]:
    """Write a clip of one colour as MP4, and read it back."""
    import numpy as np

    from visualgen.media.video import decode_video, encode_mp4

    frames = np.full((5, 64, 96, 3), (200, 60, 30), np.uint8)
    levels = np.abs(decode_video(encode_mp4(frames, 24)).astype(int) - frames).max()
    yield Diagnosis("ok" if levels <= 3 else "FAIL", "MP4", f"a flat colour comes back within {levels} of 255 levels")


def check_opencv() -> Iterator[Diagnosis]:
    """Find the one edge in a picture that is half white. Any of OpenCV's packages will do, so none is named."""
    if not importlib.util.find_spec("cv2"):
        yield Diagnosis(
            "skip", "OpenCV", "it is not installed. Edge and blur hints need it: install the transfer extra"
        )
        return
    import cv2
    import numpy as np

    from visualgen.media.hints import compute_hint

    frame = np.zeros((16, 16, 3), np.uint8)
    frame[:, 8:] = 255
    _rows, columns = np.nonzero(compute_hint("edge", frame, "medium")[..., 0])
    if set(columns) in ({7}, {8}):
        yield Diagnosis("ok", "OpenCV", cv2.__version__)
    else:
        yield Diagnosis("FAIL", "OpenCV", f"{cv2.__version__} does not find a plain edge")
