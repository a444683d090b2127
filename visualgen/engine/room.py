"""A look at the free memory of the device and of the host, before minutes of download and load are spent."""

import gc
import logging

import torch

from visualgen.errors import NoRoomError
from visualgen.execution.devices import LEAST_SM, OLD_GPU, Device
from visualgen.execution.memory import memory_needed
from visualgen.execution.plan import ExecutionPlan
from visualgen.optimize.offload import free_host_memory, require_host_memory
from visualgen.request.warm_up import warm_up_shapes

log = logging.getLogger(__name__)


def free_device_memory(device: Device, local_ranks: int) -> tuple[int, str]:
    """Return the bytes that one rank can take, and a remark if much else is in use."""
    if device.shares_host_memory:  # a GPU such as the GB10 would count the host's file cache as taken
        return free_host_memory(pinned=device.type == "cuda") // local_ranks, ""
    gc.collect()  # an earlier model in this process may have been shut down, but not yet freed
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    if free < 0.9 * total:
        return free, f" of {total / 1e9:.0f} (nvidia-smi shows what holds the rest)"
    return free, ""


def check_room(execution: ExecutionPlan, local_ranks: int = 1) -> None:
    """Refuse weights that cannot fit, and warn of a warm-up shape that may not: that figure errs on the high side."""
    checkpoint = execution.checkpoint
    args = execution.args
    device = execution.device
    if not checkpoint.is_cosmos3:
        return
    free, remark = free_device_memory(device, local_ranks)
    has = f"the device ({device.type}) has {free / 1e9:.0f} GB free{remark}"

    need = memory_needed(execution, checkpoint.profile.video.shape)
    if need.most_weights > free:
        raise NoRoomError(
            f"the weights of {checkpoint.name} take {need.most_weights / 1e9:.0f} GB, but {has}: try quant_config, "
            "cpu_offload_config or tp_size. `visualgen check --model MODEL --gpu NAME` prints a config that fits"
        )
    if device.type != "cuda":
        return
    if device.sm < LEAST_SM:
        log.warning("A large request is likely to run out of memory on this GPU: %s", OLD_GPU)
    require_host_memory(local_ranks * need.offloaded, pinned=args.cpu_offload_config.pin_memory)
    for shape in warm_up_shapes(args, checkpoint):
        least = memory_needed(execution, shape).least
        if least > free:
            log.warning("A request of %s may need %.0f GB, but %s", shape, least / 1e9, has)
