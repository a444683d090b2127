"""Loads the sides, warms them up, and times them. A *round* runs every request once on every side."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from visualgen.compare.process import SideProcess, SideWorker, Survey
from visualgen.compare.report import PeakMemory
from visualgen.compare.sides import Side
from visualgen.errors import CheckpointError, OutOfMemoryError, VisualGenError, WorkerLostError
from visualgen.request.receipt import Receipt

OnActivity = Callable[[str, int], object]  # gets what is being done now, and the runs that have just been finished

SHORT_OF_MEMORY = (OutOfMemoryError, WorkerLostError, CheckpointError)  # the last: weights that do not fit


@dataclass
class SideRuns:
    """What one side has done so far. After a failure it does no more."""

    side: Side
    frames_files: list[Path]  # one for each request, from the first round
    interleaved: bool = False
    rounds: list[list[Receipt]] = field(default_factory=list)  # by round, then request
    loading_memory: PeakMemory | None = None
    running_memory: PeakMemory | None = None
    failure: VisualGenError | None = None


class Turn(NamedTuple):
    runs: SideRuns
    process: SideProcess


@contextmanager
def keeping_failure(turn: Turn) -> Iterator[None]:
    """Note a side's error in place of raising it, and free its memory for the others."""
    try:
        yield
    except VisualGenError as error:
        turn.runs.failure = error
        turn.process.close()


def load_and_warm_up(turn: Turn, on_activity: OnActivity) -> None:
    """Load a side, and run each prompt once, untimed: kernels are compiled or chosen for each length and shape."""
    side = turn.runs.side
    on_activity(f"Loading {side.name}", 0)
    turn.process.call(SideWorker.load, side.service)
    turn.runs.loading_memory = turn.process.call(SideWorker.take_peak_memory)
    on_activity(f"Warming up {side.name}", 0)
    one_seed_each = {(plan.prompt_text, plan.negative_text, plan.shape): plan for plan in side.plans}
    for plan in one_seed_each.values():
        turn.process.call(SideWorker.run, plan)
    turn.process.call(SideWorker.take_peak_memory)  # compiling and measuring are not part of a request


def run_round(turn: Turn, on_activity: OnActivity) -> None:
    runs = turn.runs
    receipts = []
    for plan, frames_file in zip(runs.side.plans, runs.frames_files, strict=True):
        receipts.append(turn.process.call(SideWorker.run, plan, None if runs.rounds else frames_file))
        on_activity("Timing", 1)
    runs.rounds.append(receipts)


def time_in_turns(
    group: Sequence[SideRuns], repeats: int, start_process: Callable[[], SideProcess], on_activity: OnActivity
) -> None:
    """Load all of these sides, and let them take turns, so that a busy moment falls on all of them."""
    with ExitStack() as stack:
        turns = []
        for runs in group:
            runs.interleaved = len(group) > 1
            turn = Turn(runs, stack.enter_context(closing(start_process())))
            turns.append(turn)
            with keeping_failure(turn):
                load_and_warm_up(turn, on_activity)
        for _ in range(repeats):
            for turn in turns:
                if not turn.runs.failure:
                    with keeping_failure(turn):
                        run_round(turn, on_activity)
            turns.append(turns.pop(0))  # no side is always the first
        for turn in turns:
            if not turn.runs.failure:
                with keeping_failure(turn):
                    turn.runs.running_memory = turn.process.call(SideWorker.take_peak_memory)


def time_sides(
    sides: Sequence[Side], repeats: int, scratch: Path, on_activity: OnActivity, *, one_at_a_time: bool = False
) -> tuple[Survey, list[SideRuns]]:
    """Time every side, and leave its frames in `scratch`. Raises ConfigError, before any loads, if one cannot run."""
    all_runs = []
    for number, side in enumerate(sides):
        frames_files = [scratch / f"{number}-{request}.npy" for request in range(len(side.plans))]
        all_runs.append(SideRuns(side, frames_files))

    with closing(SideProcess()) as surveyor:
        survey = surveyor.call(SideWorker.survey, sides)
        unused = [surveyor]  # it has imported torch, so the first side gets it

        def start_process() -> SideProcess:
            return unused.pop() if unused else SideProcess()

        if one_at_a_time or not survey.fit_together:
            for runs in all_runs:
                time_in_turns([runs], repeats, start_process, on_activity)
            return survey, all_runs
        time_in_turns(all_runs, repeats, start_process, on_activity)

    for number, runs in enumerate(all_runs):
        if isinstance(runs.failure, SHORT_OF_MEMORY):  # the others may have taken what it needed
            all_runs[number] = SideRuns(runs.side, runs.frames_files)
            time_in_turns([all_runs[number]], repeats, SideProcess, on_activity)
    return survey, all_runs
