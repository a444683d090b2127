"""The ladder's model on two single-thread ranks, beside one. They take turns.

python -m benchmarks.ranks [KEY ...], such as ring_size or tp_size. The default is ulysses_size.
"""

import logging
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

import visualgen as vg
from visualgen.bench.ladder import PROMPT, SHAPE, save_default_model
from visualgen.kernels.measure import device_name, speed_up

LAYOUTS = [{}, *({key: 2} for key in sys.argv[1:] or ["ulysses_size"])]
ROUNDS = 2


class DenoisedError(Exception):
    """Spares the decoding, which is not timed and takes as long."""


def time_steps(engine: vg.VisualGen) -> list[float]:
    """Seconds for each step but the first, which also reads the prompt."""
    ends = []

    def note(step: Any) -> None:
        ends.append(time.perf_counter())
        if step.number == step.total:
            raise DenoisedError

    with suppress(DenoisedError):
        engine.generate(PROMPT, vg.VisualGenParams(**SHAPE, seed=0), on_step=note)
    return [end - start for start, end in pairwise(ends)]


def main(folder: Path, stack: ExitStack) -> None:
    torch.set_num_threads(1)  # the ranks that it starts get as many
    logging.getLogger("visualgen").setLevel(logging.ERROR)
    model = save_default_model(folder)
    configs = [{"parallel_config": layout, "compilation_config": {"skip_warmup": True}} for layout in LAYOUTS]
    engines = [stack.enter_context(vg.VisualGen(model, config, device="cpu")) for config in configs]
    taken: list[list[float]] = [[] for _ in engines]
    for _ in range(ROUNDS):
        for engine, seconds in zip(engines, taken, strict=True):
            seconds += time_steps(engine)
    print(device_name("cpu"))
    for layout, seconds in zip(LAYOUTS, taken, strict=True):
        print(f"{layout!s:20} {speed_up(taken[0], seconds):.2f}x; seconds a step:", *(f"{x:.1f}" for x in seconds))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="visualgen-") as folder, ExitStack() as stack:
        main(Path(folder), stack)
