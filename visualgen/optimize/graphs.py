"""CUDA graphs: a denoiser's blocks are captured once for each shape, and then replayed without Python."""

import logging
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

log = logging.getLogger(__name__)

KEPT = 8  # one for each size of picture, list of blocks and denoiser


class CapturedGraph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]  # a replay reads these very tensors, and writes the outputs
    outputs: Any


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class CudaGraphs:
    """The graphs that a pipeline has captured. They last from one request to the next, and share one memory pool."""

    tolerance: float | None = None  # of a replay against the eager call. None is torch's own for the dtype

    def __init__(self) -> None:
        self.captured: dict[Hashable, CapturedGraph] = {}
        self.failure = ""  # once a capture has gone wrong, every call runs eagerly
        self.pool: Any = None

    def record(self, function: Callable[..., Any], arguments: Any) -> tuple[Callable[[], None], Any]:
        """Capture one call, and return the function that replays it, and the tensors that it writes."""
        if self.pool is None:
            self.pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self.pool):
            outputs = function(*arguments)
        return graph.replay, outputs

    def capture(self, key: Hashable, function: Callable[..., Any], arguments: Any) -> Any:
        """Run a call eagerly, which warms its kernels up, then capture it. The replay must match the eager result."""
        wanted = function(*arguments)
        inputs = tree_map_only(Tensor, Tensor.clone, arguments)
        try:
            replay, outputs = self.record(function, inputs)
            replay()
            torch.testing.assert_close(
                tensors_in(outputs), tensors_in(wanted), rtol=self.tolerance, atol=self.tolerance, equal_nan=True
            )
        except (RuntimeError, AssertionError) as error:
            self.failure = "CUDA graphs are off, as a capture failed: " + str(error).partition("\n")[0]
            log.warning("%s", self.failure)
            return wanted
        if len(self.captured) == KEPT:
            oldest = next(iter(self.captured))
            del self.captured[oldest]
        self.captured[key] = CapturedGraph(replay, tensors_in(inputs), outputs)
        return wanted

    def run(self, name: Hashable, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` through its graph. `name` must tell apart all that it depends on, beyond its arguments."""
        if self.failure:
            return function(*arguments)
        tensors = tensors_in(arguments)
        key = (name, tuple((tensor.shape, tensor.dtype) for tensor in tensors))
        if key not in self.captured:
            return self.capture(key, function, arguments)
        graph = self.captured[key]
        for graph_input, tensor in zip(graph.inputs, tensors, strict=True):
            graph_input.copy_(tensor)
        graph.replay()
        return tree_map_only(Tensor, Tensor.clone, graph.outputs)  # the next replay writes over them
