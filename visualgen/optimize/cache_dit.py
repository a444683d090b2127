"""Cache-DiT: if the first blocks' residual has barely changed, the middle blocks' is reused.

The cache-dit package decides, and keeps the residuals. Its own wrapper would patch the model, and keep one state for
all requests and ranks.
"""

from collections.abc import Callable, Iterator

from cache_dit.caching import CachedContextManager, DBCacheConfig, TaylorSeerCalibratorConfig, steps_mask
from torch import Tensor

from visualgen.config import CacheDiTConfig
from visualgen.optimize.caches import Cache, HiddenStates, has_steps_mask

# The keys of our config that the package takes as they are.
SAME_NAMES = {
    "Fn_compute_blocks",
    "Bn_compute_blocks",
    "residual_diff_threshold",
    "max_warmup_steps",
    "max_cached_steps",
    "max_continuous_cached_steps",
    "force_refresh_step_hint",
    "force_refresh_step_policy",
}


def make_manager(name: str, config: CacheDiTConfig, steps: int) -> CachedContextManager:
    """Set up the package's state for one list of blocks, over so many steps."""
    mask = None
    if config.scm_steps_mask_policy and has_steps_mask(steps):
        mask = steps_mask(mask_policy=config.scm_steps_mask_policy, total_steps=steps)
    calibrator = None
    if config.enable_taylorseer:
        calibrator = TaylorSeerCalibratorConfig(taylorseer_order=config.taylorseer_order)
    settings = DBCacheConfig(
        **config.model_dump(include=SAME_NAMES),
        enable_separate_cfg=False,
        steps_computation_mask=mask,
        steps_computation_policy=config.scm_steps_policy,
    )
    manager = CachedContextManager(name)
    manager.new_context(name=name, cache_config=settings, calibrator_config=calibrator)
    return manager


class CacheDiT(Cache):
    """Leaves out the middle blocks. `gather_tokens` fetches other ranks' tokens, so that all come to one decision."""

    def __init__(self, config: CacheDiTConfig, steps: int, gather_tokens: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.config = config
        self.steps = steps
        self.gather_tokens = gather_tokens
        self.managers: dict[str, CachedContextManager] = {}  # one for each of the denoiser's lists of blocks

    def manager_for(self, layers: range) -> CachedContextManager:
        name = str(layers)
        if name not in self.managers:
            self.managers[name] = make_manager(name, self.config, self.steps)
        self.managers[name].set_context(name)
        return self.managers[name]

    def blocks_to_run(self, layers: range, hidden: HiddenStates) -> Iterator[int]:
        """Yield the first and the last blocks, and the middle ones unless their earlier residual can stand in."""
        middle_start = self.config.Fn_compute_blocks
        middle_stop = len(layers) - self.config.Bn_compute_blocks
        middle = layers[middle_start:middle_stop]
        manager = self.manager_for(layers)
        manager.mark_step_begin()

        entering = hidden.media
        yield from layers[:middle_start]
        first_residual = self.gather_tokens(hidden.media - entering)
        del entering

        # A static mask can call for a residual that a refresh has just dropped.
        if manager.get_Fn_buffer("Fn") is not None and manager.can_cache(first_residual, prefix="Fn"):
            manager.add_cached_step()
            hidden.media, hidden.text = manager.apply_cache(hidden.media, hidden.text, prefix="Bn", encoder_prefix="Bn")
            self.skipped_blocks[self.step] += len(middle)
        else:
            before = HiddenStates(hidden.media, hidden.text)
            yield from middle
            manager.set_Fn_buffer(first_residual, prefix="Fn")
            manager.set_Bn_buffer(hidden.media - before.media, prefix="Bn")
            if hidden.text is not None and before.text is not None:
                manager.set_Bn_encoder_buffer(hidden.text - before.text, prefix="Bn")
        yield from layers[middle_stop:]
