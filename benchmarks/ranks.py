"""The default transformer of `visualgen bench` on two single-thread ranks, beside one. They take turns.

python -m benchmarks.ranks [KEY ...], such as ring_size or tp_size. The default is ulysses_size.
"""

import logging
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import torch

import visualgen as vg
from visualgen.bench.ladder import HEADS, MODEL, PROMPT, SHAPE
from visualgen.kernels.measure import device_name, speed_up
from visualgen.pocket.random_model import save_random_model

ROUNDS = 3


def main(keys: list[str]) -> None:
    """Print the denoising time with each of these `parallel_config` keys set to 2, against one rank's."""
    torch.set_num_threads(1)  # the ranks that it starts get as many
    logging.getLogger("visualgen").setLevel(logging.ERROR)
    layouts = {"one rank": {}} | {key: {key: 2} for key in keys}
    params = vg.VisualGenParams(**SHAPE, seed=0)
    seconds: dict[str, list[float]] = {name: [] for name in layouts}
    videos = {}
    with tempfile.TemporaryDirectory(prefix="visualgen-") as folder, ExitStack() as stack:
        model = save_random_model(Path(folder), distilled=True, **MODEL, **HEADS)  # with a narrow VAE
        engines = {}
        for name, layout in layouts.items():
            config = {"parallel_config": layout, "compilation_config": {"skip_warmup": True}}
            engines[name] = stack.enter_context(vg.VisualGen(model, config, device="cpu"))
        for _ in range(ROUNDS):
            for name, engine in engines.items():
                output = engine.generate(PROMPT, params)
                seconds[name].append(output.receipt["seconds"]["denoise"])
                videos[name] = output.video

    print(device_name("cpu"))
    for name in layouts:
        gain = speed_up(seconds["one rank"], seconds[name])
        levels = (videos[name].short() - videos["one rank"]).abs().max()
        print(f"{name:20} {median(seconds[name]):5.1f} s  {gain:.2f}x  {levels} levels apart")


if __name__ == "__main__":
    main(sys.argv[1:] or ["ulysses_size"])
