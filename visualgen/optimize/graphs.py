"""CUDA graphs: a denoiser's blocks are captured once for each shape, and then replayed without Python."""

import logging
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from visualgen.checkpoint.reader import Checkpoint
from visualgen.config import VisualGenArgs
from visualgen.execution.rules import pads_prompts

log = logging.getLogger(__name__)

KEPT = 8  # one for each size of picture, list of blocks and denoiser


class Captured(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    outputs: Any


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Graphs:
    def __init__(self) -> None:
        self.captured: dict[Hashable, Captured] = {}
        self.failure = ""  # once a capture has gone wrong, every call runs eagerly
        self.pool: Any = None

    def record(self, function: Callable[..., Any], arguments: Any) -> tuple[Callable[[], None], Any]:
        graph, self.pool = torch.cuda.CUDAGraph(), self.pool or torch.cuda.graph_pool_handle()
        with torch.cuda.graph(graph, pool=self.pool):
            outputs = function(*arguments)
        return graph.replay, outputs

    def capture(self, key: Hashable, function: Callable[..., Any], arguments: Any) -> Any:
        """The first call runs eagerly, which warms its kernels up, and gives the result that a replay must match."""
        wanted, own = function(*arguments), tree_map_only(Tensor, Tensor.clone, arguments)
        try:
            replay, outputs = self.record(function, own)
            replay()
            torch.testing.assert_close(tensors_in(outputs), tensors_in(wanted), equal_nan=True)
        except (RuntimeError, AssertionError) as error:
            self.failure = "CUDA graphs are off, as a capture failed: " + str(error).partition("\n")[0]
            log.warning("%s", self.failure)
            return wanted
        if len(self.captured) == KEPT:
            del self.captured[next(iter(self.captured))]
        self.captured[key] = Captured(replay, tensors_in(own), outputs)
        return wanted

    def run(self, name: Hashable, function: Callable[..., Any], *arguments: Any) -> Any:
        """`name` must tell apart all that the call depends on, beyond its tensors."""
        if self.failure:
            return function(*arguments)
        key = name, tuple((each.shape, each.dtype) for each in tensors_in(arguments))
        if key not in self.captured:
            return self.capture(key, function, arguments)
        captured = self.captured[key]
        for own, given in zip(captured.inputs, tensors_in(arguments), strict=True):
            own.copy_(given)
        captured.replay()
        return tree_map_only(Tensor, Tensor.clone, captured.outputs)  # the next replay writes over them


def make_graphs(args: VisualGenArgs, checkpoint: Checkpoint, device: str) -> Graphs | None:
    """None where the config does not ask for graphs, or where they are idle."""
    if args.cuda_graph_config.enable and device == "cuda" and pads_prompts(checkpoint):
        return Graphs()
    return None
