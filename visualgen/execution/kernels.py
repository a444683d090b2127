"""The tables of kernels, each entry with what it supports, and the choice among them.

`attention/dispatch.py` and `optimize/linear.py` run what is chosen here.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from visualgen.config import AttentionConfig
from visualgen.config.attention import HOPPER_RECIPE
from visualgen.errors import ConfigError
from visualgen.execution.devices import LEAST_SM, Device
from visualgen.execution.vendors import FLASH_ATTN_4, SAGE_ATTENTION_2, Vendor
from visualgen.kernels import arithmetic, library
from visualgen.kernels.arithmetic import KEY_TILE, LONG_KEY_TILE, SAMPLES, WIDE, Arithmetic

TO_EMULATE = "--emulate (emulate=True in Python) shows its quality, slowly"
SLOW_SPARSITY = (
    "without a recipe, sparse attention runs as its reference here, which shows its quality but skips no work: "
    f"add the quant_attention_config {HOPPER_RECIPE}"
)

# What a config can ask of attention: a recipe, known by its format for Q and K, or no recipe.
QUANTIZED = ("int8", "bf16", "fp8", "mxfp8", "nvfp4")
DENSE = "dense"
SPARSE = "sparse"

CUDNN_MAX_HEAD_SIZE = 128  # that it takes on every GPU


@dataclass(frozen=True)
class AttentionKernel:
    """A kernel as it is set up for one recipe on one device."""

    name: str  # as the receipt gives it
    implementation: str  # the case of `run_kernel` that runs it
    recipe: Arithmetic | None = None  # what it computes, if it rounds anything
    fallback: str = ""  # how it falls short of what the config asked for


SDPA = AttentionKernel("sdpa", "sdpa")
# The same sums in another order. What that changes in a picture is rounding noise, which `tune` measures.
SDPA_REVERSED = AttentionKernel("sdpa-reversed", "sdpa-reversed")


def set_up_sdpa(recipe: Arithmetic | None, device: Device) -> AttentionKernel:
    return SDPA


def set_up_cudnn(recipe: Arithmetic | None, device: Device) -> AttentionKernel:
    return AttentionKernel("sdpa-cudnn", "cudnn")


def set_up_flash_attn_4(recipe: Arithmetic | None, device: Device) -> AttentionKernel:
    return AttentionKernel(FLASH_ATTN_4.name, "vendor")


def set_up_sage_attention_2(recipe: Arithmetic | None, device: Device) -> AttentionKernel:
    """Its formats and groups vary with the GPU. Hopper's recipe is the nearest of ours, and sets its limit of error."""
    return AttentionKernel(SAGE_ATTENTION_2.name, "vendor", SAMPLES[0])


def sdpa_in_place_of(name: str, reason: str) -> AttentionKernel:
    """Fall back from a vendor's kernel, and say why."""
    return replace(SDPA, fallback=f"SDPA runs in place of {name}, as {reason}")


def set_up_sparse_reference(recipe: Arithmetic | None, device: Device) -> AttentionKernel:
    return AttentionKernel("sdpa", "sdpa", fallback=SLOW_SPARSITY)


def set_up_emulation(recipe: Arithmetic | None, device: Device) -> AttentionKernel:
    fallback = f"{recipe} attention is emulated: it shows the recipe's quality, but is slower than dense attention"
    return AttentionKernel(f"emulated-{recipe}", "emulated", recipe, fallback)


def set_up_int8_cpu(recipe: Arithmetic | None, device: Device) -> AttentionKernel:
    if device.instruction_set is None:
        return AttentionKernel("sdpa", "sdpa", fallback=library.NOT_BUILT)
    fallback = library.SLOW_PATH if device.instruction_set == "portable" else ""
    return AttentionKernel(f"int8-cpu-{device.instruction_set}", "int8-cpu", recipe, fallback)


def set_up_triton(recipe: Arithmetic | None, device: Device) -> AttentionKernel:
    """Fit a recipe to the GPU, or refuse it: nobody wants a GPU to emulate unasked."""
    wanted = recipe or WIDE
    native = arithmetic.native(wanted, device.sm)
    if native is None:
        advice = "none has"
        if device.sm >= arithmetic.LEAST_SM["int8"]:
            advice = f"the fast recipe there is TRTLLM {HOPPER_RECIPE}"
        raise ConfigError(f"{wanted} attention has no kernel for sm_{device.sm} ({advice}); {TO_EMULATE}")
    if not device.has_triton:
        raise ConfigError("quantized attention on a GPU needs Triton: pip install 'visualgen[gpu]'")
    fallback = ""
    if native.v != wanted.v:
        fallback = f"sm_{device.sm} has no FP8, so attention keeps V in {native.v}"
    return AttentionKernel(f"triton-{native}", "triton", native, fallback)


@dataclass(frozen=True)
class AttentionEntry:
    """A row of the table. None stands for "any"."""

    title: str  # for messages
    set_up: Callable[[Arithmetic | None, Device], AttentionKernel]
    computes: tuple[str, ...]
    device_type: str | None = None
    backend: str | None = None  # `attention_config.backend`
    max_head_size: int | None = None
    vendor: Vendor | None = None  # whose package it needs

    def supports(self, wanted: str, backend: str, device: Device) -> bool:
        return wanted in self.computes and self.device_type in (None, device.type) and self.backend in (None, backend)

    def obstacle(self, device: Device, head_size: int, dtype: str) -> str:
        """Say why its vendor's package cannot run such a model on this device, or return ""."""
        return self.vendor.obstacle(device.vendors, device.sm, head_size, dtype) if self.vendor else ""


# The first entry that supports a config is chosen. Heads over its limit are refused: the next would only emulate.
ATTENTION_KERNELS = (
    AttentionEntry("cuDNN", set_up_cudnn, (DENSE,), "cuda", backend="CUDNN"),
    AttentionEntry("flash-attn-4", set_up_flash_attn_4, (DENSE,), "cuda", backend="FA4", vendor=FLASH_ATTN_4),
    # No config can ask for it, as it computes none of upstream's recipes exactly. `fast` times it.
    AttentionEntry("SageAttention 2", set_up_sage_attention_2, (), "cuda", vendor=SAGE_ATTENTION_2),
    AttentionEntry(
        "the GPU kernel", set_up_triton, (SPARSE, *QUANTIZED), "cuda", max_head_size=arithmetic.MAX_HEAD_SIZE
    ),
    AttentionEntry("the INT8 kernel", set_up_int8_cpu, ("int8",), "cpu", max_head_size=library.MAX_HEAD_SIZE),
    AttentionEntry("SDPA", set_up_sdpa, (DENSE,)),
    AttentionEntry("the sparse reference", set_up_sparse_reference, (SPARSE,)),
    AttentionEntry("emulation", set_up_emulation, QUANTIZED),
)


def recipe_of(config: AttentionConfig) -> Arithmetic | None:
    """Spell out what a `quant_attention_config` computes under its backend."""
    quant = config.quant_attention_config
    if quant is None:
        return None
    is_cutedsl = config.backend == "CUTEDSL"
    balance = is_cutedsl and quant.qk_dtype in ("mxfp8", "nvfp4")  # always on there, with the centring of K
    return Arithmetic(
        qk=quant.qk_dtype,
        v=quant.v_dtype,
        q_block=quant.q_block_size,
        k_block=quant.k_block_size,
        v_block=quant.v_block_size,
        smooth_k=quant.smooth_k or balance,
        balance=balance,
        peak_lag=8 if is_cutedsl else 0,
    )


def choose_attention(
    config: AttentionConfig, device: Device, head_size: int, emulate: bool = False, *, dtype: str = "bfloat16"
) -> AttentionKernel:
    """Set up the first kernel of the table that supports the config on this device.

    With `emulate`, a recipe or a sparse method passes over the kernels that are built for one type of device.
    """
    recipe = recipe_of(config)
    if recipe:
        wanted = recipe.qk
    elif config.sparse_attention_config:
        wanted = SPARSE
    else:
        wanted = DENSE

    entries = [entry for entry in ATTENTION_KERNELS if entry.supports(wanted, config.backend, device)]
    if emulate and wanted != DENSE:
        entries = [entry for entry in entries if entry.device_type is None]
    entry = entries[0]
    if entry.max_head_size and head_size > entry.max_head_size:
        raise ConfigError(f"{entry.title} takes head sizes up to {entry.max_head_size}, not {head_size}; {TO_EMULATE}")
    if obstacle := entry.obstacle(device, head_size, dtype):
        return sdpa_in_place_of(entry.title, obstacle)
    return entry.set_up(recipe, device)


def in_each_tile_shape(kernel: AttentionKernel) -> list[AttentionKernel]:
    """List a Triton kernel, and on sm_90 its twin with other GPUs' tiles of 128 queries by 64 keys."""
    if kernel.recipe is None or kernel.recipe.key_tile != LONG_KEY_TILE:
        return [kernel]
    recipe = replace(kernel.recipe, key_tile=KEY_TILE)
    return [kernel, replace(kernel, name=f"{kernel.name}-128x{KEY_TILE}", recipe=recipe)]


def attention_choices(device: Device, head_size: int, dtype: str) -> list[AttentionKernel]:
    """List the kernels that can run dense attention on this device, SDPA first. None is emulated or a slow path.

    Their names are unique and stable, so a replay can ask for one. Each must still pass `self_test`, which raises
    ConfigError if it does not.
    """
    choices = [SDPA]
    if device.type == "cpu":
        if device.instruction_set not in (None, "portable") and head_size <= library.MAX_HEAD_SIZE:
            choices.append(set_up_int8_cpu(SAMPLES[0], device))
        return choices
    if device.sm >= LEAST_SM and dtype != "float32" and head_size % 8 == 0 and head_size <= CUDNN_MAX_HEAD_SIZE:
        choices.append(set_up_cudnn(None, device))
    for entry in ATTENTION_KERNELS:
        if entry.vendor and not entry.obstacle(device, head_size, dtype):
            choices.append(entry.set_up(None, device))
    if head_size <= arithmetic.MAX_HEAD_SIZE:
        for recipe in SAMPLES:
            with suppress(ConfigError):  # this GPU is too old for it, or Triton is missing
                kernel = replace(set_up_triton(recipe, device), fallback="")  # no config asked for FP8
                choices += in_each_tile_shape(kernel)
    return choices


class LinearKernel(NamedTuple):
    """How a quantized linear layer computes."""

    algo: str  # the `quant_algo` of its weights
    # cpu is our C++ and torch its CUDA products; emulated rounds as they do, and weights leaves the input as it is.
    implementation: str

    @property
    def name(self) -> str:
        return f"{self.implementation}-{self.algo.lower()}"


@dataclass(frozen=True)
class LinearEntry:
    """A row of the table. A layer's numbers of outputs and inputs must be multiples of these."""

    kernel: LinearKernel
    output_multiple: int
    input_multiple: int
    sm: range | None = None  # the GPUs that it runs on; None if it is for the CPU

    def runs_on(self, device: Device) -> bool:
        if self.sm is None:
            return device.instruction_set not in (None, "portable")
        return device.sm in self.sm


LINEAR_KERNELS = (
    LinearEntry(LinearKernel("INT8", "cpu"), library.LINEAR_ROWS, library.LINEAR_RUN),
    LinearEntry(LinearKernel("INT8", "torch"), 8, 8, sm=range(80, 1000)),
    LinearEntry(LinearKernel("FP8", "torch"), 16, 16, sm=range(89, 1000)),
    LinearEntry(LinearKernel("FP8_PER_CHANNEL_PER_TOKEN", "torch"), 16, 16, sm=range(89, 1000)),
    LinearEntry(LinearKernel("FP8_BLOCK_SCALES", "torch"), 128, 128, sm=range(90, 91)),
    LinearEntry(LinearKernel("MXFP8", "torch"), 32, 32, sm=range(100, 1000)),
    LinearEntry(LinearKernel("NVFP4", "torch"), 32, 32, sm=range(100, 1000)),
)


def choose_linear(algo: str, device: Device, outputs: int = 0, inputs: int = 0) -> LinearKernel:
    """Pick the kernel for a layer of these sizes, or without them, for one that suits every kernel."""
    if algo == "W8A16":
        return LinearKernel(algo, "weights")
    for entry in LINEAR_KERNELS:
        fits = outputs % entry.output_multiple == 0 and inputs % entry.input_multiple == 0
        if entry.kernel.algo == algo and entry.runs_on(device) and fits:
            return entry.kernel
    return LinearKernel(algo, "emulated")


def has_fast_linear(algo: str, device: Device) -> bool:
    return choose_linear(algo, device).implementation not in ("emulated", "weights")


def can_compile_linear(algo: str, device: Device) -> bool:
    """Say whether a GPU can compile the rounding of this format's inputs.

    Before sm_89, Triton has no FP8 type, which every format but the integer ones has in its codes or its scales.
    """
    if device.compiler_problem:
        return False
    return algo in ("INT8", "W8A16") or device.sm >= arithmetic.FIRST_WITH_FP8


def name_linears(kernels: Collection[LinearKernel]) -> str:
    """Name the kernels of a model's layers as a receipt does, such as "cpu-int8+emulated-int8"."""
    return "+".join(sorted({kernel.name for kernel in kernels}))


def emulation_warnings(kernels: Collection[LinearKernel]) -> Iterator[str]:
    """Warn if any of a model's quantized layers is emulated, given the kernel of each."""
    emulated = sum(kernel.implementation == "emulated" for kernel in kernels)
    if emulated:
        algos = " and ".join(sorted({kernel.algo for kernel in kernels}))
        yield (
            f"{algos} arithmetic is emulated in {emulated} of {len(kernels)} linear layers: "
            "they are stored small, but are slower"
        )
