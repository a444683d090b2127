"""What `tune` found: the file that `--report` writes, and the tables that are printed from it.

docs/guides/speed.md describes the format. These classes list it field by field, so no change to an internal type can
alter it by accident. Within a format, a field may be added if it has a default.
"""

from collections.abc import Iterator
from statistics import mean, median
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from visualgen.compare.report import IDENTICAL_DB, format_psnr

FORMAT = 1  # release 1's


class Choice(NamedTuple):
    """A speed-up that may be written. It is not part of the stored format."""

    label: str
    sections: dict[str, Any]  # of a config, which ask for it
    why: str
    winner: Any = None  # a recipe or a threshold, for the report's field of that name
    weight_format: str | None = None
    emulated: bool = False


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


class WeightFormatRecord(BaseModel):
    quant_algo: str
    recipe: str | None = None  # that it ran with; None for dense attention
    kernels: dict[str, str] = {}
    psnr: list[float] = []  # against plain weights and dense attention
    speed_up: float | None = None  # of denoising, over the same
    in_turns: bool = False  # with that baseline; if not, both did not fit in memory, and it ran after it
    failure: str = ""

    @property
    def label(self) -> str:
        return f"{self.quant_algo} weights with {self.recipe}" if self.recipe else f"{self.quant_algo} weights"


class WrittenRecord(BaseModel):
    """The config that was written, as it measures when it is loaded afresh."""

    config: dict[str, Any]
    emulate: bool
    reference_config: dict[str, Any]
    reference: str  # that config, in words
    psnr: list[float] = []  # against it, for each prompt and seed
    failure: str = ""  # why it could not be measured
    warnings: list[str] = []
    passed_over: dict[str, str] = {}  # each better-ranked speed-up, with what its whole config did

    def keeps(self, min_psnr: float) -> bool:
        return not self.failure and min(self.psnr) >= min_psnr

    def outcome(self) -> str:
        return f"failed: {self.failure}" if self.failure else f"measures {format_psnr(min(self.psnr))}"

    def describe(self, dtype: str | None, min_psnr: float) -> str:
        """State the config's quality, with all that it takes to measure it again."""
        if self.failure:
            return f"The quality of this config is unknown, as it could not run here: {self.failure}"
        flags = f"--dtype {dtype} --emulate" if self.emulate else f"--dtype {dtype}"
        worst = min(self.psnr)
        quality = (
            "gives the same pixels as" if worst == IDENTICAL_DB else f"measures {format_psnr(worst)} or better against"
        )
        text = f"With {flags}, this config {quality} {self.reference}."
        if worst < min_psnr:
            text += f" Your own keys already take it under {min_psnr:g} dB: drop one, or lower --min_psnr."
        return text


class TuneReport(BaseModel):
    """The fields that both kinds of report have."""

    format: int = FORMAT
    setting: str
    min_psnr: float
    verdict: str
    device: str
    warnings: list[str]
    dtype: str | None = None
    written: WrittenRecord | None = None

    def take_choice(self, choice: Choice, written: WrittenRecord) -> None:
        """Record what is written, which may not be what won among the candidates alone."""
        self.written = written
        self.verdict = f"{choice.why} {written.describe(self.dtype, self.min_psnr)}"


class RecipeReport(TuneReport):
    winner: str | None  # a recipe; None if dense attention wins
    results: list[RecipeRecord]
    noise_floor: list[float]  # the PSNR of dense attention that sums in another order
    dense_seconds: list[float]
    weight_format: str | None = None  # the `quant_algo` that wins; None if the weights stay as they are
    weight_formats: list[WeightFormatRecord] = []
    notes: list[str] = []

    def winning_recipe(self) -> RecipeRecord | None:
        return next((result for result in self.results if result.recipe == self.winner), None)

    def take_choice(self, choice: Choice, written: WrittenRecord) -> None:
        super().take_choice(choice, written)
        self.winner = choice.winner
        self.weight_format = choice.weight_format

    def table(self) -> Iterator[str]:
        """Yield a line for each recipe and weight format, against the same baseline."""
        yield f"{'':38}{'PSNR, dB':>16}  {'attention error':^30}"
        yield f"{'recipe':38}{'median':>8}{'worst':>8}  {'mean':>6} {'worst':>6} {'(step, layer)':16}speed"
        yield f"{'dense rerun: the noise floor':38}{psnr_columns(self.noise_floor)}"
        for result in self.results:
            if result.failure:
                yield f"{result.recipe:38}failed: {result.failure}"
            else:
                quality = f"{psnr_columns(result.psnr)}  {error_columns(result.layer_errors)}"
                yield f"{result.recipe:38}{quality}{speed_column(result)}"
        for record in self.weight_formats:
            label = "  with the best recipe" if record.recipe else record.label
            if record.failure:
                yield f"{label:38}failed: {record.failure}"
            else:
                remark = "" if record.in_turns else ", not timed in turns"
                yield f"{label:38}{psnr_columns(record.psnr)}{'':32}{record.speed_up:.2f}x{remark}"
        yield from self.notes


class FitReport(TuneReport):
    winner: float | None  # a threshold; None if skipping nothing wins
    section: Literal["cache_config", "attention_config"]
    settings: list[ThresholdRecord]
    notes: list[str]

    def take_choice(self, choice: Choice, written: WrittenRecord) -> None:
        super().take_choice(choice, written)
        self.winner = choice.winner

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
