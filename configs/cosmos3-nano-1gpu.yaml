# Cosmos3-Nano in bfloat16 on one GPU of 32 GB or more. docs/guides/memory.md gives its peak memory.
compilation_config:
  resolutions: [[720, 1280]]  # [height, width]
  num_frames: [189]
cpu_offload_config:
  enable: true  # the half that reads the prompt then leaves the GPU; from 48 GB, set it to false
