"""`visualgen check`'s estimates, as numbers to plot. Both are for the model's default clip."""

from visualgen.check.layouts import Layout, plan_layouts
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.config.args import ConfigLike, load_config
from visualgen.errors import CheckpointError
from visualgen.execution.memory import Estimate, estimate_memory
from visualgen.files import PathLike


def estimate(model: PathLike, config: ConfigLike) -> Estimate:
    """Estimate the memory that a Cosmos3 model needs on one GPU with this config. No weights are read."""
    checkpoint = open_checkpoint(model)
    if not checkpoint.is_cosmos3:
        raise CheckpointError(f"the memory estimate is built for Cosmos3, and {model} is {checkpoint.family.name}")
    return estimate_memory(checkpoint, load_config(config), checkpoint.profile.video.shape)


def plan(model: PathLike, ranks: int, itemsize: int = 2) -> list[Layout]:
    """List a Cosmos3 model's layouts for so many ranks, the least traffic first. `itemsize` is 4 on a CPU."""
    checkpoint = open_checkpoint(model)
    return plan_layouts(checkpoint, ranks, checkpoint.profile.video.shape, itemsize)
