"""What a receipt must say of a step cache."""

from collections.abc import Iterator

from visualgen.config import CacheDiTConfig, TeaCacheConfig

RETAINED_STEPS, FEW_STEPS = 5, 8


def forced_steps(config: TeaCacheConfig | CacheDiTConfig, steps: int) -> set[int]:
    """Those that are always computed."""
    if isinstance(config, TeaCacheConfig):
        return set(range(min(RETAINED_STEPS, steps))) if config.use_ret_steps else {0, steps - 1}
    masked = config.scm_steps_mask_policy and has_mask(steps)  # a mask can end the warm-up early
    return set(range(min(1 if masked else max(config.max_warmup_steps, 1), steps)))


def has_mask(steps: int) -> bool:
    return steps >= FEW_STEPS or steps in (4, 6)


def cache_warnings(
    config: TeaCacheConfig | CacheDiTConfig, steps: int, shares: set[int], skipped: bool
) -> Iterator[str]:
    """`shares` are the steps that each denoiser took."""
    name = config.cache_backend
    for share in sorted(shares) if isinstance(config, CacheDiTConfig) and config.scm_steps_mask_policy else ():
        if not has_mask(share):
            yield f"scm_steps_mask_policy has no effect on a transformer with {share} steps, as there is no such mask"
    if not skipped and len(forced_steps(config, steps)) == steps:
        yield f"{name} can skip nothing in {steps} steps, as its settings force all of them to be computed"
    elif not skipped:
        yield f"{name} skipped nothing in {steps} steps: each changed more than its threshold allows"
    elif steps < FEW_STEPS:
        yield f"{name} reused work in a schedule of only {steps} steps, each of which changes the picture a lot"
