"""Charts of what happens over a clip's frames: its motion, its seams, its sound and its actions."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from visualgen.client.results import Clip
from visualgen.notebook.charts import WIDTH, plt
from visualgen.request.seams import frame_change

TRUTH_STYLE: dict[str, Any] = {"color": "0.75", "linewidth": 5}  # wide and pale, so that a line on top of it shows


def show_streak(axis: Axes, frames: Any, *, upright: bool) -> None:
    """Take the one row of pixels, or column if `upright`, that changes most, and lay it out frame beside frame."""
    lines = np.asarray(frames).swapaxes(1, 2) if upright else np.asarray(frames)
    busiest = lines[:: max(len(lines) // 32, 1)].std(axis=0).sum(axis=(1, 2)).argmax()
    axis.imshow(lines[:, busiest].swapaxes(0, 1), aspect="auto", origin="upper" if upright else "lower")
    axis.set_ylabel("row" if upright else "column")


def draw_streaks(clips: Mapping[str, Any]) -> None:
    """Draw one row of each clip against time. What moves at a steady speed leaves a straight streak."""
    _, axes = plt.subplots(len(clips), figsize=(WIDTH, 0.4 + 1.8 * len(clips)), sharex=True, squeeze=False)
    for axis, (title, frames) in zip(axes.flat, clips.items(), strict=True):
        show_streak(axis, frames, upright=False)
        axis.set_title(title)
    axes[-1, 0].set_xlabel("frame")


def draw_seams(clips: Mapping[str, Any], seams: Mapping[str, Sequence[int]]) -> None:
    """Draw how much each frame differs from the one before, with a dot on each of the clip's `seams`."""
    size = (WIDTH, 0.4 + 1.6 * len(clips))
    _, axes = plt.subplots(len(clips), figsize=size, sharex=True, sharey=True, squeeze=False)
    for axis, (title, frames) in zip(axes.flat, clips.items(), strict=True):
        changes = [np.nan, *(frame_change(before, after) for before, after in pairwise(frames))]
        axis.plot(changes)
        axis.plot(seams[title], [changes[frame] for frame in seams[title]], "o", label="a new chunk's first frame")
        axis.set_title(title, loc="left")
        axis.set_ylabel("change, in levels")
    axes[0, 0].set_ylim(bottom=0)
    axes[0, 0].legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0, handletextpad=0)
    axes[-1, 0].set_xlabel("frame")


def draw_sound(clip: Clip) -> None:
    """Draw one column of a clip against time, above its waveform."""
    if clip.audio is None or clip.sample_rate is None:
        raise ValueError("the clip has no sound: ask for it with sound=True")
    _, (above, below) = plt.subplots(2, figsize=(WIDTH, 3.8), sharex=True)
    show_streak(above, clip.frames, upright=True)
    above.set_title("One column of the picture")
    frames = np.arange(clip.audio.shape[1]) / clip.sample_rate * clip._frame_rate()
    below.plot(frames - 0.5, clip.audio[0], linewidth=0.5)  # above, a frame's pixels are centred on its number
    below.set(title="The sound", xlabel="frame", ylabel="level", xlim=(-0.5, len(clip.frames) - 0.5))


def draw_lines(series: Mapping[str, Any], names: Sequence[str], x: str) -> None:
    """Draw each column of some tables (steps, columns) in a chart of its own. The first table is the truth."""
    _, axes = plt.subplots(len(names), figsize=(WIDTH, 0.6 + 1.5 * len(names)), sharex=True, squeeze=False)
    for column, (axis, name) in enumerate(zip(axes.flat, names, strict=True)):
        for index, (label, table) in enumerate(series.items()):
            axis.plot(np.asarray(table)[:, column], label=label, **(TRUTH_STYLE if index == 0 else {}))
        axis.set_ylabel(name)
    axes[0, 0].legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=len(series))
    axes[-1, 0].set_xlabel(x)


def draw_tracks(tracks: Mapping[str, Any]) -> None:
    """Draw how far each of the pocket world's tracks has gone from its start. The first is the truth."""
    moves = {
        label: np.column_stack([track.columns - track.columns[0], track.rows[0] - track.rows])
        for label, track in tracks.items()
    }
    draw_lines(moves, ["pixels right", "pixels up"], x="frame")


def draw_actions(actions: Mapping[str, Any], names: Sequence[str]) -> None:
    """Draw the first channels of some actions (steps, width), one for each of `names`. The first are the truth."""
    draw_lines(actions, names, x="step")
