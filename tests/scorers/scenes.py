"""Clips whose truth is known: drawn scenes, pans across a picture, and a set with planted mistakes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

import visualgen as vg
from visualgen import scorers
from visualgen.client.results import Clip
from visualgen.media.formats import encode
from visualgen.media.images import encode_image
from visualgen.pocket import world
from visualgen.pocket.evaluate import WHEN

RED_CAR = world.Scene("car", "red", "day", "right", x=44, ground=56, size=24, pace=0.5, horizon=35, hills=1.0, sun=70)
DOES = {
    "right": "drives right",
    "left": "drives left",
    "jump": "jumps",
    "rock": "waits as a rock falls",
    "still": "stands still",
}


def drawn(frames=world.FRAMES, **changes):
    return world.true_frames(replace(RED_CAR, **changes), frames)


def as_mp4(frames, receipt=None):
    return Clip(encode(frames, "mp4", 24), "mp4", receipt or {})


def pan(picture, percent, size=(96, 64), frames=9):
    """Slide a window of half the picture's width across it, by that percent of the window in each frame."""
    image = Image.fromarray(picture)
    width = image.width / 2
    height = width * size[1] / size[0]
    top = (image.height - height) / 2
    lefts = [frame * width * percent / 100 for frame in range(frames)]
    boxes = [(left, top, left + width, top + height) for left in lefts]
    return np.stack([image.resize(size, Image.Resampling.LANCZOS, box) for box in boxes])


def to_levels(frames):
    return frames.clip(0, 255).round().astype(np.uint8)


def pulsing(frames, depth=0.1):
    return to_levels(frames * (1 + depth * (-1) ** np.arange(len(frames)))[:, None, None, None])


def noisy(frames, deviation=10):
    return to_levels(frames + deviation * np.random.default_rng(0).standard_normal(frames.shape, np.float32))


def generate_from(engine, scene, prompt, seed):
    """Make an MP4 that starts with the scene's first frame."""
    image = vg.MediaRef(encode_image(world.true_frames(scene, 1)[0], "png"), "bytes")
    output = engine.generate(prompt, vg.VisualGenParams(seed=seed, image_reference=image))
    return Clip(encode(np.asarray(output.video[0]), "mp4", output.frame_rate), "mp4", {})


class JudgedRow(NamedTuple):
    planted: str | None  # the label that its first frame contradicts
    motion: str
    clip: Clip
    scores: dict


def contradict(scene, attribute, rng):
    while True:
        other = world.draw_scene(rng, allow_held_out=True)
        if getattr(other, attribute) != getattr(scene, attribute):
            size = other.size if attribute == "subject" else scene.size
            return replace(scene, size=size, **{attribute: getattr(other, attribute)})


def judge_planted_set(engine, count, seed):
    """Make and judge rows, of which each tenth has a first frame that contradicts its time, colour or subject."""
    rng = np.random.default_rng(seed)
    judged = []
    for number in range(count):
        scene = world.draw_scene(rng, allow_held_out=True)
        row = {"subject": scene.subject, "colour": scene.colour, "time": WHEN[scene.time], "motion": DOES[scene.motion]}
        row["prompt"] = "a {colour} {subject} {motion} {time}".format(**row)
        planted = None
        if number % 10 == 0:
            planted = ("time", "colour", "subject")[number // 10 % 3]
            scene = contradict(scene, planted, rng)
        clip = generate_from(engine, scene, row["prompt"], 1000 * seed + number)
        judged.append(JudgedRow(planted, scene.motion, clip, scorers.judge(clip, row)))
    return judged
