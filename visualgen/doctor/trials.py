"""Checks that compute something: the kernels' self-tests, a picture and a clip's encoding."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from visualgen.doctor.findings import Finding, attempt
from visualgen.doctor.hardware import find_device

if TYPE_CHECKING:
    from visualgen.attention.select import Kernel

HEAD_SIZE = 128  # as in every published model
LINEAR_WIDTH = 256  # a multiple of every format's block
MOST_LINEAR_ERROR = 0.2  # NVFP4, the coarsest, rounds Gaussian data by about 13%; a wrong layout gives 100% or more
SPARSE_METHODS = ("skip_softmax", "sol_attn", "vsa")


def try_attention(kernel: "Kernel", device: str, sparse: str | None = None) -> str:
    from visualgen.attention.self_test import self_test
    from visualgen.checkpoint.family import Heads
    from visualgen.models.device import dtype_on

    return str(self_test(kernel, Heads(HEAD_SIZE, queries=8, key_values=2), device, dtype_on(device), sparse))


def check_attention(asked: str | None) -> Iterator[Finding]:
    """Dense attention, then each recipe that has a fast kernel here. The INT8 one also runs each sparse method."""
    from visualgen.attention.select import on_cpu, on_gpu, select_kernel
    from visualgen.config import AttentionConfig
    from visualgen.kernels import arithmetic
    from visualgen.kernels.arithmetic import SAMPLES
    from visualgen.kernels.measure import sm_of

    device = find_device(asked)
    dense = select_kernel(AttentionConfig(), device, HEAD_SIZE)
    yield attempt(f"attention {dense.name}", partial(try_attention, dense, device))
    if device == "cuda":
        sm = sm_of(device)
        kernels = [on_gpu(how, sm, HEAD_SIZE) for how in SAMPLES if arithmetic.native(how, sm)]
    else:
        kernels = [on_cpu(how, HEAD_SIZE) for how in SAMPLES if how.qk == "int8"]
    for kernel in kernels:
        if kernel.how is None:  # the CPU kernel was not built, which its own line says
            continue
        yield attempt(f"attention {kernel.name}", partial(try_attention, kernel, device))
        for method in SPARSE_METHODS if kernel.how.qk == "int8" else ():
            yield attempt(f"attention {method}", partial(try_attention, kernel, device, method))


def try_weight_format(algo: str, device: str) -> str:
    """A fast kernel must agree with its emulation, and either with the product that it approximates."""
    import torch

    from visualgen.kernels.measure import find_error
    from visualgen.models.device import dtype_on
    from visualgen.optimize.linear import QuantizedLinear, describe_kernels, find_fault
    from visualgen.optimize.weight_formats import FORMATS, pack_weight

    weight, x = torch.randn(2, LINEAR_WIDTH, LINEAR_WIDTH, generator=torch.Generator().manual_seed(0))
    layer = QuantizedLinear(algo, pack_weight(weight.to(device), FORMATS[algo]), LINEAR_WIDTH, device)
    kernel_name, _ = describe_kernels([layer])
    is_fast = layer.kernel != "emulated" and not layer.exact_inputs
    if is_fast and (fault := find_fault(layer, device, dtype_on(device))):
        raise ValueError(f"{kernel_name} failed its self-test: {fault}")
    error = find_error(layer(x.to(device, dtype_on(device))).cpu(), x.double() @ weight.double().T)
    if not error.relative_l1 <= MOST_LINEAR_ERROR:
        raise ValueError(f"{kernel_name} has {error} against float64")
    return f"{kernel_name}, {error}"


def check_weight_formats(asked: str | None) -> Iterator[Finding]:
    from visualgen.optimize.weight_formats import FORMATS

    device = find_device(asked)
    for algo in FORMATS:
        yield attempt(f"weights {algo}", partial(try_weight_format, algo, device))


def check_picture(asked: str | None, path: Path) -> Iterator[Finding]:
    """The pocket model draws a red car, and its judge must see one in the file."""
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
        yield Finding("ok", "picture", f"{path} shows the red car that was asked for")
    else:
        yield Finding("FAIL", "picture", f"{path} should show one red car, but the judge reads {verdict}")


def check_video() -> Iterator[Finding]:
    import numpy as np

    from visualgen.media.video import decode_video, encode_mp4

    frames = np.full((5, 64, 96, 3), (200, 60, 30), np.uint8)
    levels = np.abs(decode_video(encode_mp4(frames, 24)).astype(int) - frames).max()
    yield Finding("ok" if levels <= 3 else "FAIL", "MP4", f"a flat colour comes back within {levels} of 255 levels")
