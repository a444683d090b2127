# Reuse the later blocks' work while the first block's barely changes. It needs the cache-dit extra,
# and more steps than a distilled model has.
cache_config:
  cache_backend: cache_dit
  residual_diff_threshold: 0.24
  enable_taylorseer: true  # extrapolate what is reused
