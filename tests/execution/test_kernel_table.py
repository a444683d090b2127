"""The tables of kernels, asked directly. The expected names are written out, as the guides give them."""

from dataclasses import replace

import pytest

from visualgen.config import AttentionConfig
from visualgen.config.attention import HOPPER_RECIPE, RECIPES
from visualgen.config.quantization import BYTES_PER_WEIGHT
from visualgen.doctor.trials import list_attention_kernels
from visualgen.errors import ConfigError
from visualgen.execution.devices import Device
from visualgen.execution.kernels import attention_choices, can_compile_linear, choose_attention, choose_linear

AVX2 = Device("cpu", "cpu", instruction_set="avx2")
PORTABLE = Device("cpu", "cpu", instruction_set="portable")
NOT_BUILT = Device("cpu", "cpu")
INT8 = {"backend": "TRTLLM", "quant_attention_config": HOPPER_RECIPE._asdict()}
FP8 = {"backend": "CUDNN", "quant_attention_config": {"qk_dtype": "fp8"}}
NVFP4 = {"backend": "CUTEDSL", "quant_attention_config": {"qk_dtype": "nvfp4"}}
SPARSE = {"backend": "TRTLLM", "sparse_attention_config": {"algorithm": "vsa"}}
BOTH = ["flash-attn-4", "sageattention-2"]


def gpu(sm, vendors=()):
    return Device("cuda", f"sm_{sm}", sm, vendors=frozenset(vendors))


def choose(config, device, head_size=128, emulate=False):
    return choose_attention(AttentionConfig(**config), device, head_size, emulate)


@pytest.mark.parametrize(
    ("config", "device", "name", "fallback"),
    [
        ({}, AVX2, "sdpa", ""),
        ({}, gpu(90), "sdpa", ""),
        ({"backend": "FA4"}, gpu(100), "sdpa", "it is not installed (pip install --pre flash-attn-4)"),
        ({"backend": "FA4"}, gpu(100, BOTH), "flash-attn-4", ""),
        ({"backend": "FA4"}, gpu(75, BOTH), "sdpa", "no kernel for sm_75"),
        ({"backend": "FA4"}, AVX2, "sdpa", ""),
        ({}, gpu(90, BOTH), "sdpa", ""),
        (INT8, gpu(90, BOTH), "triton-int8-fp8", ""),
        ({"backend": "CUDNN"}, gpu(90), "sdpa-cudnn", ""),
        ({"backend": "CUDNN"}, AVX2, "sdpa", ""),
        (INT8, AVX2, "int8-cpu-avx2", ""),
        (INT8, PORTABLE, "int8-cpu-portable", "portable path"),
        (INT8, NOT_BUILT, "sdpa", "was not built"),
        (INT8, gpu(80), "triton-int8-fp16", "has no FP8"),
        (INT8, gpu(90), "triton-int8-fp8", ""),
        (FP8, AVX2, "emulated-fp8-fp8", "is emulated"),
        (FP8, gpu(89), "triton-fp8-fp8", ""),
        (NVFP4, gpu(120), "triton-nvfp4-fp8", ""),
        (SPARSE, AVX2, "sdpa", "skips no work"),
        (SPARSE, gpu(80), "triton-bf16-fp16", ""),
    ],
)
def test_attention_gets_its_kernel_and_a_fall_back_says_why(config, device, name, fallback):
    kernel = choose(config, device)
    assert kernel.name == name
    assert fallback in kernel.fallback if fallback else not kernel.fallback


@pytest.mark.parametrize(
    ("config", "device", "head_size", "message"),
    [
        (INT8, gpu(75), 128, r"no kernel for sm_75 \(none has\)"),
        (FP8, gpu(80), 128, "the fast recipe there is TRTLLM"),
        (NVFP4, gpu(90), 128, "no kernel for sm_90"),
        (INT8, gpu(90), 256, "head sizes up to 128, not 256"),
        (INT8, AVX2, 512, "head sizes up to 256, not 512"),
        (INT8, replace(gpu(90), has_triton=False), 128, "needs Triton"),
    ],
)
def test_what_has_no_kernel_is_refused_unless_emulation_is_asked_for(config, device, head_size, message):
    with pytest.raises(ConfigError, match=message):
        choose(config, device, head_size)
    assert choose(config, device, head_size, emulate=True).implementation == "emulated"


@pytest.mark.parametrize("sm", [75, 80, 86, 89, 90, 100, 103, 120])
def test_a_gpu_never_emulates_unasked_and_the_doctor_tries_each_kernel_that_a_config_can_get(sm):
    configs = [{}, {"backend": "CUDNN"}, SPARSE]
    for backend, recipes in RECIPES.items():
        configs += [{"backend": backend, "quant_attention_config": recipe._asdict()} for recipe in recipes]
    chosen = []
    for config in configs:
        try:
            chosen.append(choose(config, gpu(sm)))
        except ConfigError:
            continue
    assert {kernel.implementation for kernel in chosen} <= {"sdpa", "cudnn", "triton"}
    assert {kernel.name for kernel in chosen} == {kernel.name for kernel in list_attention_kernels(gpu(sm))}


ON_ADA = ["triton-int8-fp8", "triton-fp8-fp8", "triton-bf16-fp8"]


@pytest.mark.parametrize(
    ("device", "head_size", "dtype", "others"),
    [
        (AVX2, 128, "float32", ["int8-cpu-avx2"]),
        (AVX2, 512, "float32", []),
        (PORTABLE, 128, "float32", []),
        (NOT_BUILT, 128, "float32", []),
        (gpu(75), 128, "bfloat16", []),
        (gpu(80), 128, "bfloat16", ["sdpa-cudnn", "triton-int8-fp16"]),
        (gpu(89), 128, "float32", ON_ADA),
        (gpu(90), 128, "float32", [name + shape for name in ON_ADA for shape in ("", "-128x64")]),
        (gpu(89, BOTH), 128, "bfloat16", ["sdpa-cudnn", *BOTH, *ON_ADA]),
        (gpu(89, BOTH), 128, "float32", ON_ADA),
        (gpu(89, BOTH), 100, "bfloat16", ON_ADA),
        (replace(gpu(100, BOTH), has_triton=False), 128, "bfloat16", ["sdpa-cudnn", "flash-attn-4"]),
        (gpu(89, BOTH), 256, "bfloat16", []),
        (replace(gpu(90), has_triton=False), 128, "bfloat16", ["sdpa-cudnn"]),
        (gpu(120), 64, "bfloat16", ["sdpa-cudnn", *ON_ADA, "triton-mxfp8-fp8", "triton-nvfp4-fp8"]),
    ],
)
def test_the_choices_are_sdpa_and_then_each_kernel_that_really_runs(device, head_size, dtype, others):
    choices = attention_choices(device, head_size, dtype)
    assert [kernel.name for kernel in choices] == ["sdpa", *others]
    assert not any(kernel.fallback for kernel in choices)


FROM_ADA = {"INT8", "FP8", "FP8_PER_CHANNEL_PER_TOKEN"}


@pytest.mark.parametrize(
    ("device", "fast"),
    [
        (AVX2, {"INT8"}),
        (PORTABLE, set()),
        (NOT_BUILT, set()),
        (gpu(75), set()),
        (gpu(80), {"INT8"}),
        (gpu(89), FROM_ADA),
        (gpu(90), FROM_ADA | {"FP8_BLOCK_SCALES"}),
        (gpu(100), FROM_ADA | {"MXFP8", "NVFP4"}),
        (gpu(120), FROM_ADA | {"MXFP8", "NVFP4"}),
    ],
)
def test_the_weight_formats_that_are_fast_on_each_device(device, fast):
    wanted = dict.fromkeys(BYTES_PER_WEIGHT, "emulated") | {"W8A16": "weights"}
    wanted |= dict.fromkeys(fast, "cpu" if device.type == "cpu" else "torch")
    assert {algo: choose_linear(algo, device, 4096, 4096).implementation for algo in BYTES_PER_WEIGHT} == wanted


@pytest.mark.parametrize(
    ("algo", "device", "outputs", "inputs"),
    [
        ("INT8", AVX2, 16, 64),
        ("INT8", gpu(80), 8, 8),
        ("FP8", gpu(89), 16, 16),
        ("FP8_BLOCK_SCALES", gpu(90), 128, 128),
        ("NVFP4", gpu(100), 32, 32),
    ],
)
def test_a_layer_that_fills_no_whole_blocks_is_emulated(algo, device, outputs, inputs):
    assert choose_linear(algo, device, outputs, inputs).implementation != "emulated"
    assert choose_linear(algo, device, outputs // 2, inputs).implementation == "emulated"
    assert choose_linear(algo, device, outputs, inputs // 2).implementation == "emulated"


def test_only_the_integer_formats_compile_before_ada_and_none_without_a_compiler():
    assert {algo for algo in BYTES_PER_WEIGHT if can_compile_linear(algo, gpu(86))} == {"INT8", "W8A16"}
    assert all(can_compile_linear(algo, gpu(89)) for algo in BYTES_PER_WEIGHT)
    assert not can_compile_linear("INT8", replace(gpu(90), compiler_problem="there is no g++"))
