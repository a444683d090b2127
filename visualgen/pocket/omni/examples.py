"""pocket-omni's training set: episodes and their hints, encoded once by the bundled VAE.

In a long clip, each chunk opens with frames that the model made itself, which are a little blurred. Some examples have
such a *worn* opening before a sharp clip, so that the model learns to mend its errors and not to add to them.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from diffusers import AutoencoderKLWan
from einops import rearrange, reduce
from scipy.ndimage import gaussian_filter
from torch import Tensor

from visualgen.checkpoint.locate import checkpoint_path
from visualgen.media.hints import compute_hint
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
from visualgen.pocket.vae import decode, encode
from visualgen.pocket.world import COLOURS, TIMES, WIDTH, pick

LEAD_IN = 4  # steps before the clip starts, from which a worn opening is made
CLEARANCE = 26  # pixels from an edge, within which a subject's centre may leave part of it across the ring
MOST_WEAR = 0.12  # the noise on the latents that a worn opening is decoded from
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
    played: Tensor  # actions (steps, 2)
    effective: Tensor  # the same as they took effect, which is all that a clip can show
    sound: Tensor  # latents (channels, frames)
    swept: Tensor  # boolean (H, W) on the latents' grid: where the subject is at any time
    worn: Tensor | None = None  # its opening as a long clip hands it on: decoded from a chunk before, and encoded again
    hint: Tensor | None = None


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


def draw_example(rng: np.random.Generator) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Draw an example's plain fields and its arrays, of which the clips are still pixels.

    Only some get a worn opening or a hint, which cost as much again.
    """
    kind = str(rng.choice(list(DRIVES), p=list(DRIVES.values())))
    world, drive = draw_drive(kind, rng)
    played = drive.actions[1 + LEAD_IN :]
    episode = join_midway(world, drive.actions[: 1 + LEAD_IN]).end.play(played)
    swept = episode.masks["subject"].any(axis=0)
    arrays: dict[str, Any] = {
        "latents": episode.frames,
        "played": played.astype(np.float32),
        "effective": episode.actions.astype(np.float32),
        "sound": sound_latents(episode).numpy(),
        "swept": reduce(swept, "(h 8) (w 8) -> h w", "any"),
    }
    if rng.uniform() < (0.6 if kind == "steady" else 0.2):
        arrays["worn"] = join_midway(world, drive.actions[: LEAD_IN + OPENING]).frames
    if rng.uniform() < 0.35:
        arrays["hint"] = draw_hint(episode, rng)
    scene = episode.start.scene
    labels = {
        "drive": kind,
        "looks": (scene.subject, scene.colour, scene.time),
        "motion": drive.words,
        "is_whole": bool(CLEARANCE < scene.x < WIDTH - CLEARANCE),
        "has_flag": world.flag is not None,
    }
    return labels, arrays


class Shard(NamedTuple):
    """Examples as they are stored. Tensors are stacked, as many small ones are slow to send and to load."""

    labels: list[dict[str, Any]]
    tensor_names: list[list[str]]  # those that each example has
    tensors: dict[str, Tensor]

    def examples(self) -> list[Example]:
        rows = {name: iter(tensor) for name, tensor in self.tensors.items()}
        return [
            Example(**labels, **{name: next(rows[name]) for name in names})
            for labels, names in zip(self.labels, self.tensor_names, strict=True)
        ]


def draw_shard(rng: np.random.Generator, count: int) -> Shard:
    """Draw examples whose clips are still pixels."""
    labels, arrays = zip(*(draw_example(rng) for _ in range(count)), strict=True)
    tensors = {
        name: torch.from_numpy(np.stack([each[name] for each in arrays if name in each]))
        for name in set().union(*arrays)
    }
    return Shard(list(labels), [list(each) for each in arrays], tensors)


class Encoder:
    """The bundled VAE, on whole batches of clips."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.vae: Any = AutoencoderKLWan.from_pretrained(checkpoint_path("pocket") / "vae").to(device)
        self.mean = torch.tensor(self.vae.config.latents_mean, device=device).view(-1, 1, 1, 1)
        self.std = torch.tensor(self.vae.config.latents_std, device=device).view(-1, 1, 1, 1)

    def wear(self, latents: Tensor) -> Tensor:
        """Decode with errors such as the model makes, and encode the last few frames as an opening."""
        levels = MOST_WEAR * torch.rand_like(latents[:, :1, :1, :1, :1])
        lasting = torch.randn_like(latents[:, :, :1])  # a model's errors tend to stay from frame to frame
        decoded = decode(self.vae, latents + levels * self.std * (torch.randn_like(latents) + lasting))
        return encode(self.vae, decoded[:, :, -OPENING:].clamp(-1, 1))

    def encode_clips(self, clips: Tensor, *, worn: bool) -> Tensor:
        """Turn uint8 clips (N, T, H, W, 3) into latents."""
        encoded = []
        for batch in clips.split(2 if self.device == "cpu" else SHARD):  # a CPU is fastest within its cache
            latents = encode(self.vae, rearrange(batch.to(self.device), "n t h w c -> n c t h w") / 127.5 - 1)
            if worn:
                latents = self.wear(latents)
            encoded.append(((latents - self.mean) / self.std).half().cpu())
        return torch.cat(encoded)

    @torch.no_grad()
    def encode_shard(self, shard: Shard) -> Shard:
        clips = [name for name in ("latents", "worn", "hint") if name in shard.tensors]
        latents = {name: self.encode_clips(shard.tensors[name], worn=name == "worn") for name in clips}
        return shard._replace(tensors=shard.tensors | latents)


def load_examples(stage: Stage, count: int) -> list[Example]:
    """Read the examples in the stage's folder. The ranks first share the work of encoding any that are missing."""
    folder = stage.work / "omni-shards"
    folder.mkdir(parents=True, exist_ok=True)
    sizes = {start: min(SHARD, count - start) for start in range(0, count, SHARD)}
    paths = {start: folder / f"seed{stage.seed}-{start}-{size}.pt" for start, size in sizes.items()}
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    missing = [start for start in list(paths)[stage.rank :: ranks] if not paths[start].exists()]

    def stream(start: int) -> np.random.Generator:
        return Stage(f"{stage.name} examples from {start}", stage.work, 1, stage.seed).stream(0)

    encoder = Encoder(stage.device)
    drawn = stage.ahead(lambda start: draw_shard(stream(start), sizes[start]), missing)
    for start, shard in zip(missing, drawn, strict=True):
        stream(start)  # seeds torch in this process too
        partial = paths[start].with_suffix(".partial")
        torch.save(tuple(encoder.encode_shard(shard)), partial)
        partial.replace(paths[start])
    if dist.is_initialized():
        dist.barrier()
    return [example for path in paths.values() for example in Shard(*torch.load(path)).examples()]
