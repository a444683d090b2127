"""Several ranks, on torch.distributed: NCCL between GPUs, and gloo between CPUs."""
