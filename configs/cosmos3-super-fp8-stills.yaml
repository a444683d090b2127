# Stills from Cosmos3-Super, base or 4-step, on one 80 GB H100. docs/guides/memory.md gives its peak memory.
# Nothing is offloaded: each new prompt would upload the whole model, which takes longer than making the still.
revision: fp8  # NVIDIA's calibrated FP8 weights: about half the download
compilation_config:  # or warm-up would make a whole clip
  resolutions: [[1024, 1024]]  # [height, width]
  num_frames: [1]
