"""Cache-DiT: if the first blocks' residual has barely changed, the middle blocks' is reused.

The cache-dit package decides, and keeps the residuals. Its own wrapper would patch the model, and keep one state for
all requests and ranks.
"""

from collections.abc import Callable, Sequence

from cache_dit.caching import CachedContextManager, DBCacheConfig, TaylorSeerCalibratorConfig, steps_mask
from torch import Tensor

from visualgen.config import CacheDiTConfig
from visualgen.optimize.caches import Cache, Layer, State, run_layers
from visualgen.request.cache_notes import has_mask

SAME_NAMES = {
    *("Fn_compute_blocks", "Bn_compute_blocks", "residual_diff_threshold"),
    *("max_warmup_steps", "max_cached_steps", "max_continuous_cached_steps"),
    *("force_refresh_step_hint", "force_refresh_step_policy"),
}


class CacheDiT(Cache):
    """`whole` gathers the tokens that other ranks hold, so that all come to one decision."""

    def __init__(self, config: CacheDiTConfig, steps: int, whole: Callable[[Tensor], Tensor]) -> None:
        self.config, self.steps, self.whole = config, steps, whole
        self.managers: dict[str, CachedContextManager] = {}

    def start_step(self, name: str) -> CachedContextManager:
        if name not in self.managers:
            config, policy = self.config, self.config.scm_steps_mask_policy
            mask = steps_mask(mask_policy=policy, total_steps=self.steps) if policy and has_mask(self.steps) else None
            self.managers[name] = CachedContextManager(name)
            self.managers[name].new_context(
                name=name,
                cache_config=DBCacheConfig(
                    **config.model_dump(include=SAME_NAMES),
                    enable_separate_cfg=False,
                    steps_computation_mask=mask,
                    steps_computation_policy=config.scm_steps_policy,
                ),
                calibrator_config=TaylorSeerCalibratorConfig(taylorseer_order=config.taylorseer_order)
                if config.enable_taylorseer
                else None,
            )
        manager = self.managers[name]
        manager.set_context(name)
        manager.mark_step_begin()
        return manager

    def through(self, name: str, layers: Sequence[Layer], state: State) -> State:
        first, last = self.config.Fn_compute_blocks, len(layers) - self.config.Bn_compute_blocks
        manager, (media, text) = self.start_step(name), run_layers(layers[:first], state)
        change = self.whole(media - state[0])
        # A static mask can call for a residual that a refresh has just dropped.
        if manager.get_Fn_buffer("Fn") is not None and manager.can_cache(change, prefix="Fn"):
            manager.add_cached_step()
            state = manager.apply_cache(media, text, prefix="Bn", encoder_prefix="Bn")
        else:
            state = run_layers(layers[first:last], (media, text))
            manager.set_Fn_buffer(change, prefix="Fn")
            manager.set_Bn_buffer(state[0] - media, prefix="Bn")
            if text is not None and state[1] is not None:
                manager.set_Bn_encoder_buffer(state[1] - text, prefix="Bn")
        return run_layers(layers[last:], state)
