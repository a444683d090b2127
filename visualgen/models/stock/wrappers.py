"""The two modules that go into a stock denoiser, and the hook that lets its components be offloaded."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.hooks import ModelHook
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from visualgen.attention.route import Attend
from visualgen.optimize.offload import Offload


class Intercept(TorchFunctionMode):
    """While it is entered, and on that thread alone, SDPA is answered by `attend`."""

    def __init__(self, attend: Attend, gates: list[Tensor]) -> None:
        super().__init__()
        self.attend, self.gates = attend, gates

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.unflatten:  # under a mode, torch.compile cannot follow this method's call of super()
            return torch.unflatten(*args, **kwargs or {})
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        return self.answer(*args, **kwargs or {})

    def answer(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        if options.get("is_causal") or options.get("scale") or options.get("dropout_p"):
            raise NotImplementedError(f"a denoiser's attention cannot be taken over with {options}")
        return self.attend(query, key, value, attn_mask, self.gates)


class Rerouted(nn.Module):
    """A block's self-attention. `gates` are VSA's projections, if the checkpoint has them."""

    def __init__(self, inner: nn.Module, attend: Attend, gates: list[nn.Module]) -> None:
        super().__init__()
        self.inner, self.attend, self.gates = inner, attend, nn.ModuleList(gates)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        with Intercept(self.attend, [gate(hidden_states) for gate in self.gates]):
            return self.inner(hidden_states, *args, **kwargs)


class Stack(nn.Module):
    """Stands in for a whole list of blocks, so that a cache can leave some out."""

    def __init__(self, blocks: nn.ModuleList, first: int, run: Callable[..., Any]) -> None:
        super().__init__()
        self.blocks, self.layers, self.run = blocks, range(first, first + len(blocks)), run

    def forward(self, hidden_states: Tensor, encoder_hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.run(self, hidden_states, encoder_hidden_states, args, kwargs)


class Fetch(ModelHook):
    """diffusers sends a component's inputs to its hook's `execution_device`, wherever its weights are."""

    def __init__(self, offload: Offload, component: str) -> None:
        self.offload, self.component, self.execution_device = offload, component, torch.device(offload.device)

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self.offload.use(self.component)
        return args, kwargs
