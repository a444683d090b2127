"""pocket-omni's training set: episodes and their hints, encoded once by the bundled VAE.

In a long clip, each chunk opens with frames that the model made itself, which are a little blurred. Some examples have
such a *worn* opening before a sharp clip, so that the model learns to mend its errors and not to add to them.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter
from torch import Tensor

from visualgen.checkpoint.locate import checkpoint_path
from visualgen.media.hints import compute_hint
from visualgen.models.vae import Autoencoder
from visualgen.pocket.loop import Stage
from visualgen.pocket.omni.drivers import (
    Drive,
    draw_world,
    drive_freely,
    drive_steadily,
    drive_to_flag,
    join_midway,
)
from visualgen.pocket.omni.sound import sound_latents
from visualgen.pocket.omni.world import OPENING, STEPS, Episode, World
from visualgen.pocket.world import COLOURS, TIMES, WIDTH, pick

LEAD_IN = 4  # steps before the clip starts, from which a worn opening is made
CLEARANCE = 26  # pixels from an edge, within which a subject's centre may leave part of it across the ring
MOST_EXAMPLES = 10_000
SHARD = 250  # examples in a file
DRIVES = {"steady": 0.36, "turning": 0.06, "free": 0.43, "flag": 0.15}  # and the share of each
HINTS = {"edge": 0.38, "depth": 0.28, "seg": 0.26, "blur": 0.08}


@dataclass(frozen=True)
class Example:
    """One clip, with all that any mode needs of it. Latents are normalised, float16 and (C, T, H, W)."""

    drive: str  # one of DRIVES
    looks: tuple[str, ...]  # the words for its subject, colour and time
    motion: tuple[str, ...]  # the words for its drive
    is_whole: bool  # it starts with the subject clear of the edges, as a clip from text should
    has_flag: bool
    latents: Tensor
    worn: Tensor | None  # its opening as a long clip hands it on: decoded from a chunk before, and encoded again
    hint: Tensor | None
    played: Tensor  # actions (steps, 2)
    effective: Tensor  # the same as they took effect, which is all that a clip can show
    sound: Tensor  # latents (channels, frames)
    swept: Tensor  # boolean (H, W) on the latents' grid: where the subject is at any time


def draw_drive(kind: str, rng: np.random.Generator) -> tuple[World, Drive]:
    """Draw a world, and actions for the lead-in and the clip. The first action only sets the height."""
    steps = 1 + LEAD_IN + STEPS
    world = draw_world(rng, flag=kind == "flag" or rng.uniform() < 0.15)
    if rng.uniform() < 0.55:  # anywhere on the ring
        world = replace(world, scene=replace(world.scene, x=rng.uniform(0, WIDTH)))
    if kind == "free":
        return world, drive_freely(rng, steps)
    if kind == "flag":
        assert world.flag is not None
        if rng.uniform() < 0.4:  # stopping is the hard part
            near = (world.flag + rng.normal(0, 12)) % WIDTH
            world = replace(world, scene=replace(world.scene, x=near))
        drive = drive_to_flag(world, STEPS)
        return world, drive._replace(actions=np.pad(drive.actions, ((1 + LEAD_IN, 0), (0, 0))))
    drive = drive_steadily(rng, steps)
    if kind == "turning":  # the opening shows another motion than the prompt asks for
        turn = LEAD_IN + OPENING
        drive.actions[:turn] = drive_steadily(rng, turn).actions
    return world, drive


def draw_hint(episode: Episode, rng: np.random.Generator) -> np.ndarray:
    """Make a hint of a kind drawn at random. Edges come from another colour and time, to give away neither."""
    kind = rng.choice(list(HINTS), p=list(HINTS.values()))
    if kind == "depth":
        return episode.depth
    if kind == "seg":
        return episode.segmentation
    if kind == "blur":
        return np.stack([compute_hint("blur", frame, "medium") for frame in episode.frames])
    scene = replace(episode.start.scene, colour=pick(rng, COLOURS), time=pick(rng, TIMES))
    source = replace(episode, start=replace(episode.start, scene=scene)).frames
    softness = max(rng.uniform(-0.7, 0.9), 0)  # a generated source is softer than a render
    source = gaussian_filter(source, softness, axes=(1, 2))
    preset = pick(rng, ("medium", "medium", "medium", "low"))
    return np.stack([compute_hint("edge", frame, preset) for frame in source])


def wear(vae: Autoencoder, frames: np.ndarray, rng: np.random.Generator) -> Tensor:
    """Pass frames through the VAE with errors such as the model makes, and encode the last few as an opening."""
    latents = vae.encode(torch.from_numpy(frames))
    lasting = torch.randn_like(latents[:, :, :1])  # a model's errors tend to stay from frame to frame
    decoded = vae.decode(latents + rng.uniform(0, 0.12) * (torch.randn_like(latents) + lasting))
    return vae.encode(decoded[-OPENING:])[0].half()


@torch.no_grad()
def draw_example(vae: Autoencoder, rng: np.random.Generator) -> Example:
    """Draw an episode and encode it. Only some get a worn opening or a hint, which cost as much again."""
    kind = str(rng.choice(list(DRIVES), p=list(DRIVES.values())))
    world, drive = draw_drive(kind, rng)
    played = drive.actions[1 + LEAD_IN :]
    episode = join_midway(world, drive.actions[: 1 + LEAD_IN]).end.play(played)
    worn = None
    if rng.uniform() < (0.6 if kind == "steady" else 0.2):
        worn = wear(vae, join_midway(world, drive.actions[: LEAD_IN + OPENING]).frames, rng)
    hint = None
    if rng.uniform() < 0.35:
        hint = vae.encode(torch.from_numpy(draw_hint(episode, rng)))[0].half()
    scene = episode.start.scene
    swept = torch.from_numpy(episode.masks["subject"].any(axis=0, keepdims=True))
    return Example(
        drive=kind,
        looks=(scene.subject, scene.colour, scene.time),
        motion=drive.words,
        is_whole=CLEARANCE < scene.x < WIDTH - CLEARANCE,
        has_flag=world.flag is not None,
        latents=vae.encode(torch.from_numpy(episode.frames))[0].half(),
        worn=worn,
        hint=hint,
        played=torch.tensor(played, dtype=torch.float32),
        effective=torch.tensor(episode.actions, dtype=torch.float32),
        sound=sound_latents(episode),
        swept=F.max_pool2d(swept.float(), 8)[0].bool(),
    )


def save_shard(path: Path, vae: Autoencoder, rng: np.random.Generator, count: int) -> None:
    """Write examples as plain types, which `torch.load` takes."""
    partial = path.with_suffix(".partial")
    torch.save([vars(draw_example(vae, rng)) for _ in range(count)], partial)
    partial.replace(path)


def load_examples(stage: Stage) -> list[Example]:
    """Read the examples in the stage's folder. The ranks first share the work of encoding any that are missing."""
    count = min(2 * stage.steps + 40, MOST_EXAMPLES)
    folder = stage.work / "omni-examples"
    folder.mkdir(parents=True, exist_ok=True)
    sizes = {start: min(SHARD, count - start) for start in range(0, count, SHARD)}
    paths = {start: folder / f"seed{stage.seed}-{start}-{size}.pt" for start, size in sizes.items()}
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    vae = Autoencoder(checkpoint_path("pocket") / "vae", "cpu", torch.float32)
    for start, path in list(paths.items())[stage.rank :: ranks]:
        if not path.exists():
            rng = Stage(f"{stage.name} examples from {start}", stage.work, 1, stage.seed).stream(0)
            save_shard(path, vae, rng, sizes[start])
    if dist.is_initialized():
        dist.barrier()
    return [Example(**fields) for path in paths.values() for fields in torch.load(path)]
