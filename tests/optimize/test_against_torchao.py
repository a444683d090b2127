"""Our codes and scales against torchao's, bit for bit, in the formats where the two have the same arithmetic.

torchao goes into a folder of its own, and this file runs there as a program. In the project's environment, diffusers
would import it in every process.
"""

import subprocess
import sys

import pytest
import torch

from visualgen.optimize.tensor_cores import swizzle
from visualgen.optimize.weight_formats import FORMATS, pack_weight


def share_that_differs(ours, theirs):
    ours = ours.flatten().view(torch.uint8)
    theirs = theirs.flatten().view(torch.uint8)
    return float((ours != theirs).float().mean())


def compare_with_torchao():
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
    from torchao.prototype.mx_formats.utils import to_blocked
    from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor

    torch.manual_seed(0)
    weight = torch.randn(1024, 1024) * torch.randn(1024, 1).exp()

    sharing = {"FP8": PerTensor(), "FP8_PER_CHANNEL_PER_TOKEN": PerRow(), "FP8_BLOCK_SCALES": PerBlock([128, 128])}
    for algo, granularity in sharing.items():
        ours = pack_weight(weight, FORMATS[algo])
        theirs = Float8Tensor.from_hp(weight, granularity=granularity)
        assert share_that_differs(ours.weight, theirs.qdata) == 0, algo
        assert share_that_differs(ours.weight_scale, theirs.scale) == 0, algo

    ours = pack_weight(weight, FORMATS["MXFP8"])
    scales, codes = to_mx(weight, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
    assert share_that_differs(ours.weight, codes) == 0
    assert share_that_differs(ours.weight_scale, scales) == 0

    ours = pack_weight(weight, FORMATS["NVFP4"])
    scales, codes = nvfp4_quantize(weight, 16, per_tensor_amax_to_scale(weight.abs().max()))
    assert share_that_differs(ours.weight, codes) < 1e-4  # a value on the edge between two codes may go either way
    assert share_that_differs(ours.weight_scale, scales) == 0

    ragged = torch.randint(256, (130, 6), dtype=torch.uint8)
    assert share_that_differs(swizzle(ragged), to_blocked(ragged)) == 0


@pytest.mark.slow
def test_fp8_mxfp8_and_nvfp4_are_torchaos(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", tmp_path]
    subprocess.run([*install, "torchao==0.18.0"], check=True)
    subprocess.run([sys.executable, __file__, tmp_path], check=True)


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    compare_with_torchao()
