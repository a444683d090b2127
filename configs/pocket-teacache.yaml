# Skip whole steps of the model `pocket`, by TeaCache. Coefficients belong to one model and one schedule:
# visualgen tune MODEL --fit teacache finds yours.
cache_config:
  cache_backend: teacache
  teacache_thresh: 0.1
  coefficients: [3080.53, -711.492, 47.2378, -0.332888, 0.0346339]
