"""Writes rows with actions in LeRobot's format v3.0: each row is an episode, and its prompt is the task.

LeRobot pairs every frame with the action taken from it. A clip of T actions has T + 1 frames, so its episode has T:
the last frame stays in the video, just past the episode's end, and no action is made up for it.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from visualgen.dataset.export.lerobot_stats import Stats, count_levels, number_stats, picture_stats
from visualgen.dataset.export.samples import Actions, Sample
from visualgen.dataset.export.splits import DrawnSplits
from visualgen.dataset.export.words import as_text, some_of
from visualgen.errors import RequestError, quote

if TYPE_CHECKING:
    import pyarrow as pa

CAMERA = "observation.images.main"
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
EPISODES_PATH = "meta/episodes/chunk-000/file-000.parquet"
ROWS_PATH = "meta/rows.parquet"  # ours: the labels and scores of each episode
FILES_PER_CHUNK = 1000
EPISODES_PER_DATA_FILE = 1000

Frames = dict[str, np.ndarray]  # by feature, a value for each frame


def actions_of(sample: Sample) -> Actions:
    assert sample.actions is not None  # the other rows were left out
    return sample.actions


def traits_of(sample: Sample) -> dict[str, Any]:
    """Return what all episodes of one data set must share."""
    actions = actions_of(sample)
    return {
        "frame rate": round(sample.shape.frame_rate or 0, 4),
        "size": f"{sample.shape.width}x{sample.shape.height}",
        "action width": actions.rows.shape[1],
        "domain": actions.domain,
        "units": actions.units,
    }


def check_episodes(samples: Sequence[Sample]) -> None:
    """Refuse rows that cannot share one data set, or whose frames and actions do not pair up."""
    ids: dict[str, dict[Any, list[str]]] = defaultdict(lambda: defaultdict(list))  # by trait, and then by its value
    for sample in samples:
        steps = len(actions_of(sample).rows)
        if sample.shape.num_frames != steps + 1:
            raise RequestError(
                f"row {quote(sample.entry.id)} has {steps} actions and {sample.shape.num_frames} frames, but an "
                "episode needs one frame more than actions: reject the row, or export as videofolder"
            )
        for trait, value in traits_of(sample).items():
            ids[trait][value].append(sample.entry.id)

    differences = []
    for trait, by_value in ids.items():
        if len(by_value) > 1:
            values = [f"{quote(value)} in {some_of(names)}" for value, names in list(by_value.items())[:3]]
            differences.append(f"{trait} ({'; '.join(values)})")
    if differences:
        raise RequestError(
            f"one LeRobot data set cannot hold rows that differ in {', and in '.join(differences)}. "
            "Make a set of each kind, or export as videofolder"
        )


def write_lerobot(drawn: DrawnSplits, metadata: pa.Table, stage: Path) -> list[str]:
    """Write the episodes split after split, and return each one's video within the export."""
    import pyarrow as pa

    samples = drawn.samples
    rate = float(samples[0].shape.frame_rate or 0)
    prompts = [as_text(sample.entry.prompt or "") for sample in samples]
    tasks = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompts))}

    videos: list[str] = []
    episodes: list[Frames] = []
    records: list[dict[str, Any]] = []
    all_levels = np.zeros((3, 256), np.int64)
    total_frames = 0
    for index, (sample, prompt) in enumerate(zip(samples, prompts, strict=True)):
        actions = actions_of(sample).rows
        length = len(actions)
        videos.append(write_video(sample, index, stage))
        frames = {
            "action": actions,
            "timestamp": (np.arange(length) / rate).astype(np.float32),
            "frame_index": np.arange(length),
            "episode_index": np.full(length, index),
            "index": np.arange(total_frames, total_frames + length),
            "task_index": np.full(length, tasks[prompt]),
        }
        levels = count_levels(stage / videos[-1], length)
        record = locate_episode(index, prompt, range(total_frames, total_frames + length), rate)
        for feature, stats in describe(frames, levels).items():
            record |= {f"stats/{feature}/{name}": values for name, values in stats.items()}
        episodes.append(frames)
        records.append(record)
        all_levels += levels
        total_frames += length

    write_frames(episodes, stage)
    write_table(pa.Table.from_pylist(records), stage / EPISODES_PATH)
    write_tasks(list(tasks), stage)
    write_rows(drawn, metadata, stage)
    write_json(describe(join(episodes), all_levels), stage / "meta/stats.json")
    write_json(make_info(drawn, stage / videos[0], total_frames, len(tasks)), stage / "meta/info.json")
    return videos


def write_video(sample: Sample, index: int, stage: Path) -> str:
    """Give an episode a video of its own. LeRobot would join several, but then an MP4 could not be copied as it is."""
    chunk_index, file_index = divmod(index, FILES_PER_CHUNK)
    name = VIDEO_PATH.format(video_key=CAMERA, chunk_index=chunk_index, file_index=file_index)
    (stage / name).parent.mkdir(parents=True, exist_ok=True)
    sample.write(stage / name)
    return name


def locate_episode(index: int, task: str, frames: range, rate: float) -> dict[str, Any]:
    """Say in which files an episode is, and where in them."""
    data_chunk, data_file = divmod(index // EPISODES_PER_DATA_FILE, FILES_PER_CHUNK)
    video_chunk, video_file = divmod(index, FILES_PER_CHUNK)
    return {
        "episode_index": index,
        "tasks": [task],
        "length": len(frames),
        "data/chunk_index": data_chunk,
        "data/file_index": data_file,
        "dataset_from_index": frames.start,
        "dataset_to_index": frames.stop,
        f"videos/{CAMERA}/chunk_index": video_chunk,
        f"videos/{CAMERA}/file_index": video_file,
        f"videos/{CAMERA}/from_timestamp": 0.0,
        f"videos/{CAMERA}/to_timestamp": len(frames) / rate,
        "meta/episodes/chunk_index": 0,
        "meta/episodes/file_index": 0,
    }


def describe(frames: Frames, levels: np.ndarray) -> dict[str, Stats]:
    numbers = {feature: number_stats(values) for feature, values in frames.items()}
    return {CAMERA: picture_stats(levels, len(frames["index"]))} | numbers


def join(episodes: Sequence[Frames]) -> Frames:
    return {feature: np.concatenate([frames[feature] for frames in episodes]) for feature in episodes[0]}


def write_frames(episodes: Sequence[Frames], stage: Path) -> None:
    import pyarrow as pa

    for number, start in enumerate(range(0, len(episodes), EPISODES_PER_DATA_FILE)):
        frames = join(episodes[start : start + EPISODES_PER_DATA_FILE])
        width = frames["action"].shape[1]
        actions = pa.array(frames["action"].ravel())
        if width > 1:  # LeRobot stores a feature of one value as a plain number
            actions = pa.FixedSizeListArray.from_arrays(actions, width)
        chunk_index, file_index = divmod(number, FILES_PER_CHUNK)
        name = DATA_PATH.format(chunk_index=chunk_index, file_index=file_index)
        write_table(pa.table(frames | {"action": actions}), stage / name)


def write_tasks(tasks: list[str], stage: Path) -> None:
    """Write the tasks as LeRobot reads them: as the index of a DataFrame."""
    import pandas as pd

    index = pd.Index(tasks, dtype=object, name="task")
    pd.DataFrame({"task_index": range(len(tasks))}, index=index).to_parquet(stage / "meta/tasks.parquet")


def write_rows(drawn: DrawnSplits, metadata: pa.Table, stage: Path) -> None:
    import pyarrow as pa

    splits = [split for split, samples in drawn.by_split.items() for _ in samples]
    table = metadata.drop_columns("actions")  # they are in data/
    table = table.add_column(0, "episode_index", pa.array(range(len(splits)), pa.int64()))
    write_table(table.add_column(1, "split", pa.array(splits)), stage / ROWS_PATH)


def make_info(drawn: DrawnSplits, video: Path, total_frames: int, total_tasks: int) -> dict[str, Any]:
    """Return meta/info.json. `video` is any one episode's."""
    first = drawn.samples[0]
    rate = float(first.shape.frame_rate or 0)
    fps = int(rate) if rate.is_integer() else rate
    features: dict[str, Any] = {
        CAMERA: {
            "dtype": "video",
            "shape": [first.shape.height, first.shape.width, 3],
            "names": ["height", "width", "channels"],
            "info": describe_video(video, fps),
        },
        "action": {"dtype": "float32", "shape": [actions_of(first).rows.shape[1]], "names": None},
        "timestamp": {"dtype": "float32", "shape": [1], "names": None},
    }
    for counter in ("frame_index", "episode_index", "index", "task_index"):
        features[counter] = {"dtype": "int64", "shape": [1], "names": None}

    ranges = {}
    start = 0
    for split, samples in drawn.by_split.items():
        if samples:
            ranges[split] = f"{start}:{start + len(samples)}"
            start += len(samples)
    return {
        "codebase_version": "v3.0",
        "robot_type": actions_of(first).domain,
        "total_episodes": len(drawn.samples),
        "total_frames": total_frames,
        "total_tasks": total_tasks,
        "chunks_size": FILES_PER_CHUNK,
        "data_files_size_in_mb": 100,  # these two are LeRobot's defaults, for episodes that its tools add
        "video_files_size_in_mb": 200,
        "fps": fps,
        "splits": ranges,
        "data_path": DATA_PATH,
        "video_path": VIDEO_PATH,
        "features": features,
    }


def describe_video(video: Path, fps: float) -> dict[str, Any]:
    from visualgen.media.video import open_bytes  # PyAV is slow to import

    with open_bytes(video.read_bytes()) as container:
        stream = container.streams.video[0]
        return {
            "video.height": stream.height,
            "video.width": stream.width,
            "video.codec": stream.codec_context.codec.canonical_name,
            "video.pix_fmt": stream.pix_fmt,
            "video.is_depth_map": False,
            "video.fps": fps,
            "video.channels": 3,
            "has_audio": bool(container.streams.audio),
        }


def write_table(table: pa.Table, path: Path) -> None:
    import pyarrow.parquet as pq

    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def write_json(document: Any, path: Path) -> None:
    path.write_text(json.dumps(document, indent=4, allow_nan=False) + "\n", encoding="ascii")
