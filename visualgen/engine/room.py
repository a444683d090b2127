"""A look at the free memory of the device and of the host, before minutes of download and load are spent."""

import gc
import logging
import os

import torch

from visualgen.errors import CheckpointError
from visualgen.execution.devices import LEAST_SM, OLD_GPU
from visualgen.execution.memory import estimate_memory
from visualgen.kernels.measure import sm_of
from visualgen.models.pipeline import Setup
from visualgen.optimize.offload import free_host_memory, require_host_memory
from visualgen.request.warm_up import warm_up_shapes

log = logging.getLogger(__name__)


def shares_host_memory(device: str) -> bool:
    """A CPU does, and so does a GPU such as the GB10, which would count the host's file cache as taken."""
    return device == "cpu" or bool(torch.cuda.get_device_properties(device).is_integrated)


def free_device_memory(device: str, local_ranks: int) -> tuple[int, str]:
    """The bytes that one rank can take, and a remark if much else is in use."""
    if shares_host_memory(device):
        return free_host_memory(pinned=device == "cuda") // local_ranks, ""
    gc.collect()  # an earlier model in this process may have been shut down, but not yet freed
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    crowded = f" of {total / 1e9:.0f} (nvidia-smi shows what holds the rest)" if free < 0.9 * total else ""
    return free, crowded


def check_room(setup: Setup) -> None:
    """Refuse weights that cannot fit, and warn of a warm-up shape that may not: that figure errs on the high side."""
    checkpoint = setup.checkpoint
    if not checkpoint.is_cosmos3:
        return
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if setup.mesh.control else 1
    free, crowded = free_device_memory(setup.device, local_ranks)
    has = f"the device ({setup.device}) has {free / 1e9:.0f} GB free{crowded}"

    need = estimate_memory(checkpoint, setup.args, checkpoint.profile.video.shape, setup.dtype.itemsize)
    if need.most_weights > free:
        raise CheckpointError(
            f"the weights of {checkpoint.name} take {need.most_weights / 1e9:.0f} GB, but {has}: try quant_config, "
            "cpu_offload_config or tp_size. `visualgen check --model MODEL --gpu NAME` prints a config that fits"
        )
    if setup.device != "cuda":
        return
    if sm_of(setup.device) < LEAST_SM:
        log.warning("A large request is likely to run out of memory on this GPU: %s", OLD_GPU)
    require_host_memory(local_ranks * need.offloaded, pinned=setup.args.cpu_offload_config.pin_memory)
    for shape in warm_up_shapes(setup.args, checkpoint):
        least = estimate_memory(checkpoint, setup.args, shape).least
        if least > free:
            log.warning("A request of %s may need %.0f GB, but %s", shape, least / 1e9, has)
