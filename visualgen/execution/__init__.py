"""What runs where: from a config, a checkpoint and a device to one frozen plan. No torch, no weights."""
