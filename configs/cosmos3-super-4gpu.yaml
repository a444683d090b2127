# Cosmos3-Super, base or 4-step, on four 80 GB GPUs. docs/guides/memory.md gives its peak memory.
# Pairs of GPUs share the weights, which FP8 halves again, and the two pairs share the tokens.
quant_config:
  quant_algo: FP8
  dynamic: true
parallel_config:
  tp_size: 2
  ulysses_size: 2
  parallel_vae_size: 4
