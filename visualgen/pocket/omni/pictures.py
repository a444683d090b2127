"""Draws a contact sheet of each mode for the docs, and renders the notebooks' sample clips.

A sheet shows the first trials that are scored, so no seed is picked.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from visualgen.files import write_atomically
from visualgen.media.compare import sheet
from visualgen.media.hints import compute_hint
from visualgen.media.video import encode_for_upload
from visualgen.pocket.evaluate import Generate
from visualgen.pocket.omni.scenes import make_world
from visualgen.pocket.omni.sound import SAMPLES_PER_FRAME
from visualgen.pocket.omni.trials import Trial, describe
from visualgen.pocket.omni.world import FRAME_RATE, STEPS
from visualgen.pocket.world import HEIGHT, WIDTH

ZOOM = 4  # a chart is drawn this much larger than a frame, and the sheet shrinks it
TRUE_LINE = ((190, 190, 190), 22)  # colour and width
MODEL_LINE = ((0, 114, 178), 6)
Rows = dict[str, list[Any]]


def chart(lines: Sequence[tuple[np.ndarray, tuple[Any, int]]], limit: float) -> np.ndarray:
    """Draw lines of values within ±`limit` on a tile of a frame's shape."""
    tile = Image.new("RGB", (ZOOM * WIDTH, ZOOM * HEIGHT), (244, 244, 244))
    pen = ImageDraw.Draw(tile)
    pen.line([(0, tile.height / 2), (tile.width, tile.height / 2)], "black")
    for values, (colour, width) in lines:
        columns = np.linspace(0, tile.width, len(values))
        pen.line(list(zip(columns, tile.height * (1 - values / limit) / 2, strict=True)), colour, width, joint="curve")
    return np.asarray(tile)


def frame_titles(numbers: Sequence[int]) -> list[str]:
    return [f"frame {number}" for number in numbers]


def continuation_sheet(trials: list[Trial]) -> Image.Image:
    numbers = [0, 4, 16, 40, 64, 124]
    rows: Rows = {}
    for trial in trials[:4]:
        outcome = trial.continuation()
        rows[f"{trial.number}: model"] = list(outcome.frames[numbers])
        rows[f"{trial.number}: truth"] = list(outcome.truth.frames[numbers])
    return sheet(rows, ["given: frame 0", "given: frame 4", "after 1 s", "after 3 s", "after 5 s", "after 10 s"])


def transfer_sheet(trials: list[Trial]) -> Image.Image:
    rows: Rows = {}
    for trial, kind in zip(trials, 2 * ["edge", "depth", "seg"], strict=False):
        outcome = trial.transfer(kind)
        assert outcome.hint is not None
        ends = outcome.hint[[0, STEPS]]
        hints = [compute_hint(kind, frame, "medium") for frame in ends] if kind == "edge" else list(ends)
        asked = describe(outcome.truth.start).replace(" at ", "\nat ").replace(" by ", "\nby ")
        rows[f"{trial.number}: {kind}\n{asked}"] = [*hints, *outcome.frames[[0, STEPS // 2, STEPS]]]
    return sheet(rows, ["hint: frame 0", f"hint: frame {STEPS}", *frame_titles([0, STEPS // 2, STEPS])])


def forward_sheet(trials: list[Trial]) -> Image.Image:
    numbers = [0, 6, 11, STEPS]
    rows: Rows = {}
    for trial in trials[:4]:
        outcome = trial.forward()
        assert outcome.actions is not None
        given = [chart([(channel, MODEL_LINE)], limit=1.2) for channel in outcome.actions.T]
        blank = [np.full_like(tile, 255) for tile in given]
        rows[f"{trial.number}: model"] = [*given, *outcome.frames[numbers]]
        rows[f"{trial.number}: truth"] = [*blank, *outcome.truth.frames[numbers]]
    return sheet(rows, ["given: throttle", "given: jump", "given: frame 0", *frame_titles(numbers[1:])])


def inverse_sheet(trials: list[Trial]) -> Image.Image:
    numbers = [0, 6, 11, STEPS]
    rows: Rows = {}
    for trial in trials:
        truth, played = trial.free_episode()
        found = np.asarray(trial.inverse().actions)
        pairs = zip(played.T, found.T, strict=True)
        charts = [chart([(true, TRUE_LINE), (guess, MODEL_LINE)], limit=1.2) for true, guess in pairs]
        rows[str(trial.number)] = [*truth.frames[numbers], *charts]
    return sheet(rows, [*(f"given: frame {number}" for number in numbers), "found: throttle", "found: jump"])


def policy_sheet(trials: list[Trial]) -> Image.Image:
    numbers = [0, 16, 32, 48, 64]
    rows: Rows = {}
    for trial in trials:
        outcome = trial.policy()
        throttle = chart([(np.asarray(outcome.actions)[:, 0], MODEL_LINE)], limit=1.2)
        rows[str(trial.number)] = [*outcome.frames[numbers], throttle]
    return sheet(rows, ["start", *(f"after {number} actions" for number in numbers[1:]), "chosen: throttle"])


def sound_sheet(trials: list[Trial]) -> Image.Image:
    numbers = range(0, STEPS + 1, 3)
    rows: Rows = {}
    for trial in trials[:4]:
        outcome = trial.sound()
        # Each tile holds the sound from the frame before to the frame after, so the row shows all of it.
        padded = np.pad(np.asarray(outcome.audio)[0], SAMPLES_PER_FRAME)
        pieces = [padded[number * SAMPLES_PER_FRAME : (number + 3) * SAMPLES_PER_FRAME] for number in numbers]
        rows[f"{trial.number}: picture"] = [outcome.frames[number] for number in numbers]
        rows[f"{trial.number}: sound"] = [chart([(piece, (MODEL_LINE[0], 2))], limit=0.7) for piece in pieces]
    return sheet(rows, frame_titles(numbers))


SHEETS: dict[str, Callable[[list[Trial]], Image.Image]] = {
    "continuation": continuation_sheet,
    "transfer": transfer_sheet,
    "forward": forward_sheet,
    "inverse": inverse_sheet,
    "policy": policy_sheet,
    "sound": sound_sheet,
}


def sample_clips() -> dict[str, np.ndarray]:
    """Render one drive with its true depth and segmentation, by the names of their files."""
    episode = make_world("a red car by day", seed=3).play([[0.9, 0]] * STEPS)
    return {"car.mp4": episode.frames, "car_depth.mp4": episode.depth, "car_seg.mp4": episode.segmentation}


def save_pictures(generate: Generate, assets: Path) -> None:
    for name, frames in sample_clips().items():
        write_atomically(assets / "clips" / name, encode_for_upload(frames, (WIDTH, HEIGHT), FRAME_RATE, lossless=True))
    trials = [Trial(generate, number) for number in range(6)]
    (assets / "gallery").mkdir(exist_ok=True)
    for name, draw in SHEETS.items():
        draw(trials).save(assets / "gallery" / f"omni-{name}.jpg", quality=88)
