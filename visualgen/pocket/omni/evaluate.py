"""Scores each mode of pocket-omni against what really happens. docs/internals/pocket-omni.md explains the measures."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import torch

from visualgen.checkpoint.locate import checkpoint_path
from visualgen.models.vae import Autoencoder
from visualgen.pocket.evaluate import Generate
from visualgen.pocket.omni.drivers import drive_freely, stops_at_flag
from visualgen.pocket.omni.sound import SAMPLE_RATE
from visualgen.pocket.omni.tracking import SubjectTrack, find_landings, find_thuds, track
from visualgen.pocket.omni.trials import POLICY_CHUNKS, Trial
from visualgen.pocket.omni.world import OPENING, STEPS, Episode, around_ring
from visualgen.pocket.world import FRAMES
from visualgen.request.seams import frame_change

Figures = dict[str, float]
SPEED_TOLERANCE = 0.2  # as a share of the true speed
TRACK_TOLERANCE = 2.0  # pixels
SEAM_LIMIT = 1.5  # times the change elsewhere


def means(rows: list[Figures]) -> Figures:
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}


def heights_in(seen: SubjectTrack, truth: Episode) -> np.ndarray:
    """Turn a track's rows into heights above the true scene's road."""
    scene = truth.start.scene
    return scene.ground - scene.size / 2 - seen.rows


def distances(seen: SubjectTrack, truth: Episode) -> np.ndarray:
    """Return how far the subject is from where it should be in each frame, in pixels."""
    return np.hypot(around_ring(seen.columns - truth.columns), heights_in(seen, truth) - truth.heights)


def keeps_speed(seen: SubjectTrack, true_speed: float) -> bool:
    return abs(seen.speed / true_speed - 1) <= SPEED_TOLERANCE


@torch.no_grad()
def through_vae(vae: Autoencoder, frames: np.ndarray) -> np.ndarray:
    """Encode and decode a long clip in the chunks that it is made in, as a faultless transformer would make it."""
    starts = range(0, len(frames) - OPENING, FRAMES - OPENING)
    chunks = [vae.decode(vae.encode(torch.from_numpy(frames[start : start + FRAMES]))) for start in starts]
    return np.concatenate([frames[:OPENING], *(chunk[OPENING:].numpy() for chunk in chunks)])


def score_continuation(trials: list[Trial]) -> Figures:
    """Measure the speed in the first chunk and in the whole clip, the looks in every frame, and the seams."""
    vae = Autoencoder(checkpoint_path("pocket") / "vae", "cpu", torch.float32)
    rows = []
    for trial in trials:
        truth, frames, *_ = trial.continuation()
        scene = truth.start.scene
        seen = track(frames)
        at_best = track(through_vae(vae, truth.frames))
        speed = float(truth.columns[1] - truth.columns[0])
        changes = np.array([frame_change(before, after) for before, after in pairwise(frames)])
        is_seam = np.zeros(len(changes), bool)
        is_seam[FRAMES - 1 :: FRAMES - OPENING] = True
        seam_ratios = changes[is_seam] / changes[OPENING:][~is_seam[OPENING:]].mean()
        rows.append(
            {
                "keeps_speed": keeps_speed(track(frames[OPENING - 1 : FRAMES]), speed),
                "keeps_speed_for_10_seconds": keeps_speed(seen, speed),
                "subject_and_colour_hold": (seen.subject, seen.colour) == (scene.subject, scene.colour),
                "they_hold_in_the_vae_alone": (at_best.subject, at_best.colour) == (scene.subject, scene.colour),
                "seam_ratio": seam_ratios.mean(),
                "seams_within_limit": (seam_ratios <= SEAM_LIMIT).mean(),
            }
        )
    return means(rows)


def score_transfer(trials: list[Trial], kind: str) -> Figures:
    """Measure the look in every frame, and the mean distance from the source's track."""
    rows = []
    for trial in trials:
        truth, frames, *_ = trial.transfer(kind)
        seen = track(frames)
        takes_look = (seen.colour, seen.time) == (truth.start.scene.colour, truth.start.scene.time)
        misses = distances(seen, truth)
        rows.append(
            {
                "takes_look": takes_look,
                "pixels": misses.mean(),
                "pixels_in_worst_frame": misses.max(),
                "both": takes_look and misses.mean() <= TRACK_TOLERANCE,
            }
        )
    return means(rows)


def score_forward(trials: list[Trial]) -> Figures:
    """Measure the last frame. Of two ways to ignore the actions, the better is the one to beat."""
    rows = []
    for trial in trials:
        truth, frames, *_ = trial.forward()
        distance = distances(track(frames), truth)[-1]
        rows.append(
            {
                "pixels": distance,
                "within_2_pixels": distance <= TRACK_TOLERANCE,
                "pixels_on_the_truth": distances(track(truth.frames), truth)[-1],  # the tracker's own error
                "pixels_without_actions": distances(track(trial.without_actions().frames), truth)[-1],
                "pixels_standing_still": np.hypot(truth.columns[-1] - truth.columns[0], truth.heights[-1]),
            }
        )
    figures = means(rows)
    ignoring = min(figures["pixels_without_actions"], figures["pixels_standing_still"])
    return figures | {"times_closer": ignoring / figures["pixels"]}


def score_inverse(trials: list[Trial]) -> Figures:
    """Measure R² for each channel, against the actions as they were played."""
    played = np.concatenate([trial.free_episode()[1] for trial in trials])
    found = np.concatenate([np.asarray(trial.inverse().actions) for trial in trials])
    throttle, jump = 1 - np.square(found - played).mean(axis=0) / played.var(axis=0)
    return {"throttle_r2": float(throttle), "jump_r2": float(jump)}


def score_policy(trials: list[Trial]) -> Figures:
    rows = []
    for trial in trials:
        truth, _, actions, *_ = trial.policy()
        assert actions is not None and truth.start.flag is not None
        _, rng = trial.begin()
        random = drive_freely(rng, POLICY_CHUNKS * STEPS).actions
        rows.append(
            {
                "reaches_goal": stops_at_flag(truth.start, actions),
                "pixels": abs(truth.end.scene.x - truth.start.flag),
                "random_actions_reach_it": stops_at_flag(truth.start, random),
            }
        )
    return means(rows)


def are_in_step(landings: list[int], thuds: list[int]) -> bool:
    """Say whether there is a landing, and each landing and each thud has one of the other within a frame.

    One in a clip's first or last two frames needs no partner, as that may lie outside the clip.
    """
    inner = range(2, FRAMES - 2)
    is_heard = all(any(abs(thud - frame) <= 1 for thud in thuds) for frame in landings if frame in inner)
    is_seen = all(any(abs(thud - frame) <= 1 for frame in landings) for thud in thuds if thud in inner)
    has_pair = any(abs(thud - frame) <= 1 for thud in thuds for frame in landings)
    return is_heard and is_seen and has_pair


def score_sound(trials: list[Trial]) -> Figures:
    """Compare the thuds with the landings in the same clip and, to show what chance scores, in the next one."""
    landings = []
    thuds = []
    for trial in trials:
        outcome = trial.sound()
        landings.append(find_landings(heights_in(track(outcome.frames), outcome.truth)))
        thuds.append(find_thuds(np.asarray(outcome.audio), SAMPLE_RATE))
    return {
        "in_step": float(np.mean(list(map(are_in_step, landings, thuds)))),
        "in_step_by_chance": float(np.mean(list(map(are_in_step, landings, [*thuds[1:], thuds[0]])))),
    }


MEASURES: dict[str, Callable[[list[Trial]], Figures]] = {
    "continuation": score_continuation,
    "edge": partial(score_transfer, kind="edge"),
    "depth": partial(score_transfer, kind="depth"),
    "seg": partial(score_transfer, kind="seg"),
    "forward": score_forward,
    "inverse": score_inverse,
    "policy": score_policy,
    "sound": score_sound,
}


def score(generate: Generate, measure: str, count: int, first: int = 0) -> Figures:
    """Score one of `MEASURES` on `count` trials."""
    return MEASURES[measure]([Trial(generate, number) for number in range(first, first + count)])
