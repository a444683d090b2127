"""Images, clips and sound, in and out. Pixels are uint8 RGB arrays: (H, W, 3), or (T, H, W, 3) for a clip."""
