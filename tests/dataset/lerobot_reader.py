"""Opens an export with LeRobot's own reader, and saves what it gives: python lerobot_reader.py EXPORT SAVED.npz

In an environment with all of LeRobot's requirements, nothing is replaced. Beside visualgen's torch, torchvision does
not import, so `StandInReader` takes the place of the one class of it that reading calls. LeRobot's code is unchanged.
"""

import importlib.util
import json
import sys
import types

import av
import numpy as np
import torch


class StandInReader:
    """Does what torchvision.io.VideoReader does with PyAV. Matching frames to timestamps is still LeRobot's work."""

    def __init__(self, path, stream):
        self.container = av.open(path)
        self.stream = self.container.streams.video[0]

    def seek(self, seconds, keyframes_only):
        self.container.seek(round(seconds / self.stream.time_base), stream=self.stream)

    def __iter__(self):
        for frame in self.container.decode(self.stream):
            yield {"pts": frame.time, "data": torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1)}


def import_reader():
    """Return LeRobot's class, and the decoder to ask it for."""
    if importlib.util.find_spec("torchvision"):
        from lerobot.datasets.lerobot_dataset import LeRobotDataset

        return LeRobotDataset, None
    import accelerate  # noqa: F401  these two must not see the stand-in
    import datasets  # noqa: F401

    torchvision = types.ModuleType("torchvision")
    torchvision.transforms = None
    torchvision.set_video_backend = lambda name: None
    torchvision.io = types.SimpleNamespace(VideoReader=StandInReader)
    sys.modules["torchvision"] = torchvision
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return LeRobotDataset, "pyav"


def main(root, saved):
    reader, backend = import_reader()
    from lerobot.datasets.compute_stats import aggregate_stats
    from lerobot.datasets.utils import cast_stats_to_numpy, load_nested_dataset, unflatten_dict

    plain = reader("local/export", root=root, video_backend=backend)
    [camera] = plain.meta.camera_keys
    items = [plain[index] for index in range(len(plain))]
    windows = {"action": [0, 1 / plain.fps, 2 / plain.fps], camera: [-1 / plain.fps, 0]}
    windowed = reader("local/export", root=root, delta_timestamps=windows, video_backend=backend)
    around = [windowed[index] for index in range(len(windowed))]
    episodes = load_nested_dataset(plain.root / "meta/episodes")
    merged = aggregate_stats([cast_stats_to_numpy(unflatten_dict(episode)["stats"]) for episode in episodes])
    np.savez(
        saved,
        frames=np.stack([item[camera] for item in items]),
        actions=np.stack([item["action"] for item in items]),
        frame_windows=np.stack([item[camera] for item in around]),
        action_windows=np.stack([item["action"] for item in around]),
        action_is_pad=np.stack([item["action_is_pad"] for item in around]),
        **{f"{name}_std": plain.meta.stats[key]["std"] for name, key in (("frame", camera), ("action", "action"))},
        **{f"merged_{name}_std": merged[key]["std"] for name, key in (("frame", camera), ("action", "action"))},
    )
    splits = {}
    for name, span in plain.meta.info["splits"].items():
        part = reader(
            "local/export", root=root, episodes=list(range(*map(int, span.split(":")))), video_backend=backend
        )
        splits[name] = [int(part[index]["episode_index"]) for index in range(len(part))]
    print(json.dumps({"tasks": [item["task"] for item in items], "splits": splits, "fps": plain.fps}))


if __name__ == "__main__":
    main(*sys.argv[1:])
