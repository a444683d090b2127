"""`attention_config`: the backend, its quantized recipes, and sparsity."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from visualgen.config.sections import Bool, Count, Number, Section, Share


class Recipe(NamedTuple):
    """One way to round Q, K and V, in the keys of `QuantAttentionConfig`."""

    qk_dtype: str
    v_dtype: str
    q_block_size: int = 0
    k_block_size: int = 0
    v_block_size: int = 0

    def __str__(self) -> str:
        return "{" + ", ".join(f"{key}: {value}" for key, value in self._asdict().items()) + "}"

    def distance(self, other: "Recipe") -> tuple[bool, int]:
        """Make a key that sorts recipes by likeness: first the format of Q and K, then how many keys differ."""
        differing_keys = sum(mine != theirs for mine, theirs in zip(self, other, strict=True))
        return self.qk_dtype != other.qk_dtype, differing_keys


HOPPER_RECIPE = Recipe("int8", "fp8", 2, 16, 1)
# What each of trtllm-serve's backends accepts. Those with block sizes for Q and K are SageAttention's.
RECIPES = {
    "TRTLLM": [
        HOPPER_RECIPE,
        Recipe("int8", "fp8", 1, 16, 1),
        Recipe("int8", "fp8", 1, 4, 1),
        Recipe("int8", "fp8", 1, 1, 1),
        Recipe("fp8", "fp8", 1, 16, 1),
        Recipe("fp8", "fp8", 1, 4, 1),
        Recipe("fp8", "fp8", 1, 1, 1),
        Recipe("bf16", "fp8"),
        Recipe("fp8", "fp8"),
    ],
    "CUDNN": [Recipe("fp8", "fp8"), Recipe("mxfp8", "mxfp8")],
    "CUTEDSL": [
        Recipe("bf16", "fp8"),
        Recipe("fp8", "fp8"),
        Recipe("mxfp8", "fp8"),
        Recipe("mxfp8", "fp8", v_block_size=1),
        Recipe("nvfp4", "fp8"),
        Recipe("nvfp4", "fp8", v_block_size=1),
    ],
    "FLASHINFER": [Recipe("mxfp8", "fp8"), Recipe("nvfp4", "fp8"), Recipe("nvfp4", "nvfp4")],
}


class QuantAttentionConfig(Section):
    qk_dtype: Literal["bf16", "int8", "fp8", "mxfp8", "nvfp4"] = "bf16"
    """The number format of Q and K."""
    v_dtype: Literal["fp8", "mxfp8", "nvfp4"] = "fp8"
    """The number format of V. The CPU's INT8 kernel has its own, and its own block sizes."""
    q_block_size: Count = 0
    """Queries that share a scale, in the Sage recipes; otherwise 0."""
    k_block_size: Count = 0
    """Keys that share a scale, in the Sage recipes; otherwise 0."""
    v_block_size: Count = 0
    """1 gives each channel of V a scale; 0 gives the whole tensor one."""
    smooth_k: Bool = False
    """Centre K before rounding it. Softmax is unchanged, and the error is usually smaller."""


class SkipSoftmaxAttentionConfig(Section):
    algorithm: Literal["skip_softmax"] = "skip_softmax"
    """Drop a tile of keys when all its scores are far below the best so far."""
    threshold_scale_factor: Number | None = None
    """Divided by the key count, the weight below which a tile is dropped. It beats target_sparsity."""
    target_sparsity: Share | None = None
    """The share of tiles to drop, through the checkpoint's calibration formula."""
    disabled_until_timestep: Share | None = None
    """Attention stays dense while the timestep, from 1 down to 0, is at least this."""


class VideoSparseAttentionConfig(Section):
    algorithm: Literal["vsa"] = "vsa"
    """Attend to the best cubes of the token grid. It is meant for a checkpoint that was trained with it."""
    vsa_sparsity: Share = 0.9
    """The share of 4x4x4 cubes that the fine stage drops."""


class SolAttentionConfig(Section):
    algorithm: Literal["sol_attn"] = "sol_attn"
    """Compute the heavy blocks of keys exactly, and let each other block's mean stand in for it."""
    tau: Number = 1.0
    """A block is computed exactly if it scores this many standard deviations above the mean."""
    thresh_type: Literal["diag", "exact"] = "diag"
    """Whether that deviation uses the keys' variances alone, or their full covariance."""
    dense_layers: list[Count] | None = None
    """Layers that always stay dense."""
    disabled_until_timestep: Annotated[Share, Field(gt=0)] | None = None
    """Attention stays dense while the timestep, from 1 down to 0, is at least this."""


SparseConfig = SkipSoftmaxAttentionConfig | VideoSparseAttentionConfig | SolAttentionConfig


class AttentionConfig(Section):
    backend: Literal["VANILLA", "TRTLLM", "CUDNN", "FLASHINFER", "CUTEDSL", "FA4"] = "VANILLA"
    """Selects the table of recipes. Without one, attention is torch's SDPA, but on a GPU FA4 runs flash-attn-4."""
    quant_attention_config: QuantAttentionConfig | None = None
    """Round Q, K and V by one of the backend's recipes."""
    sparse_attention_config: Annotated[SparseConfig, Field(discriminator="algorithm")] | None = None
    """Leave out blocks of attention that weigh little. It needs the backend TRTLLM or CUTEDSL."""

    @model_validator(mode="after")
    def _check_recipe(self) -> Self:
        """Refuse a recipe that the backend does not have, and name the nearest that it has."""
        quant = self.quant_attention_config
        if quant is None:
            return self
        if self.backend not in RECIPES:
            raise ValueError(
                f"quant_attention_config needs one of the backends {', '.join(RECIPES)} (got {self.backend})"
            )
        recipe = Recipe(**quant.model_dump(exclude={"smooth_k"}))
        if recipe not in RECIPES[self.backend]:
            nearest = min(RECIPES[self.backend], key=recipe.distance)
            raise ValueError(
                f"quant_attention_config {recipe} is no recipe of {self.backend}; the nearest is {nearest}"
            )
        if quant.smooth_k and not quant.q_block_size:
            raise ValueError(
                "quant_attention_config.smooth_k needs a Sage recipe: backend TRTLLM, q_block_size above 0"
            )
        return self

    @model_validator(mode="after")
    def _check_sparsity(self) -> Self:
        quant = self.quant_attention_config
        sparse = self.sparse_attention_config
        if sparse and self.backend not in ("TRTLLM", "CUTEDSL"):
            raise ValueError(f"sparse_attention_config needs the backend TRTLLM or CUTEDSL (got {self.backend})")
        if sparse and quant and sparse.algorithm != "skip_softmax" and not quant.q_block_size:
            raise ValueError(
                f"{sparse.algorithm} can be quantized only by a Sage recipe: backend TRTLLM, q_block_size above 0"
            )
        return self
