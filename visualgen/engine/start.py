"""From a service to its executor: this process, ranks that it starts, or ranks that torchrun has started."""

import signal
from collections.abc import Callable
from typing import NoReturn

from visualgen.device import choose_device
from visualgen.engine.runner import ModelRunner
from visualgen.engine.torchrun import TorchrunExecutor
from visualgen.parallel.mesh import join_ranks
from visualgen.request.service import Service

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def join_and_load(service: Service, warm_up: bool) -> ModelRunner:
    mesh = join_ranks(service.args.parallel_config, choose_device(service.device))
    return ModelRunner(service, warm_up=warm_up, mesh=mesh)


def start_rank(service: Service, warm_up: bool) -> ModelRunner:
    """Join the other ranks and load the model. Only rank 0 returns: the others work for it, and then exit."""
    runner = join_and_load(service, warm_up)
    if runner.mesh.rank > 0:
        runner.follow()
        raise SystemExit(0)
    return runner


def follow_server(service: Service) -> NoReturn:
    """Work for a server's rank 0 until it ends. torchrun signals every rank, and this one must outlast the drain."""
    runner = join_and_load(service, warm_up=True)
    is_draining = False

    def begin_drain(*_: object) -> None:
        nonlocal is_draining
        is_draining = True
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    for number in STOP_SIGNALS:
        signal.signal(number, begin_drain)
    try:
        runner.follow()
    except RuntimeError:
        if not is_draining:  # if it is, rank 0 was expected to go
            raise
    raise SystemExit(0)


def start_engine(
    service: Service, *, warm_up: bool = True, on_lost: Callable[[], object] | None = None
) -> ModelRunner | TorchrunExecutor:
    """Load the service's model. `on_lost` is called, from another thread, if ranks that were started here die."""
    if service.args.parallel_config.ranks == 1:
        return ModelRunner(service, warm_up=warm_up)
    if service.torchrun_rank is None:
        return TorchrunExecutor(service, warm_up, on_lost)
    return start_rank(service, warm_up)
