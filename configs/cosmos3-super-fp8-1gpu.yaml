# Clips from Cosmos3-Super, base or 4-step, on one 80 GB H100, with nothing offloaded.
# docs/guides/memory.md gives its peak memory.
revision: fp8  # NVIDIA's calibrated FP8 weights: about half the download
