"""What is put into a stock pipeline's models, to bring their blocks, attention, weights and tokens under our plan."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.hooks import ModelHook
from diffusers import ContextParallelConfig, ParallelConfig
from diffusers.hooks.context_parallel import apply_context_parallel
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.overrides import TorchFunctionMode

from visualgen.optimize.offload import Offload
from visualgen.parallel.mesh import Mesh

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, list[Tensor]], Tensor]  # q, k, v, a mask and VSA's gates

# diffusers' blocks take no argument by which to hand them a request's attention, so it reaches them this way.
_current_attention: ContextVar[Attend] = ContextVar("attention")


@contextmanager
def attending_by(attend: Attend) -> Iterator[None]:
    """Send the self-attention of the blocks that run inside this context to `attend`."""
    token = _current_attention.set(attend)
    try:
        yield
    finally:
        _current_attention.reset(token)


def current_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, gates: list[Tensor]) -> Tensor:
    return _current_attention.get()(q, k, v, mask, gates)


@torch.library.custom_op("visualgen::attention", mutates_args=())
def current_attention_in_graph(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, gates: list[Tensor]) -> Tensor:
    """Run `current_attention` as one node of a compiled graph. Such a node must keep the strides that it promised."""
    return current_attention(q, k, v, mask, gates).transpose(1, 2).contiguous().transpose(1, 2)


@current_attention_in_graph.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *others: object) -> Tensor:
    batch, heads, tokens, _ = q.shape
    return q.new_empty(batch, tokens, heads, v.shape[3]).transpose(1, 2)


class InterceptSdpa(TorchFunctionMode):
    """While it is entered, and on that thread alone, calls of SDPA are answered by `attend`."""

    def __init__(self, attend: Attend, gates: list[Tensor]) -> None:
        super().__init__()
        self.attend = attend
        self.gates = gates

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            return self.answer(*args, **kwargs)
        if func is Tensor.unflatten:  # under a mode, torch.compile cannot follow this method's call of super()
            return torch.unflatten(*args, **kwargs)
        return func(*args, **kwargs)

    def answer(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        if options.get("is_causal") or options.get("scale") or options.get("dropout_p"):
            raise NotImplementedError(f"a denoiser's attention cannot be taken over with {options}")
        return self.attend(query, key, value, attn_mask, self.gates)


class SelfAttention(nn.Module):
    """Wraps a block's self-attention, and takes over its SDPA. `gates` are VSA's projections, if it has any."""

    def __init__(self, inner: nn.Module, gates: list[nn.Module], compiled: bool) -> None:
        super().__init__()
        self.inner = inner
        self.gates = nn.ModuleList(gates)
        self.attend = current_attention_in_graph if compiled else current_attention

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        with InterceptSdpa(self.attend, [gate(hidden_states) for gate in self.gates]):
            return self.inner(hidden_states, *args, **kwargs)


class BlockList(nn.Module):
    """Stands in for a whole list of blocks, and hands their running to `run`, so that a cache can leave some out."""

    def __init__(self, blocks: nn.ModuleList, first_layer: int, run: Callable[..., Any]) -> None:
        super().__init__()
        self.blocks = blocks
        self.layers = range(first_layer, first_layer + len(blocks))
        self.run = run

    def forward(self, hidden_states: Tensor, encoder_hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.run(self, hidden_states, encoder_hidden_states, args, kwargs)


class OffloadHook(ModelHook):
    """Fetches a component's weights before it runs. diffusers sends its inputs to the hook's `execution_device`."""

    def __init__(self, offload: Offload, component: str) -> None:
        self.offload = offload
        self.component = component
        self.execution_device = torch.device(offload.device)

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self.offload.use(self.component)
        return args, kwargs


def split_tokens(model: Any, mesh: Mesh, device: str) -> None:
    """Turn on diffusers' own Ulysses. Its `enable_parallelism` does the same, but only where there is a GPU."""
    ranks = mesh.ulysses
    # `ulysses_anything` is for counts of tokens that do not divide evenly.
    ulysses = ContextParallelConfig(ulysses_degree=ranks.size, ulysses_anything=True)
    config = ParallelConfig(context_parallel_config=ulysses)
    device_mesh = init_device_mesh(device, ulysses.mesh_shape, mesh_dim_names=ulysses.mesh_dim_names)
    config.setup(mesh.rank, ranks.size, torch.empty(0, device=device).device, mesh=device_mesh)
    model._parallel_config = config
    for processor in model.attn_processors.values():
        processor._parallel_config = config

    def gather_tokens(module: nn.Module, inputs: object, out: Tensor) -> Tensor:
        return ranks.gather(out, 1, mesh.from_all(out.shape[1]))

    # The model's own last gather fails on gloo when the shares differ in size.
    apply_context_parallel(model, ulysses, {name: step for name, step in model._cp_plan.items() if name != "proj_out"})
    model.proj_out.register_forward_hook(gather_tokens)
