"""From the candidates to one choice: the fastest of each part that together keep the probe within 35 dB."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress

from visualgen.checkpoint.profile import Shape
from visualgen.engine.fast import cache, timing
from visualgen.engine.fast.probe import LoadPipeline, Parts, Probe
from visualgen.engine.fast.timing import Ranking
from visualgen.errors import NoRoomError
from visualgen.execution.fast import LEAST_PSNR, Candidates, FastChoice, list_candidates
from visualgen.execution.plan import ExecutionPlan
from visualgen.parallel.mesh import Mesh
from visualgen.request.service import Service
from visualgen.request.warm_up import usual_shape

log = logging.getLogger(__name__)


def choose_fast(service: Service, execution: ExecutionPlan, mesh: Mesh, load: LoadPipeline) -> FastChoice:
    """Return the choice for this model on this machine: from the cache, or else by measuring.

    All ranks must call it. Rank 0 reads the cache and takes the timings, and all of them run the probe.
    """
    checkpoint = execution.checkpoint
    candidates = list_candidates(
        execution.args, checkpoint, execution.device, execution.dtype, dtype_is_given=service.dtype is not None
    )
    is_leader = mesh.rank == 0
    conditions = cache.describe_conditions(execution, service.fingerprint(), candidates) if is_leader else {}
    choice = mesh.from_leader(cache.read_choice(conditions) if is_leader else None)
    if choice is None:
        shape = usual_shape(execution.args, checkpoint)
        rankings = mesh.from_leader(rank_candidates(execution, candidates, shape) if is_leader else None)
        probe = Probe(execution, shape, mesh, load)
        try:
            choice = probe_winners(rankings, probe, mesh.from_leader(candidates.weights))
        finally:
            probe.unload()
        if is_leader and not choice.warnings:  # a shortage of memory may pass
            cache.keep_choice(conditions, choice)
    for reason in choice.passed_over:
        log.info("fast passed over %s", reason)
    log.info("fast chose %s", choice)
    return choice


def rank_candidates(execution: ExecutionPlan, candidates: Candidates, shape: Shape) -> dict[str, Ranking]:
    log.info("fast: measuring what is fastest for %s at %s. This is done once", execution.checkpoint.name, shape)
    return {
        "attention": timing.rank_attention(execution, candidates.attention, shape),
        "weights": timing.rank_weights(execution, candidates.weights, shape),
        "decoder": timing.rank_decoders(execution, candidates.decoder, shape),
    }


def probe_winners(rankings: dict[str, Ranking], probe: Probe, weight_formats: list[str]) -> FastChoice:
    """Drop winners until the best that are left pass the probe, and write down the choice."""
    if not any(ranking.winners for ranking in rankings.values()):
        return record_choice(rankings, math.inf)
    try:
        probe.make_reference({})
    except NoRoomError:
        algo = next((algo for algo in weight_formats if fits_in(algo, probe)), None)
        if algo is None:
            raise
        rankings["weights"] = Ranking()
        warning = (
            f"{probe.execution.checkpoint.name} does not fit in {probe.execution.dtype}, so fast took {algo} weights "
            f"without a probe: the result may keep less than {LEAST_PSNR:g} dB of the exact one. "
            "Set quant_config to choose them yourself"
        )
        choice = record_choice(rankings, back_off(rankings, probe.psnr))
        return choice.model_copy(update={"weights": algo, "warnings": (warning,)})
    return record_choice(rankings, back_off(rankings, probe.psnr))


def fits_in(algo: str, probe: Probe) -> bool:
    """Try to make the probe's reference with the weights in this format."""
    with suppress(NoRoomError):
        probe.make_reference({"weights": algo})
        return True
    return False


def best_parts(rankings: Mapping[str, Ranking]) -> dict[str, str]:
    return {part: ranking.winners[0].name for part, ranking in rankings.items() if ranking.winners}


def back_off(rankings: Mapping[str, Ranking], measure: Callable[[Parts], float]) -> float:
    """Move winners to the losers until the best of all parts reach `LEAST_PSNR` together, and return their PSNR.

    Those that fall short alone go first. If none does, the one that does the most harm goes.
    """
    while (together := measure(best_parts(rankings))) < LEAST_PSNR:
        alone = {part: measure({part: name}) for part, name in best_parts(rankings).items()}
        too_rough = [part for part, level in alone.items() if level < LEAST_PSNR]
        for part in too_rough or [min(alone, key=alone.__getitem__)]:
            dropped = rankings[part].winners.pop(0)
            outcome = f"{alone[part]:.1f} dB" if too_rough else f"{together:.1f} dB with the other parts"
            rankings[part].losers[dropped.name] = f"the probe gave {outcome}, under {LEAST_PSNR:g}"
    return together


def record_choice(rankings: Mapping[str, Ranking], psnr: float) -> FastChoice:
    """Write down the best winner of each part, and why each other candidate lost."""
    best = {part: ranking.winners[0] for part, ranking in rankings.items() if ranking.winners}
    passed_over = []
    for part, ranking in rankings.items():
        slower = {winner.name: f"it is slower, at {winner.speed_up:.2f}x" for winner in ranking.winners[1:]}
        passed_over += [f"{part} {name}: {reason}" for name, reason in (ranking.losers | slower).items()]
    names = best_parts(rankings)
    return FastChoice(
        attention=names.get("attention"),
        dense_below=best["attention"].break_even if "attention" in best else 0,
        weights=names.get("weights"),
        decoder=names.get("decoder"),
        speed_ups={part: winner.speed_up for part, winner in best.items()},
        psnr=round(psnr, 1) if math.isfinite(psnr) else None,
        passed_over=tuple(passed_over),
    )
