# Reuse the later blocks' work while the first block's barely changes. It needs the cache-dit extra.
# These values suit the 35 steps of the model `pocket`, where the defaults lose to taking fewer steps.
cache_config:
  cache_backend: cache_dit
  max_warmup_steps: 1
  max_continuous_cached_steps: 2
  max_cached_steps: 20  # so the last steps, which draw the detail, all run
  enable_taylorseer: true  # extrapolate what is reused
  taylorseer_order: 3
