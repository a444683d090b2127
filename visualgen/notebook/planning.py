"""`visualgen check`'s estimates, as numbers to plot. Both are for the model's default clip."""

from visualgen.check.layouts import Layout, plan_layouts
from visualgen.checkpoint.memory import Estimate, estimate_memory
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.config.args import ConfigLike, load_config
from visualgen.files import PathLike


def estimate(model: PathLike, config: ConfigLike) -> Estimate:
    checkpoint = open_checkpoint(model)
    return estimate_memory(checkpoint, load_config(config), checkpoint.profile.video.shape)


def plan(model: PathLike, ranks: int, itemsize: int = 2) -> list[Layout]:
    checkpoint = open_checkpoint(model)
    return plan_layouts(checkpoint, ranks, checkpoint.profile.video.shape, itemsize)
