"""What `tune` found: the file that `--report` writes, and the tables that are printed from it.

docs/guides/speed.md describes the format. These classes list it field by field, so no change to an internal type can
alter it by accident. Within a format, a field may be added if it has a default.
"""

from collections.abc import Iterator
from statistics import mean, median
from typing import Any, Literal

from pydantic import BaseModel

FORMAT = 1  # release 1's
IDENTICAL_DB = 100.0  # stands for an infinite PSNR, which JSON cannot hold


class RecipeRecord(BaseModel):
    recipe: str
    kernel: str
    attention_config: dict[str, Any]
    eligible: bool  # the target device has a kernel for it
    psnr: list[float] = []  # against dense attention, for each prompt and seed
    layer_errors: list[list[float]] = []  # relative L1 by step, then layer
    speed_up: float | None = None  # of denoising; None if it was emulated
    failure: str = ""


class ThresholdRecord(BaseModel):
    threshold: float
    keys: dict[str, Any]  # the section of the config that asks for it
    skipped: float  # the share of blocks, or of attention
    psnr: list[float]
    speed_up: float


class TuneReport(BaseModel):
    """The fields that both kinds of report have."""

    format: int = FORMAT
    setting: str
    min_psnr: float
    verdict: str
    device: str
    warnings: list[str]


class RecipeReport(TuneReport):
    winner: str | None  # a recipe; None if dense attention wins
    results: list[RecipeRecord]
    noise_floor: list[float]  # the PSNR of dense attention that sums in another order
    dense_seconds: list[float]

    def winning_sections(self) -> dict[str, Any]:
        """Return the part of a config that asks for the winner. It is empty if there is none."""
        for result in self.results:
            if result.recipe == self.winner:
                return {"attention_config": result.attention_config}
        return {}

    def table(self) -> Iterator[str]:
        yield f"{'':38}{'PSNR, dB':>16}  {'attention error':^30}"
        yield f"{'recipe':38}{'median':>8}{'worst':>8}  {'mean':>6} {'worst':>6} {'(step, layer)':16}speed"
        yield f"{'dense rerun: the noise floor':38}{psnr_columns(self.noise_floor)}"
        for result in self.results:
            if result.failure:
                yield f"{result.recipe:38}failed: {result.failure}"
            else:
                quality = f"{psnr_columns(result.psnr)}  {error_columns(result.layer_errors)}"
                yield f"{result.recipe:38}{quality}{speed_column(result)}"


class FitReport(TuneReport):
    winner: float | None  # a threshold; None if skipping nothing wins
    section: Literal["cache_config", "attention_config"]
    settings: list[ThresholdRecord]
    notes: list[str]

    def winning_sections(self) -> dict[str, Any]:
        """Return the part of a config that asks for the winner. It is empty if there is none."""
        for setting in self.settings:
            if setting.threshold == self.winner:
                return {self.section: setting.keys}
        return {}

    def table(self) -> Iterator[str]:
        yield "threshold  skipped  worst PSNR  speed"
        for setting in self.settings:
            worst = min(setting.psnr)
            yield f"{setting.threshold:9g}  {setting.skipped:7.0%}  {worst:7.1f} dB  {setting.speed_up:.2f}x"
        yield from self.notes


def psnr_columns(values: list[float]) -> str:
    """Format the median and the worst PSNR."""
    texts = ["same" if db == IDENTICAL_DB else f"{db:.1f}" for db in (median(values), min(values))]
    return "".join(f"{text:>8}" for text in texts)


def error_columns(layer_errors: list[list[float]]) -> str:
    """Format the mean and the worst error, and the worst one's step (from 1) and layer (from 0)."""
    by_place = {}
    for step, errors in enumerate(layer_errors, start=1):
        for layer, error in enumerate(errors):
            by_place[step, layer] = error
    worst_place = max(by_place, key=lambda place: by_place[place])
    return f"{mean(by_place.values()):6.1%} {by_place[worst_place]:6.1%} {worst_place!s:16}"


def speed_column(result: RecipeRecord) -> str:
    if result.speed_up is not None:
        return f"{result.speed_up:.2f}x"
    return "emulated" if result.eligible else "emulated, no kernel"
