"""Each step cache on `pocket`, beside the same time spent on fewer steps.

python -m benchmarks.caches
"""

import logging
import math
from statistics import median

import torch

import visualgen as vg
from visualgen.engine.output import VisualGenOutput
from visualgen.kernels.measure import device_name, speed_up
from visualgen.media.compare import psnr
from visualgen.pocket.evaluate import clip_request, unseen_scenes

STEPS = 35
SEEDS = range(4, 12)  # configs/cache-dit.yaml was chosen on the first four
CACHES = {
    "teacache": "configs/pocket-teacache.yaml",
    "cache_dit, defaults": {"cache_config": {"cache_backend": "cache_dit"}},
    "cache_dit": "configs/cache-dit.yaml",
}


def make_clip(engine: vg.VisualGen, seed: int, steps: int) -> VisualGenOutput:
    scene = unseen_scenes(seed + 1)[-1]
    return engine.generate(*clip_request(scene, seed, from_image=False, num_inference_steps=steps))


def denoising_seconds(clips: list[VisualGenOutput]) -> list[float]:
    return [clip.receipt["seconds"]["denoise"] for clip in clips]


def psnr_of_each(clips: list[VisualGenOutput], references: list[VisualGenOutput]) -> list[float]:
    return [psnr(clip.video, reference.video) for clip, reference in zip(clips, references, strict=True)]


def main() -> None:
    """Print each cache's speed-up and PSNR, and the PSNR of as few plain steps as would be equally fast."""
    logging.getLogger("visualgen").setLevel(logging.ERROR)
    print(f"{device_name('cpu')}, {torch.get_num_threads()} thread(s), {len(SEEDS)} clips of {STEPS} steps")
    plain = vg.VisualGen("pocket")
    engines = {name: vg.VisualGen("pocket", config) for name, config in CACHES.items()}
    references = []
    cached: dict[str, list[VisualGenOutput]] = {name: [] for name in engines}
    for seed in SEEDS:  # the engines take turns, so that they share any noise
        references.append(make_clip(plain, seed, STEPS))
        for name, engine in engines.items():
            cached[name].append(make_clip(engine, seed, STEPS))

    for name, clips in cached.items():
        gain = speed_up(denoising_seconds(references), denoising_seconds(clips))
        steps = math.ceil(STEPS / gain)  # rounded in favour of fewer steps
        with_cache = psnr_of_each(clips, references)
        with_fewer_steps = psnr_of_each([make_clip(plain, seed, steps) for seed in SEEDS], references)
        wins = sum(ours > theirs for ours, theirs in zip(with_cache, with_fewer_steps, strict=True))
        print(
            f"{name}: {gain:.2f}x, {median(with_cache):.1f} dB; "
            f"{steps} steps: {median(with_fewer_steps):.1f} dB; closer on {wins}"
        )


if __name__ == "__main__":
    main()
