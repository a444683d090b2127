"""The ladder's model on two single-thread ranks, beside one. They take turns.

python -m benchmarks.ranks [KEY ...], such as ring_size or tp_size. The default is ulysses_size.
"""

import logging
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

import visualgen as vg
from visualgen.bench.ladder import PROMPT, SHAPE, save_default_model
from visualgen.kernels.measure import device_name, speed_up

LAYOUTS = [{}, *({key: 2} for key in sys.argv[1:] or ["ulysses_size"])]
ROUNDS = 1  # one takes minutes


def main(folder: Path, stack: ExitStack) -> None:
    torch.set_num_threads(1)  # the ranks that it starts get as many
    logging.getLogger("visualgen").setLevel(logging.ERROR)
    model, params = save_default_model(folder), vg.VisualGenParams(**SHAPE, seed=0)
    configs = [{"parallel_config": layout, "compilation_config": {"skip_warmup": True}} for layout in LAYOUTS]
    engines = [stack.enter_context(vg.VisualGen(model, config, device="cpu")) for config in configs]
    runs = list(zip(*([engine.generate(PROMPT, params) for engine in engines] for _ in range(ROUNDS)), strict=True))
    taken = [[each.receipt["seconds"]["denoise"] for each in outputs] for outputs in runs]
    print(device_name("cpu"))
    for layout, outputs, seconds in zip(LAYOUTS, runs, taken, strict=True):
        apart = (outputs[0].video.short() - runs[0][0].video).abs().max()
        print(f"{layout!s:20} {min(seconds):5.1f} s  {speed_up(taken[0], seconds):.2f}x  {apart} levels apart")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="visualgen-") as folder, ExitStack() as stack:
        main(Path(folder), stack)
