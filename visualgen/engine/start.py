"""From a service to whatever runs its plans: this process, ranks that it starts, or ranks that torchrun has started."""

from collections.abc import Callable

from visualgen.engine.local_ranks import LocalRanks
from visualgen.engine.maker import Maker
from visualgen.engine.runner import Runner
from visualgen.models.device import choose_device
from visualgen.parallel.mesh import join_ranks
from visualgen.request.service import Service


def start_rank(service: Service, warm_up: bool) -> Runner:
    """Returns on rank 0. Any other rank works for it until it closes, and then ends its process."""
    mesh = join_ranks(service.args.parallel_config, choose_device(service.device))
    runner = Runner(service, warm_up=warm_up, mesh=mesh)
    if mesh.rank:
        runner.follow()
        raise SystemExit(0)
    return runner


def start_engine(service: Service, *, warm_up: bool = True, on_lost: Callable[[], object] | None = None) -> Maker:
    """`on_lost` is called, from another thread, if ranks that were started here die."""
    if service.args.parallel_config.ranks == 1:
        return Runner(service, warm_up=warm_up)
    return LocalRanks(service, warm_up, on_lost) if service.torchrun_rank is None else start_rank(service, warm_up)
