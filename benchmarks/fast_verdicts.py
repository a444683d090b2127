"""How often `fast` changes the pocket judge's verdict on whether a picture shows what its prompt asked for.

python -m benchmarks.fast_verdicts
"""

import statistics
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import typer

from visualgen.engine.runner import ModelRunner
from visualgen.execution.fast import LEAST_PSNR, FastChoice, list_candidates
from visualgen.guardrail.policy import make_policy
from visualgen.media.compare import psnr
from visualgen.pocket.evaluate import SEED, WHEN, clip_request, looks, unseen_scenes
from visualgen.pocket.judge import judge
from visualgen.pocket.world import Scene
from visualgen.request.params import VisualGenParams
from visualgen.request.service import Service, open_service

TASKS = ("text-to-image", "text-to-video", "image-to-video")


class Outcome(NamedTuple):
    """One prompt, made exactly and with a choice of `fast`'s."""

    was_right: bool
    is_right: bool
    psnr: float


def open_pocket(model: str) -> Service:
    return open_service(model, None, "cpu", make_policy("on", None, False))


def every_candidate(exact: ModelRunner) -> FastChoice:
    """Choose the first candidate of each part, whatever its speed or quality, and at any number of tokens."""
    plan = exact.execution
    candidates = list_candidates(plan.args, plan.checkpoint, plan.device, plan.dtype, dtype_is_given=False)
    return FastChoice.model_validate({part: names[0] for part, names in candidates.names().items() if names})


def request_for(task: str, scene: Scene, seed: int) -> tuple[str, VisualGenParams]:
    if task != "text-to-image":
        return clip_request(scene, seed, from_image=task == "image-to-video")
    params = VisualGenParams(seed=SEED + seed, extra_params={"output_type": "image"})
    return f"a {scene.colour} {scene.subject} on a road {WHEN[scene.time]}", params


def judge_all(
    service: Service, exact: ModelRunner, runners: Mapping[str, ModelRunner], task: str, count: int
) -> dict[str, list[Outcome]]:
    """Make so many unseen scenes exactly and by each of the `runners`, and judge every result."""
    outcomes: dict[str, list[Outcome]] = {name: [] for name in runners}
    for seed, scene in enumerate(unseen_scenes(count)):
        plan = service.admit(*request_for(task, scene, seed))
        wanted = looks(scene) | {"motion": "none" if task == "text-to-image" else scene.motion}
        reference = exact.generate(plan).outputs.video
        was_right = judge(reference).matches(**wanted)
        for name, runner in runners.items():
            video = runner.generate(plan).outputs.video
            outcomes[name].append(Outcome(was_right, judge(video).matches(**wanted), psnr(video, reference)))
    return outcomes


def count_changes(outcomes: list[Outcome]) -> int:
    return sum(outcome.was_right != outcome.is_right for outcome in outcomes)


def describe(outcomes: list[Outcome]) -> str:
    levels = [outcome.psnr for outcome in outcomes]
    right = f"{sum(outcome.was_right for outcome in outcomes)} -> {sum(outcome.is_right for outcome in outcomes)}"
    return (
        f"{count_changes(outcomes)} of {len(outcomes)} verdicts changed; right {right}; "
        f"median {statistics.median(levels):.1f} dB; {sum(level < LEAST_PSNR for level in levels)} under {LEAST_PSNR:g}"
    )


def main(model: str = "pocket-4step", count: int = 200) -> None:
    """Judge `count` prompts of each task: as `fast` chooses here, and with every candidate forced on."""
    service = open_pocket(model)
    exact = ModelRunner(service, warm_up=False)
    runners = {
        "as chosen": ModelRunner(replace(service, fast=True), warm_up=False),
        "forced": ModelRunner(replace(service, fast_choice=every_candidate(exact)), warm_up=False),
    }
    for name, runner in runners.items():
        print(f"{name}: {runner.execution.fast}")
    for task in TASKS:
        for name, outcomes in judge_all(service, exact, runners, task, count).items():
            print(f"{task}, {name}: {describe(outcomes)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
