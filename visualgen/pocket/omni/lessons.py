"""Each mode as a batch to learn from: the same segments that a request for it is served with, and prompts."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from visualgen.models.cosmos3.segments import Segment, action_segment, sound_segment, video_segment
from visualgen.pocket.omni.examples import Example
from visualgen.pocket.omni.words import DIRECTIONS, token_ids
from visualgen.pocket.omni.world import FRAME_RATE, OPENING
from visualgen.pocket.world import SUBJECTS, pick
from visualgen.request.domains import DOMAINS
from visualgen.request.modes import FRAMES_PER_LATENT

DOMAIN = DOMAINS["pusht"]  # the one domain of stock diffusers whose actions are two numbers
# Positions count latent frames, so at this rate an action or a sound token lies on its own frame.
TOKEN_RATE = FRAMES_PER_LATENT * FRAME_RATE
EMPTY_PROMPTS = 0.1  # the share, in modes that are guided
PLAINLY_IN_AIR = 0.3  # as a share of the top height


@dataclass(frozen=True)
class Lesson:
    name: str
    segments: list[Segment]  # whose noisy parts still hold the right answer
    prompts: list[list[int]]
    swept: Tensor  # (batch, H, W): 1 where a subject passes and 0 elsewhere. Errors in the video count more there
    shift: float  # of the noise levels. It is high where the layout must be worked out from little


def stack(tensors: list[Tensor | None]) -> Tensor:
    return torch.stack([tensor for tensor in tensors if tensor is not None]).float()


def swept_by(examples: list[Example]) -> Tensor:
    return stack([example.swept for example in examples])


def draw_looks(example: Example, rng: np.random.Generator, chance_to_omit: float) -> list[str]:
    return [word for word in example.looks if rng.uniform() >= chance_to_omit]


def draw_motion(example: Example, rng: np.random.Generator) -> list[str]:
    """Name the example's drive. People also say "stop at the flag" and "jump on the spot"."""
    if example.motion in (("flag",), ("jump",)) and rng.uniform() < 0.4:
        return [*example.motion, "still"]
    if example.motion == ("flag",) and rng.uniform() < 0.2:
        return ["flag", "right" if example.played[0, 0] > 0 else "left"]
    return list(example.motion)


def shows_its_motion(example: Example, clean_frames: int) -> bool:
    """Say whether a prompt may leave the motion out. A subject is never to turn, stop or start jumping unasked."""
    if example.drive != "steady":
        return False
    if "jump" not in example.motion:
        return True
    steps_seen = (0, 1, OPENING - 1)[clean_frames]
    return bool((example.effective[:steps_seen, 1] > PLAINLY_IN_AIR).any())


def draw_played(example: Example, rng: np.random.Generator) -> Tensor:
    """Return the example's actions. Some have a negative jump in place of 0, which the world takes as the same."""
    rows = example.played.clone()
    if rng.uniform() < 0.1:
        rows[rows[:, 1] == 0, 1] = -rng.uniform()
    return rows


def as_prompt(words: list[str], rng: np.random.Generator) -> list[int]:
    rng.shuffle(words)
    return token_ids(words, system=bool(rng.integers(2)))


def video_of(examples: list[Example], rng: np.random.Generator, clean_frames: int) -> Segment:
    """Stack the clips. What is given is often worn or a little noisy, so that errors fade in a long clip."""
    latents = stack([example.latents for example in examples])
    for clip, example in zip(latents, examples, strict=True):
        given = clip[:, :clean_frames]
        if example.worn is not None and clean_frames <= example.worn.shape[1] and rng.uniform() < 0.75:
            given.copy_(example.worn[:, :clean_frames])
        given += max(rng.uniform(-0.1, 0.12), 0) * torch.randn_like(given)
    return video_segment(latents, FRAME_RATE, clean_frames)


def actions_of(rows: Tensor, *, given: bool) -> Segment:
    """Describe a batch of actions (batch, steps, width)."""
    _, steps, width = rows.shape
    one = action_segment(rows[0], steps if given else 0, width, TOKEN_RATE, first=1, domain=DOMAIN.id)
    return replace(one, latents=rearrange(rows, "b t c -> b c t 1 1"))


def sound_of(examples: list[Example]) -> Segment:
    latents = stack([example.sound for example in examples])
    _, channels, tokens = latents.shape
    return replace(sound_segment(channels, tokens, TOKEN_RATE, "cpu"), latents=latents[..., None, None])


class Syllabus:
    """Draws lessons. Each mode takes only the examples whose motion follows from what that mode is told."""

    def __init__(self, examples: list[Example]) -> None:
        self.everything = examples
        self.hinted = [each for each in examples if each.hint is not None]
        self.steady = [each for each in examples if each.drive == "steady"]
        self.jumping = [each for each in self.steady if "jump" in each.motion]
        self.turning = [each for each in examples if each.drive == "turning"]
        self.to_flag = [each for each in examples if each.drive == "flag"]
        self.whole = [each for each in examples if each.is_whole]
        self.steady_from_text = [each for each in self.steady if each.is_whole and not each.has_flag]
        self.to_flag_from_text = [each for each in self.to_flag if each.is_whole]

    def draw(self, pool: list[Example], rng: np.random.Generator, count: int) -> list[Example]:
        pool = pool or self.everything  # a run of a few steps has too few examples to fill every pool
        return [pool[row] for row in rng.integers(len(pool), size=count)]

    def still(self, rng: np.random.Generator, count: int) -> Lesson:
        examples = self.draw(self.whole, rng, count)
        prompts = []
        for example in examples:
            words = draw_looks(example, rng, 0.08)
            if example.has_flag:
                words.append("flag")
            if rng.uniform() < 0.3:
                words += [word for word in example.motion if word != "flag"]
            is_empty = rng.uniform() < EMPTY_PROMPTS
            prompts.append(as_prompt([] if is_empty else words, rng))
        video = video_segment(stack([example.latents[:, :1] for example in examples]), FRAME_RATE)
        return Lesson("still", [video], prompts, swept_by(examples), shift=3)

    def clip(self, rng: np.random.Generator, count: int, *, sound: bool) -> Lesson:
        """Teach a clip from text (no latent frame is given), from an image (one), or as a continuation (two)."""
        clean_frames = int(rng.choice(3, p=(0.2, 0.45, 0.35) if sound else (0.12, 0.08, 0.8)))
        examples = []
        prompts = []
        for _ in range(count):
            example = self.draw_clip(rng, clean_frames, sound=sound)
            words = draw_looks(example, rng, 0.4 if clean_frames else 0.06)
            must_name_motion = not shows_its_motion(example, clean_frames)
            if must_name_motion or rng.uniform() > (0.6 if clean_frames == 2 else 0.12):
                words += draw_motion(example, rng)
            is_empty = not must_name_motion and rng.uniform() < EMPTY_PROMPTS
            examples.append(example)
            prompts.append(as_prompt([] if is_empty else words, rng))
        segments = [video_of(examples, rng, clean_frames)]
        if sound:
            segments.append(sound_of(examples))
        name = ("text", "image", "continuation")[clean_frames]
        return Lesson(name, segments, prompts, swept_by(examples), shift=9)

    def draw_clip(self, rng: np.random.Generator, clean_frames: int, *, sound: bool) -> Example:
        """Draw an example that can open with this many given frames."""
        chance = rng.uniform()
        if clean_frames == 0:
            pool = self.to_flag_from_text if chance < 0.1 else self.steady_from_text
        elif chance < 0.08:
            pool = self.to_flag
        elif clean_frames == 2 and chance < 0.23:
            pool = self.turning
        elif sound and chance > 0.7:  # landings are rare
            pool = self.jumping
        else:
            pool = self.steady
        return self.draw(pool, rng, 1)[0]

    def transfer(self, rng: np.random.Generator, count: int, latent_frames: int) -> Lesson:
        """Teach a transfer. The VAE is causal, so a clip's first latents are a shorter clip, which costs far less."""
        examples = self.draw(self.hinted, rng, count)
        hints = stack([example.hint for example in examples])[:, :, :latent_frames]
        hints += max(rng.uniform(-0.1, 0.2), 0) * torch.randn_like(hints)  # a hint may come compressed
        clean_frames = int(latent_frames > 1 and rng.uniform() < 0.2)  # as in every chunk but the first
        latents = video_of(examples, rng, clean_frames).latents[:, :, :latent_frames]
        prompts = []
        for example in examples:
            words = draw_looks(example, rng, 0.06)
            if rng.uniform() < 0.25:  # the hint shows the subject
                words = [word for word in words if word not in SUBJECTS]
            if rng.uniform() < 0.4:
                words += example.motion
            prompts.append(as_prompt([] if rng.uniform() < EMPTY_PROMPTS else words, rng))
        segments = [video_segment(hints, FRAME_RATE, latent_frames), video_segment(latents, FRAME_RATE, clean_frames)]
        return Lesson("transfer", segments, prompts, swept_by(examples), shift=5)

    def dynamics(self, rng: np.random.Generator, count: int, *, forward: bool) -> Lesson:
        """Teach forward or inverse dynamics. A direction in the prompt is drawn at random, so that it is ignored."""
        examples = self.draw(self.everything, rng, count)
        prompts = []
        for example in examples:
            words = draw_looks(example, rng, 0.6)
            if rng.uniform() < 0.3:
                words.append(pick(rng, (*DIRECTIONS, "jump", "flag")))
            prompts.append(as_prompt(words, rng))
        rows = stack([draw_played(example, rng) if forward else example.effective for example in examples])
        clean_frames = 1 if forward else examples[0].latents.shape[1]
        segments = [video_of(examples, rng, clean_frames), actions_of(rows, given=forward)]
        if forward:
            return Lesson("forward", segments, prompts, swept_by(examples), shift=8)
        # With less noise, it would read the actions and not the clip.
        return Lesson("inverse", segments, prompts, swept_by(examples), shift=14)

    def policy(self, rng: np.random.Generator, count: int) -> Lesson:
        """Teach the policy to reach the flag, or to move as the prompt says."""
        examples = [self.draw(self.to_flag if rng.uniform() < 0.8 else self.steady, rng, 1)[0] for _ in range(count)]
        prompts = []
        for example in examples:
            words = draw_looks(example, rng, 0.6)
            if example.drive == "flag" or rng.uniform() > 0.1:
                words += draw_motion(example, rng)
            prompts.append(as_prompt(words, rng))
        rows = stack([example.effective for example in examples])
        segments = [video_of(examples, rng, clean_frames=1), actions_of(rows, given=False)]
        return Lesson("policy", segments, prompts, swept_by(examples), shift=8)

    def lessons(self, step: int, rng: np.random.Generator, batch: int) -> list[Lesson]:
        """Draw one step's lessons. Clips have the least to go on and are the slowest to learn, so they get most.

        Every rank has the same kinds, so all use the same weights and take as long.
        """
        half = batch // 2
        lessons = [
            self.clip(rng, batch, sound=True),
            self.clip(rng, batch, sound=False),
            self.dynamics(rng, half, forward=True),
            self.policy(rng, half) if step % 2 else self.dynamics(rng, half, forward=False),
        ]
        if step % 4 == 0:
            return [*lessons, self.still(rng, batch + half)]
        count, latent_frames = {1: (batch, 2), 2: (batch + half, 1), 3: (half, 5)}[step % 4]
        return [*lessons, self.transfer(rng, count, latent_frames)]
