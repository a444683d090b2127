# For a published Cosmos3 model that serves only images. Without this, warm-up renders a whole
# 720p clip. Request defaults do not change.
compilation_config:
  resolutions: [[1024, 1024]]  # [height, width]
  num_frames: [1]
