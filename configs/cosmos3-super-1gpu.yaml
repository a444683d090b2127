# Clips from Cosmos3-Super's bfloat16 weights, or your own fine-tune of them, on one GPU of 48 GB or more.
# With 80 GB, cosmos3-super-fp8-1gpu.yaml downloads half as much. docs/guides/memory.md gives the peaks.
quant_config:
  quant_algo: FP8  # halves the weights, a tensor at a time as it loads
  dynamic: true
cpu_offload_config:
  enable: true  # the model's two halves take turns on the GPU, and the host keeps both
  stages: [reasoner, generator]
