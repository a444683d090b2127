"""From `attention_config` to the function that the denoiser calls."""
