"""trtllm-serve's HTTP API. This process imports no torch: a worker process holds the model."""
