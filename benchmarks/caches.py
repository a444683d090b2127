"""Each step cache on the pocket teacher, beside the same time spent on fewer steps.

python -m benchmarks.caches
"""

import logging
import math
from statistics import median
from typing import Any

import torch

import visualgen as vg
from visualgen.kernels.measure import device_name, speed_up
from visualgen.media.compare import psnr
from visualgen.pocket.evaluate import clip_request, unseen_scenes

STEPS, SEEDS = 35, range(4, 12)  # configs/cache-dit.yaml was chosen on the first four
CACHES = {
    "teacache": "configs/pocket-teacache.yaml",
    "cache_dit, defaults": {"cache_config": {"cache_backend": "cache_dit"}},
    "cache_dit": "configs/cache-dit.yaml",
}


def clip(engine: vg.VisualGen, seed: int, steps: int = STEPS) -> Any:
    return engine.generate(
        *clip_request(unseen_scenes(seed + 1)[-1], seed, from_image=False, num_inference_steps=steps)
    )


def seconds(outputs: list[Any]) -> list[float]:
    return [each.receipt["seconds"]["denoise"] for each in outputs]


def main() -> None:
    logging.getLogger("visualgen").setLevel(logging.ERROR)
    print(f"{device_name('cpu')}, {torch.get_num_threads()} thread(s), {len(SEEDS)} clips of {STEPS} steps")
    plain, cached = vg.VisualGen("pocket"), [vg.VisualGen("pocket", config) for config in CACHES.values()]
    in_turns = [[clip(engine, seed) for engine in (plain, *cached)] for seed in SEEDS]
    full, *others = map(list, zip(*in_turns, strict=True))
    for name, outputs in zip(CACHES, others, strict=True):
        gain = speed_up(seconds(full), seconds(outputs))
        steps = math.ceil(STEPS / gain)  # rounded in favour of fewer steps
        fewer = [clip(plain, seed, steps) for seed in SEEDS]
        ours, theirs = ([psnr(a.video, b.video) for a, b in zip(each, full, strict=True)] for each in (outputs, fewer))
        wins = sum(a > b for a, b in zip(ours, theirs, strict=True))
        print(f"{name}: {gain:.2f}x, {median(ours):.1f} dB; {steps} steps: {median(theirs):.1f} dB; closer on {wins}")


if __name__ == "__main__":
    main()
