"""Measures the bundled models on scenes and seeds that training never drew."""

import dataclasses
from collections.abc import Callable
from statistics import mean, stdev
from typing import Any

import numpy as np
import torch
from torch import Tensor

from visualgen.checkpoint.locate import checkpoint_path
from visualgen.media.compare import psnr
from visualgen.media.images import encode_image
from visualgen.models.vae import Autoencoder
from visualgen.pocket.judge import Verdict, judge
from visualgen.pocket.render import render, to_frames
from visualgen.pocket.words import VOCABULARY
from visualgen.pocket.world import FRAMES, HELD_OUT, Scene, draw_scene, pick
from visualgen.request.params import MediaRef, VisualGenParams

SEED = 1_000_000  # training's generators are seeded by (stage, seed, step), so none is this one
WHEN = {"day": "by day", "sunset": "at sunset", "night": "at night"}
ACTION = {
    "right": "the {} moves right",
    "left": "the {} moves left",
    "jump": "the {} jumps",
    "rock": "a rock falls near the {}",
    "still": "the {} stands still",
}
Generate = Callable[[str, VisualGenParams], Any]  # a VisualGen's `generate`


def unseen_scenes(count: int) -> list[Scene]:
    rng = np.random.default_rng(SEED)
    return [draw_scene(rng, allow_held_out=True) for _ in range(count)]


def true_frames(scene: Scene, frames: int) -> np.ndarray:
    return to_frames(render(scene, frames)[0])


def looks(scene: Scene) -> dict[str, str]:
    return {"subject": scene.subject, "colour": scene.colour, "time": scene.time}


def score_judge(scenes: list[Scene]) -> dict[str, float]:
    rng, right, flagged = np.random.default_rng(SEED + 1), [], []
    for scene in scenes:
        wanted = looks(scene) | {"motion": scene.motion}
        right.append(judge(true_frames(scene, FRAMES)).matches(**wanted))
        name = pick(rng, tuple(wanted))
        change: dict[str, Any] = {name: pick(rng, tuple(word for word in VOCABULARY[name] if word != wanted[name]))}
        flagged.append(not judge(true_frames(dataclasses.replace(scene, **change), FRAMES)).matches(**wanted))
    return {"right": mean(right), "flagged": mean(flagged)}


@torch.no_grad()
def score_vae(scenes: list[Scene], model: str = "pocket") -> dict[str, float]:
    vae, rows = Autoencoder(checkpoint_path(model) / "vae", "cpu", torch.float32), []
    for scene in scenes:
        clip = torch.from_numpy(true_frames(scene, FRAMES))
        again = vae.decode(vae.encode(clip))
        rows.append((psnr(clip, again), psnr(clip[0], again[0]), psnr(clip[-1], again[-1])))
    return dict(zip(("psnr", "first_frame", "last_frame"), map(mean, zip(*rows, strict=True)), strict=True))


def shares(scenes: list[Scene], verdicts: list[Verdict]) -> dict[str, float]:
    right = [verdict.matches(**looks(scene)) for scene, verdict in zip(scenes, verdicts, strict=True)]
    held_out = [ok for scene, ok in zip(scenes, right, strict=True) if (scene.subject, scene.colour) in HELD_OUT]
    return {"all_right": mean(right), "held_out_right": mean(held_out or [float("nan")]), "held_out": len(held_out)}


def make_still(generate: Generate, scene: Scene, seed: int, **sampling: Any) -> Tensor:
    params = VisualGenParams(seed=SEED + seed, extra_params={"output_type": "image"}, **sampling)
    return generate(f"a {scene.colour} {scene.subject} on a road {WHEN[scene.time]}", params).image[0]


def clip_request(scene: Scene, seed: int, *, from_image: bool = True, **sampling: Any) -> tuple[str, VisualGenParams]:
    first = MediaRef(encode_image(true_frames(scene, 1)[0], "png"), "bytes") if from_image else None
    prompt = ACTION[scene.motion].format(f"{scene.colour} {scene.subject}") + f" {WHEN[scene.time]}" * (not from_image)
    return prompt, VisualGenParams(seed=SEED + seed, image_reference=first, **sampling)


def score_stills(generate: Generate, scenes: list[Scene], **sampling: Any) -> dict[str, float]:
    def verdict(scene: Scene, seed: int) -> Verdict:
        return judge(make_still(generate, scene, seed, **sampling))

    # Variety is measured within one prompt: a model that tied position to the prompt would score nothing.
    group = scenes[: max(len(scenes) // 4, 2)]
    spreads = [stdev(verdict(scene, 5000 + 8 * i + n).x for n in range(8)) ** 2 for i, scene in enumerate(group[:25])]
    spread = mean(spreads) ** 0.5 / stdev(scene.x for scene in scenes)
    return shares(scenes, [verdict(scene, seed) for seed, scene in enumerate(scenes)]) | {"spread": spread}


def score_clips(generate: Generate, scenes: list[Scene], **options: Any) -> dict[str, float]:
    verdicts = [judge(generate(*clip_request(scene, seed, **options)).video[0]) for seed, scene in enumerate(scenes)]
    motion = mean(verdict.motion == scene.motion for scene, verdict in zip(scenes, verdicts, strict=True))
    return shares(scenes, verdicts) | {"motion_right": motion}


def compare(generate: Generate, baseline: Generate, scenes: list[Scene]) -> tuple[float, list[float]]:
    """On paired seeds: the share of the judge's verdicts that differ in any word, and each pair's PSNR."""
    changed, levels = [], []
    for seed, scene in enumerate(scenes):
        pair = [make_still(each, scene, seed) for each in (generate, baseline)]
        changed.append(len({dataclasses.replace(judge(pixels), x=0) for pixels in pair}) > 1)
        levels.append(psnr(*pair))
    return mean(changed), levels
