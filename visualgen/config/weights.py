"""The sections that change the weights: number formats and LoRA."""

from enum import StrEnum
from typing import Annotated, Any

from pydantic import Field

from visualgen.config.base import Bool, Int, Number, Section, Size


class QuantAlgo(StrEnum):
    W8A16 = "W8A16"
    W4A16 = "W4A16"
    W4A16_AWQ = "W4A16_AWQ"
    W4A8_AWQ = "W4A8_AWQ"
    W8A16_GPTQ = "W8A16_GPTQ"
    W4A16_GPTQ = "W4A16_GPTQ"
    W8A8_SQ_PER_CHANNEL = "W8A8_SQ_PER_CHANNEL"
    W8A8_SQ_PER_TENSOR_PLUGIN = "W8A8_SQ_PER_TENSOR_PLUGIN"
    W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN = "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN"
    W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN = "W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN"
    W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN = "W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN"
    W4A8_QSERVE_PER_GROUP = "W4A8_QSERVE_PER_GROUP"
    W4A8_QSERVE_PER_CHANNEL = "W4A8_QSERVE_PER_CHANNEL"
    FP8 = "FP8"
    FP8_PER_CHANNEL_PER_TOKEN = "FP8_PER_CHANNEL_PER_TOKEN"
    FP8_BLOCK_SCALES = "FP8_BLOCK_SCALES"
    INT8 = "INT8"
    MIXED_PRECISION = "MIXED_PRECISION"
    NVFP4 = "NVFP4"
    W4A8_NVFP4_FP8 = "W4A8_NVFP4_FP8"
    W4A8_MXFP4_FP8 = "W4A8_MXFP4_FP8"
    W4A8_MXFP4_MXFP8 = "W4A8_MXFP4_MXFP8"
    W4A16_MXFP4 = "W4A16_MXFP4"
    MXFP8 = "MXFP8"
    W4A16_NVFP4 = "W4A16_NVFP4"
    NVFP4_AWQ = "NVFP4_AWQ"
    NVFP4_ARC = "NVFP4_ARC"
    NO_QUANT = "NO_QUANT"


class QuantConfig(Section):
    """The typed form, which TensorRT-LLM shares with its language models."""

    quant_algo: QuantAlgo | None = None
    """The number format of weights and activations. W8A16 leaves the activations as they are."""
    exclude_modules: list[str] | None = None
    """Patterns of the modules to leave as they are."""
    group_size: Int | None = 128
    """Weights that share a scale. Each format has its own size, so this can only confirm it."""
    has_zero_point: Bool = False
    """An offset for each group, for language models. Any value but the default is refused."""
    pre_quant_scale: Bool = False
    """AWQ's scale on the activations, for language models. Any value but the default is refused."""
    smoothquant_val: Number = 0.5
    """SmoothQuant's strength, for language models. Any value but the default is refused."""
    clamp_val: list[Number] | None = None
    """Bounds on the activations, for language models. Any value but the default is refused."""
    use_meta_recipe: Bool = False
    """Meta's FP8 recipe, for language models. Any value but the default is refused."""
    kv_cache_quant_algo: QuantAlgo | None = None
    """The KV cache's format, for language models. Any value but the default is refused."""
    mamba_ssm_cache_dtype: str | None = None
    """The dtype of Mamba's state, for language models. Any value but the default is refused."""
    mamba_ssm_stochastic_rounding: Bool = False
    """Random rounding of that state, for language models. Any value but the default is refused."""
    mamba_ssm_philox_rounds: Size = 10
    """Rounds of its random generator, for language models. Any value but the default is refused."""


# As upstream, a mapping is kept as it is (ModelOpt's form), and only a QuantConfig object is typed.
Quantization = Annotated[dict[str, Any] | QuantConfig, Field(union_mode="left_to_right")]


class VAEConfig(Section):
    quant_conv_config: Quantization | None = None
    """As quant_config, for the convolutions of Wan's VAE, which Cosmos3 uses too. Only NVFP4, and emulated."""


class RuntimeLoRAConfig(Section):
    path: Annotated[str, Field(min_length=1)]
    """A .safetensors file, or a folder of them."""
    scale: Number = 1.0
    """The adapter's strength, on top of alpha / rank."""
    target_components: list[str] = []
    """The transformers to change. A model with two must name them."""
    strict: Bool = True
    """Fail if any tensor fits no module."""
    fuse_qkv: Bool = True
    """Idle: no projection is fused here, so Q, K and V each take their own adapter."""
    strip_prefixes: list[str] = []
    """More prefixes to drop from the adapter's names."""
    key_map: dict[str, str] = {}
    """Prefixes of the adapter's names, and what to replace each with."""
