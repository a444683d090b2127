"""Reads the statistics by which actions are scaled: LeRobot's meta/stats.json, or a file of cosmos-framework's."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from visualgen.errors import RequestError, quote, suggest
from visualgen.files import PathLike, decode, parse_json, read_bytes

MAX_STATS_BYTES = 16 << 20
METHODS = {"quantile": ("q01", "q99"), "meanstd": ("mean", "std"), "minmax": ("min", "max")}  # with the keys of each
FRAMEWORK_BLOCKS = ("global_raw", "global")  # the first scales rotations too, as the published models expect
CONSTANT = 1e-8  # a channel whose scale is smaller never changed in the data set

# The quantiles of DROID's steps that NVIDIA publishes with cosmos-framework.
DROID_STATS = {
    "q01": [-0.0142, -0.013416, -0.015206, 0.998459, -0.047659, -0.034774, -0.047609, 0.998428, -0.035553, 0.0],
    "q99": [0.014515, 0.011517, 0.01452, 1.0, 0.047596, 0.03466, 0.047654, 1.0, 0.038888, 1.0],
}

StatsLike = PathLike | Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Scaling:
    """For each channel, model = (physical - offset) / scale. Nothing is clamped."""

    method: str
    offset: np.ndarray
    scale: np.ndarray
    source: str  # where the numbers came from

    @property
    def constant(self) -> np.ndarray:
        """Which channels have only one physical value. That value is 0 to the model."""
        return self.scale < CONSTANT

    def to_model(self, rows: np.ndarray) -> np.ndarray:
        divisor = np.where(self.constant, np.inf, self.scale)
        return (rows - self.offset) / divisor

    def to_physical(self, rows: np.ndarray) -> np.ndarray:
        return rows * self.scale + self.offset


def read_scaling(stats: StatsLike, width: int, method: str | None = None, *, first_arm: bool = False) -> Scaling:
    """Read statistics for actions of `width` values, from a dict, a JSON file or a LeRobot data set's folder.

    `method` is a key of METHODS. By default it is quantile, or else the only one that the statistics allow.
    With `first_arm`, statistics of two arms are cut to the first.
    """
    source = "the dict"
    try:
        if not isinstance(stats, Mapping):
            path = find_stats_file(stats)
            source = path.name
            data = read_bytes(path, MAX_STATS_BYTES)
            stats = parse_json(decode(data))
            source = f"{path.name} (sha256 {hashlib.sha256(data).hexdigest()[:12]})"
        widths = (width, 2 * width) if first_arm else (width,)
        key, block = choose_block(stats, widths)
        method = choose_method(block, method)
        first, second = (read_channels(block, name, widths)[:width] for name in METHODS[method])
        offset, scale = (first, second) if method == "meanstd" else ((first + second) / 2, (second - first) / 2)
        if (scale < -CONSTANT).any():
            raise ValueError(f"{' and '.join(METHODS[method])} give channel {scale.argmin()} a negative range")
    except ValueError as error:
        raise RequestError(f"stats: {source}: {error}" if source != "the dict" else f"stats: {error}") from None
    return Scaling(method, offset, scale, f"{key} in {source}" if key else source)


def find_stats_file(stats: Any) -> Path:
    """Return the path itself, or for a LeRobot data set's folder the file that has its statistics."""
    try:
        path = Path(stats).expanduser()
    except TypeError:
        raise ValueError(f"give a path or a dict (got {quote(stats)})") from None
    if not path.is_dir():
        return path
    for candidate in (path / "meta/stats.json", path / "stats.json"):
        if candidate.is_file():
            return candidate
    if (path / "meta/episodes_stats.jsonl").is_file():
        raise ValueError(
            f"{path} has statistics only for each episode (LeRobot v2.1): convert it to v3, or pass a dict"
        )
    raise ValueError(f"the folder {path} has no meta/stats.json")


def methods_of(block: Any) -> list[str]:
    """List the methods for which a block has both keys."""
    if not isinstance(block, Mapping):
        return []
    return [method for method, keys in METHODS.items() if all(block.get(key) is not None for key in keys)]


def width_of(block: Mapping[str, Any]) -> int:
    key, _ = METHODS[methods_of(block)[0]]
    return np.asarray(block[key], dtype=object).size


def choose_block(document: Any, widths: tuple[int, ...]) -> tuple[str | None, Mapping[str, Any]]:
    """Find the actions' statistics in a document, and return them with their key.

    Of LeRobot's features only actions are considered: a state may have the same width, and another meaning.
    """
    if methods_of(document):
        return None, document
    blocks = {}
    if isinstance(document, Mapping):
        blocks = {str(key): block for key, block in document.items() if methods_of(block)}
    if not blocks:
        raise ValueError("it has neither q01 and q99, mean and std, nor min and max")
    for key in FRAMEWORK_BLOCKS:
        if key in blocks:
            return key, blocks[key]

    actions = [key for key in blocks if key.startswith("action")]
    fitting = [key for key in actions if width_of(blocks[key]) in widths]
    if "action" in fitting:
        return "action", blocks["action"]
    if len(fitting) == 1:
        return fitting[0], blocks[fitting[0]]
    if fitting:
        raise ValueError(f"{quote(fitting)} all have {widths[0]} values: pass the dict of the one that you mean")
    found = ", ".join(f"{quote(key)} has {width_of(blocks[key])}" for key in actions[:8])
    raise ValueError(
        f"it has no action of {widths[0]} values ({found or 'no feature is named action'}). "
        "The statistics must be of the rows that the model takes, which a data set may store in another form"
    )


def choose_method(block: Mapping[str, Any], method: str | None) -> str:
    possible = methods_of(block)
    if method is None:
        if "quantile" not in possible and len(possible) > 1:
            raise ValueError('it has no quantiles: set scaling to "meanstd" or "minmax", as the model was trained')
        return possible[0]
    if method not in METHODS:
        raise ValueError(f"scaling must be one of {', '.join(METHODS)} (got {quote(method)}){suggest(method, METHODS)}")
    if method not in possible:
        raise ValueError(f"{method} scaling needs {' and '.join(METHODS[method])}, which it lacks")
    return method


def read_channels(block: Mapping[str, Any], key: str, widths: tuple[int, ...]) -> np.ndarray:
    """Return one statistic, as a finite number for each channel."""
    try:
        values = np.asarray(block[key], dtype=np.float64).reshape(-1)
    except (TypeError, ValueError):
        raise ValueError(f"{key} must be a list of numbers (got {quote(block[key])})") from None
    if len(values) not in widths:
        raise ValueError(f"{key} has {len(values)} values, but an action has {widths[0]}")
    if not np.isfinite(values).all():
        raise ValueError(f"{key} is not a finite number in channel {np.isfinite(values).argmin()}")
    return values
