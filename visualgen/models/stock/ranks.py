"""diffusers' own Ulysses, on our ranks. Its `enable_parallelism` does the same, but only where there is a GPU."""

from typing import Any

import torch
from diffusers import ContextParallelConfig, ParallelConfig
from diffusers.hooks.context_parallel import apply_context_parallel
from torch.distributed.device_mesh import init_device_mesh

from visualgen.parallel.mesh import Mesh


def split_tokens(model: Any, mesh: Mesh, device: str) -> None:
    ranks = mesh.ulysses.size
    split = ContextParallelConfig(ulysses_degree=ranks, ulysses_anything=True)  # for counts that do not divide evenly
    config = model._parallel_config = ParallelConfig(context_parallel_config=split)
    layout = init_device_mesh(device, split.mesh_shape, mesh_dim_names=split.mesh_dim_names)
    config.setup(mesh.rank, ranks, torch.empty(0, device=device).device, mesh=layout)
    for processor in model.attn_processors.values():
        processor._parallel_config = config
    apply_context_parallel(model, split, {name: each for name, each in model._cp_plan.items() if name != "proj_out"})
    # The plan's own last gather fails on gloo when the shares differ in size.
    model.proj_out.register_forward_hook(lambda _, __, out: mesh.ulysses.gather(out, 1, mesh.from_all(out.shape[1])))
