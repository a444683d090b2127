"""One trial of each mode of pocket-omni: a scene that training never drew, the request, and what came of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from visualgen.media.clips import array_as_clip
from visualgen.media.images import encode_image
from visualgen.pocket.evaluate import SEED, WHEN, Generate
from visualgen.pocket.omni.drivers import draw_world, drive_freely, drive_steadily, join_midway
from visualgen.pocket.omni.scenes import place_flag
from visualgen.pocket.omni.tracking import IN_AIR
from visualgen.pocket.omni.world import FRAME_RATE, OPENING, STEPS, Episode, World
from visualgen.pocket.world import COLOURS, TIMES, pick
from visualgen.request.params import MediaRef, VisualGenParams

LONG_SECONDS = 10
POLICY_CHUNKS = 4  # of 16 actions. The furthest flag is 45 steps away


class Outcome(NamedTuple):
    truth: Episode
    frames: np.ndarray  # that the model made
    actions: np.ndarray | None = None
    audio: np.ndarray | None = None
    hint: np.ndarray | None = None


def describe(world: World) -> str:
    """Name what the scene looks like, and no motion."""
    return f"a {world.scene.colour} {world.scene.subject} {WHEN[world.scene.time]}"


def as_image(picture: np.ndarray) -> MediaRef:
    return MediaRef(encode_image(picture, "png"), "bytes")


def as_video(frames: np.ndarray) -> MediaRef:
    return MediaRef(array_as_clip(frames, FRAME_RATE), "bytes")


@dataclass(frozen=True)
class Trial:
    """The trial of this number. It decides the scene and the seed, so every run asks the same."""

    generate: Generate
    number: int

    def begin(self) -> tuple[World, np.random.Generator]:
        rng = np.random.default_rng([SEED, self.number])
        return draw_world(rng), rng

    def ask(self, prompt: str, extras: dict[str, Any], turn: int = 0, **fields: Any) -> Any:
        seed = SEED + 100 * self.number + turn
        return self.generate(prompt, VisualGenParams(seed=seed, extra_params=extras, **fields))

    def steady_episode(
        self, steps: int, is_wanted: Callable[[tuple[str, ...]], bool], least_height: float = 0
    ) -> tuple[Episode, str]:
        """Play a steady drive whose words are as wanted and which starts high enough, and return it with those."""
        world, rng = self.begin()
        while True:
            drive = drive_steadily(rng, steps + 1)
            episode = join_midway(world, drive.actions)
            if is_wanted(drive.words) and episode.start.height >= least_height:
                return episode, " ".join(drive.words)

    def free_episode(self) -> tuple[Episode, np.ndarray]:
        """Play a chunk of random actions, and return it with those."""
        world, rng = self.begin()
        actions = drive_freely(rng, STEPS + 1).actions
        return join_midway(world, actions), actions[1:]

    def continuation(self) -> Outcome:
        """Go on for ten seconds from five frames of a subject that travels, with a prompt that names no motion."""
        frames = OPENING + LONG_SECONDS * FRAME_RATE
        truth, _ = self.steady_episode(frames - 1, lambda words: words[0] in ("right", "left"))
        source = as_video(truth.start.play(truth.actions[: OPENING - 1]).frames)
        extras = {"chunked": True, "condition_video_keep": "last"}
        made = self.ask(describe(truth.start), extras, video_reference=source, num_frames=frames)
        return Outcome(truth, made.video[0].numpy())

    def transfer(self, kind: str) -> Outcome:
        """Ask for another colour and time of day than the source has. The truth is the scene as it was asked for."""
        source, _ = self.steady_episode(STEPS, lambda words: True)
        scene = source.start.scene
        rng = np.random.default_rng([SEED, self.number, 1])
        colour = pick(rng, tuple(other for other in COLOURS if other != scene.colour))
        time = pick(rng, tuple(other for other in TIMES if other != scene.time))
        truth = replace(source, start=replace(source.start, scene=replace(scene, colour=colour, time=time)))
        if kind == "edge":
            hint = source.frames
            made = self.ask(describe(truth.start), {"edge": True}, video_reference=as_video(hint))
        else:
            hint = source.depth if kind == "depth" else source.segmentation
            made = self.ask(describe(truth.start), {kind: {"control": as_video(hint)}})
        return Outcome(truth, made.video[0].numpy(), hint=hint)

    def forward(self) -> Outcome:
        truth, actions = self.free_episode()
        extras = {"action_mode": "forward_dynamics", "domain_name": "pusht", "action": actions.tolist()}
        made = self.ask("", extras, image_reference=as_image(truth.start.picture))
        return Outcome(truth, made.video[0].numpy(), actions)

    def without_actions(self) -> Outcome:
        """Make a clip from the first frame of `forward`'s trial alone, as a model that ignores actions would."""
        truth, _ = self.free_episode()
        made = self.ask(describe(truth.start), {}, image_reference=as_image(truth.start.picture))
        return Outcome(truth, made.video[0].numpy())

    def inverse(self) -> Outcome:
        truth, _ = self.free_episode()
        extras = {"action_mode": "inverse_dynamics", "domain_name": "pusht"}
        made = self.ask("", extras, video_reference=as_video(truth.frames))
        return Outcome(truth, made.video[0].numpy(), made.action.numpy().reshape(-1, 2))

    def policy(self) -> Outcome:
        """Close the loop: the policy sees a render, and the renderer plays the chunk of actions that it chose."""
        start = place_flag(*self.begin())
        actions = np.zeros((0, 2))
        extras = {"action_mode": "policy", "domain_name": "pusht"}
        for turn in range(POLICY_CHUNKS):
            picture = start.play(actions).end.picture
            made = self.ask("stop at the flag", extras, turn, image_reference=as_image(picture))
            actions = np.concatenate([actions, made.action.numpy().reshape(-1, 2)])
        truth = start.play(actions)
        return Outcome(truth, truth.frames, actions)

    def sound(self) -> Outcome:
        """Make a clip with sound from a picture of a subject in the air. When it lands is up to the model."""
        truth, words = self.steady_episode(STEPS, lambda words: "jump" in words, least_height=IN_AIR)
        prompt = f"{describe(truth.start)}: {words}"
        made = self.ask(prompt, {"enable_audio": True}, image_reference=as_image(truth.start.picture))
        return Outcome(truth, made.video[0].numpy(), audio=made.audio.numpy().reshape(2, -1))
