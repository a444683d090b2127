"""`cache_config`: the two ways to reuse work between steps."""

from typing import Annotated, Literal

from pydantic import Field

from visualgen.config.base import Bool, Count, Int, Number, Section

Polynomial = Annotated[list[Number], Field(min_length=1)]


class TeaCacheConfig(Section):
    cache_backend: Literal["teacache"] = "teacache"
    """Skip whole steps, and extrapolate their output from the last two that were computed."""
    teacache_thresh: Annotated[Number, Field(gt=0)] = 0.2
    """Steps are skipped until their estimated change adds up to this."""
    use_ret_steps: Bool = False
    """Always compute the first five steps, instead of the first and the last."""
    coefficients: Polynomial | None = None
    """Maps the time embedding's change to the output's, highest power first; null takes published ones, if any."""
    coefficients_2: Polynomial | None = None
    """The same for a second, low-noise transformer."""


class CacheDiTConfig(Section):
    cache_backend: Literal["cache_dit"] = "cache_dit"
    """Run the first blocks, and reuse the others' residual if little has changed. It needs the cache-dit extra."""
    Fn_compute_blocks: Count = 1
    """Leading blocks that always run. Their change decides whether the rest are reused."""
    Bn_compute_blocks: Count = 0
    """Trailing blocks that always run."""
    max_warmup_steps: Count = 4
    """Leading steps that never use the cache."""
    max_cached_steps: Int = -1
    """The most steps that may use the cache; -1 for any number."""
    max_continuous_cached_steps: Annotated[Int, Field(ge=-1)] = 3
    """The most steps in a row that may use it; -1 for any number."""
    residual_diff_threshold: Annotated[Number, Field(ge=0)] = 0.24
    """The relative L1 change under which the cache is used."""
    enable_separate_cfg: Bool | None = None
    """Idle: the prompt and the negative prompt always have a cache each."""
    enable_taylorseer: Bool = False
    """Extrapolate the cached residual instead of repeating it."""
    taylorseer_order: Annotated[Int, Field(ge=1, le=4)] = 1
    """The order of that extrapolation."""
    scm_steps_mask_policy: str | None = None
    """A preset that says which steps must be computed: slow, medium, fast or ultra."""
    scm_steps_policy: Literal["dynamic", "static"] = "dynamic"
    """Whether the other steps still test the threshold, or always use the cache."""
    force_refresh_step_hint: Int | None = None
    """A step at which the cache is emptied."""
    force_refresh_step_policy: Literal["once", "repeat"] = "once"
    """Whether that happens once, or at each multiple of the step."""
