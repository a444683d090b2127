# Cosmos3-Nano in bfloat16 on a 24 GB card, such as an RTX 3090 or 4090, an L4 or an A10G. Nothing is rounded.
# The weights wait in the host's memory. docs/guides/memory.md gives the peak on both.
cpu_offload_config:
  enable: true
  stages: [reasoner, generator, vae]  # the generator makes way for the decoder too
