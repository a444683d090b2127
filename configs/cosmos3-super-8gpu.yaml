# Cosmos3-Super, base or 4-step, in bfloat16 on eight 80 GB GPUs. docs/guides/memory.md gives its peak memory.
# With the base model, cfg_size: 2 in place of ulysses_size sends less between the GPUs.
parallel_config:
  tp_size: 4
  ulysses_size: 2
  parallel_vae_size: 8
