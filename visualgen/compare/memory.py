"""How much memory a process has taken at most, and whether several models would fit at once."""

import re
import resource
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from visualgen.checkpoint.index import weighted_parts
from visualgen.checkpoint.weight_files import choose_set
from visualgen.compare.report import PeakMemory
from visualgen.engine.room import free_device_memory
from visualgen.execution.memory import memory_needed
from visualgen.execution.plan import ExecutionPlan
from visualgen.optimize.offload import free_host_memory
from visualgen.request.plan import Plan

MARGIN = 1.25  # over the estimate. A tight fit would make the decoder work in tiles, and so spoil the times
PROCESS_BYTES = 10**9  # what torch and its libraries take in each process, on the host and again on a GPU


def peak_host_bytes() -> int:
    """Return the most resident memory that this process has had."""
    with suppress(OSError):  # on Linux, `getrusage` would count the parent's peak too
        found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        if found:
            return 1024 * int(found[1])
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def take_peak_memory(device: str) -> PeakMemory:
    """Return this process's peaks since the last call. Only Linux can start the host's afresh."""
    peak = PeakMemory(host=peak_host_bytes())
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    if device == "cuda":
        peak.gpu = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
    return peak


def estimate_bytes(execution: ExecutionPlan, plans: Sequence[Plan]) -> float:
    """Estimate what one rank needs on its device. Only Cosmos3 has a real estimate: others go by their files."""
    if execution.checkpoint.is_cosmos3:
        return max(memory_needed(execution, plan.shape).total for plan in plans)
    folder = execution.checkpoint.location.with_weights()
    stored = 0
    for part, library in weighted_parts(folder).items():
        weights = choose_set(folder / part, library)
        if weights and weights.is_complete():
            stored += sum(path.stat().st_size for path in weights.files())
    return stored * execution.itemsize  # twice what 16-bit files load as, which leaves room for the activations


def offloaded_bytes(execution: ExecutionPlan, plans: Sequence[Plan]) -> float:
    """Estimate the weights that one rank keeps on the host, for its GPU."""
    if not execution.offload:
        return 0
    if execution.checkpoint.is_cosmos3:
        return memory_needed(execution, plans[0].shape).offloaded
    return estimate_bytes(execution, plans)


def fit_together(executions: Sequence[ExecutionPlan], plans: Sequence[Plan]) -> bool:
    """Say whether the memory that is free now could hold all of these models, each with its largest request."""
    device = executions[0].device
    on_host = 0.0
    on_gpu = 0.0  # on the first, which every model uses
    for execution in executions:
        ranks = execution.args.parallel_config.ranks
        on_device = MARGIN * estimate_bytes(execution, plans)
        on_host += ranks * (PROCESS_BYTES + offloaded_bytes(execution, plans))
        if device.shares_host_memory:
            on_host += ranks * on_device
        else:
            on_gpu += PROCESS_BYTES + on_device
    if on_host > free_host_memory(pinned=True):  # swapping would spoil the times
        return False
    free, _ = free_device_memory(device, local_ranks=1)
    return on_gpu <= free
