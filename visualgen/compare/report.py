"""What `compare` found: the JSON that `--json` prints, the verdict, and the text of the table.

docs/guides/compare.md describes the format. These classes list it field by field, so no change to an internal type can
alter it by accident. Within a format, a field may be added if it has a default.
"""

import math
from collections.abc import Sequence
from statistics import median
from typing import Any

from pydantic import BaseModel

from visualgen.execution.fast import FastChoice

FORMAT = 1
IDENTICAL_DB = 100.0  # stands for an infinite PSNR, which JSON cannot hold
LEAST_GAIN = 1.05  # a smaller speed-up may be the clock's noise, and is not worth any loss
LEAST_ROUNDS = 3  # fewer say nothing of the spread


class PeakMemory(BaseModel):
    """In bytes."""

    host: int
    gpu: int | None = None


class ComparedRequest(BaseModel):
    prompt: str
    task: str
    width: int
    height: int
    num_frames: int
    frame_rate: float
    num_inference_steps: int
    seed: int


class SideRecord(BaseModel):
    """A side that failed has only the fields up to `failure`."""

    name: str
    config: dict[str, Any]
    fast: bool
    failure: str = ""
    interleaved: bool = False  # whether it took turns with the others
    seconds: list[float] = []  # for each round, the mean over its requests
    stages: dict[str, float] = {}  # the median seconds of each
    speed_up: float | None = None  # the reference's median over this side's
    psnr: list[float] = []  # against the reference, for each request
    peak_memory: PeakMemory | None = None  # during the rounds
    loading_memory: PeakMemory | None = None
    dtype: str | None = None
    kernels: dict[str, str] = {}
    fast_choice: FastChoice | None = None
    warnings: list[str] = []
    notes: list[str] = []  # on keys that have no effect


class CompareReport(BaseModel):
    format: int = FORMAT
    model: str
    device: str
    threads: int
    repeats: int
    requests: list[ComparedRequest]
    sides: list[SideRecord]
    reference: int | None  # the index of the first side that finished
    winner: int | None  # the index of a side that is clearly the fastest
    verdict: str

    def setting(self) -> str:
        """Say what was measured and where."""
        requests = f"{len(self.requests)} request(s) in {self.repeats} round(s)"
        return f"{self.model}, {requests}, on {self.device} with {self.threads} CPU thread(s)"

    def table(self) -> list[dict[str, str]]:
        """Put each finished side's figures into words, by the title of their column."""
        rows = []
        for number, side in enumerate(self.sides):
            if side.failure:
                continue
            assert side.peak_memory
            row = {
                "side": side.name,
                "median": format_seconds(median(side.seconds)),
                "spread": f"{format_seconds(min(side.seconds))} to {format_seconds(max(side.seconds))}",
                "speed": f"{side.speed_up:.2f}x",
                "worst PSNR": "reference" if number == self.reference else format_psnr(min(side.psnr)),
                "host peak": format_bytes(side.peak_memory.host),
            }
            if side.peak_memory.gpu is not None:
                row["GPU peak"] = format_bytes(side.peak_memory.gpu)
            rows.append(row)
        return rows


def format_seconds(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.0f} ms"
    return f"{seconds:.2f} s" if seconds < 100 else f"{seconds:.0f} s"


def format_bytes(size: int) -> str:
    return f"{size / 1e6:.0f} MB" if size < 1e9 else f"{size / 1e9:.2f} GB"


def format_psnr(db: float) -> str:
    """Round down, so that no picture is worse than its figure."""
    if db >= IDENTICAL_DB:
        return "same pixels"
    return f"{math.floor(10 * db) / 10:.1f} dB"


def choose_winner(sides: Sequence[SideRecord]) -> tuple[int | None, str]:
    """Return the index of the side that is clearly the fastest, if there is one, and why."""
    finished = sorted((side for side in sides if not side.failure), key=lambda side: median(side.seconds))
    if len(finished) < 2:
        return None, "No winner can be named: fewer than two sides finished."
    fastest, *others = finished
    if len(fastest.seconds) < LEAST_ROUNDS:
        return None, f"No winner can be named: it takes {LEAST_ROUNDS} rounds or more to show a spread."
    overlapping = [side.name for side in others if min(side.seconds) <= max(fastest.seconds)]
    if overlapping:
        return (
            None,
            f"No winner can be named: the spread of {fastest.name} overlaps that of {' and '.join(overlapping)}.",
        )
    second = others[0]
    gain = median(second.seconds) / median(fastest.seconds)
    if gain < LEAST_GAIN:
        close = f"{fastest.name} is within {LEAST_GAIN - 1:.0%} of {second.name}"
        return None, f"No winner can be named: {close}, as two processes with one config can be."
    verdict = f"{fastest.name} is the fastest: {gain:.2f}x as fast as {second.name}, and faster in every round."
    if not all(side.interleaved for side in finished):
        verdict += " Not all sides took turns, so a change in the machine's load could have caused that."
    (winner,) = (number for number, side in enumerate(sides) if side is fastest)
    return winner, verdict
