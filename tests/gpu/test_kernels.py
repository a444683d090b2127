"""Each variant of each kernel, small. benchmarks/gpu/kernels.py times the main ones at full size."""

import pytest
import torch

from tests.gpu.stand_ins import triton_on
from visualgen.attention.dispatch import run_kernel
from visualgen.attention.self_test import self_test
from visualgen.checkpoint.family import Heads
from visualgen.config import AttentionConfig
from visualgen.device import probe_device
from visualgen.execution.kernels import choose_attention, set_up_triton
from visualgen.kernels.arithmetic import SAMPLES, WIDE, native
from visualgen.kernels.measure import AttentionShape, draw, find_error, most_error
from visualgen.kernels.reference import emulated_attention
from visualgen.optimize.linear import QuantizedLinear
from visualgen.optimize.weight_formats import FORMATS, pack_weight

HEAD_SIZE = 128


@pytest.fixture
def gpu(device):
    with triton_on(device) as gpu:
        yield gpu


@pytest.fixture
def heads(device):
    return Heads(HEAD_SIZE, 8, 2) if device == "cuda" else Heads(HEAD_SIZE, 1, 1)


@pytest.mark.parametrize("how", SAMPLES, ids=str)
def test_a_masked_call_agrees_with_the_reference(device, gpu, heads, how, record_property):
    if not native(how, gpu.sm):
        pytest.skip(f"sm_{gpu.sm} has no such kernel")
    kernel = set_up_triton(how, gpu)
    q, k, v = draw(
        "gaussian", AttentionShape(200, 277, HEAD_SIZE, heads.queries, heads.key_values), device, torch.bfloat16
    )
    options = {"is_causal": True, "attn_mask": torch.arange(277, device=device) % 3 < 2}
    error = find_error(run_kernel(kernel, q, k, v, **options), emulated_attention(q, k, v, kernel.recipe, **options))
    record_property("relative_l1", error.relative_l1)
    assert error.relative_l1 <= most_error(how) / 2  # a GPU divides approximately, so some values round the other way


@pytest.mark.parametrize("how", [SAMPLES[0], WIDE], ids=str)
@pytest.mark.parametrize("algorithm", ["sol_attn", "vsa", "skip_softmax"])
def test_a_sparse_kernel_passes_its_self_test(device, gpu, heads, how, algorithm, record_property):
    error = self_test(set_up_triton(how, gpu), heads, device, torch.bfloat16, algorithm)
    record_property("relative_l1", error.relative_l1)
    assert error.relative_l1 <= most_error(how)


@pytest.mark.parametrize("backend", ["VANILLA", "CUDNN", "FA4"])
def test_dense_attention_and_its_log_sum_exp_pass_their_self_test(device, heads, backend):
    kernel = choose_attention(AttentionConfig(backend=backend), probe_device(device), HEAD_SIZE)
    assert self_test(kernel, heads, device, torch.bfloat16).relative_l1 <= most_error(None)


@pytest.mark.parametrize("algo", FORMATS)
def test_a_quantized_layer_is_close_to_float64(device, algo, record_property):
    """Uncompiled. The pocket model's tests run the compiled form."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(256, 512, generator=generator).to(device)
    x = torch.randn(77, 512, generator=generator).to(device, torch.bfloat16 if device == "cuda" else torch.float32)
    layer = QuantizedLinear(algo, pack_weight(weight, FORMATS[algo]), 512, probe_device(device))
    record_property("kernel", layer.kernel.name)
    with torch.no_grad():
        error = find_error(layer(x), x.double() @ weight.double().T)
    assert error.relative_l1 < (0.15 if algo == "NVFP4" else 0.05)
