# Ready as soon as the weights are loaded; the first request pays for the warm-up instead.
compilation_config:
  skip_warmup: true
