"""Checks what a request's mode takes: a video file, and the files that a request file names."""

from pathlib import Path
from typing import Any

from visualgen.check.report import CheckResult
from visualgen.checkpoint.reader import Checkpoint
from visualgen.errors import RequestError
from visualgen.media.clips import iter_frames, open_clip, read_clip_file
from visualgen.media.images import cover_crop
from visualgen.request.like_clip import like_clip, whole_inverse_dynamics, whole_transfer
from visualgen.request.modes import HINT_KINDS
from visualgen.request.named_files import with_references
from visualgen.request.params import MediaRef, VisualGenParams
from visualgen.request.plan import Plan
from visualgen.request.prompt_files import PromptFile
from visualgen.request.resolve import resolve


def check_video(path: Path, checkpoint: Checkpoint | None, params: VisualGenParams) -> CheckResult:
    """Check a video's limits and both of its ends and, for a model, say how a continuation would crop and scale it."""
    result = CheckResult(name=str(path), kind="video")
    try:
        clip = open_clip(read_clip_file(path), str(path))
        width, height = clip.size
        result.facts.size = f"{width}x{height}"
        result.facts.num_frames = clip.num_frames
        result.facts.frame_rate = clip.frame_rate
        result.notes += clip.conversions
        next(iter_frames(clip, start=-1))
        if checkpoint is None:
            result.notes.append("pass --model to see the crop")
            return result
        fields = params.model_dump(exclude_unset=True, exclude_none=True)
        fields = like_clip(fields | {"extra_params": {"condition_video_keep": "last"}}, clip, checkpoint)
        plan = resolve("", VisualGenParams(**fields, video_reference=MediaRef(clip.data, "bytes")), checkpoint)
    except RequestError as error:
        result.fail(str(error).removeprefix(f"{path}: "))
        return result
    crop = cover_crop(clip.size, plan.width, plan.height)
    result.facts.crop = dict(zip(("left", "top", "right", "bottom"), crop, strict=True))
    result.facts.scaled_to = f"{plan.width}x{plan.height}"
    result.notes += plan.warnings
    return result


def params_of(
    request: PromptFile, flags: VisualGenParams, checkpoint: Checkpoint | None
) -> tuple[VisualGenParams, tuple[str, ...]]:
    """Write a request file's settings and files as `generate` would run them, with any warnings.

    Actions count as the model's.
    """
    fields: dict[str, Any] = request.under(flags.model_dump(exclude_unset=True))
    paths = dict(request.files.paths)
    extras = fields.get("extra_params", {})
    if "actions" in paths:
        from visualgen.request.action_rows import read_actions

        fields["extra_params"] = extras | {"action": read_actions(paths.pop("actions")).tolist()}
    is_transfer = any(extras.get(kind) not in (None, False) for kind in HINT_KINDS)
    leading = next((role for role in ("video", *HINT_KINDS) if role in paths), None)
    if checkpoint and leading and (is_transfer or extras.get("condition_video_keep") == "last"):
        fields = like_clip(fields, open_clip(read_clip_file(paths[leading]), leading), checkpoint)
    if is_transfer:
        fields = whole_transfer(fields)
    references = {role: MediaRef(str(path), "path") for role, path in paths.items()}

    def params_with(**changes: Any) -> VisualGenParams:
        return VisualGenParams(**with_references(fields | changes, references))

    if checkpoint and "video" in paths and extras.get("action_mode") == "inverse_dynamics":
        whole, warnings = whole_inverse_dynamics(
            fields["extra_params"], checkpoint, lambda extras: resolve("", params_with(extra_params=extras), checkpoint)
        )
        return params_with(extra_params=whole), warnings
    return params_with(), ()


def describe_mode(result: CheckResult, plan: Plan) -> None:
    """State the task and the output of a request that asks for more than a plain still or clip."""
    if not (plan.video or plan.transfer or plan.actions or plan.chunks or plan.sound):
        return
    parts = [f"{plan.shape} at {plan.frame_rate:.4g} a second"]
    if plan.chunk_count > 1:
        parts.append(f"in {plan.chunk_count} chunks of {plan.chunk_shape.num_frames}")
    if plan.sound:
        parts.append("with sound")
    if plan.actions:
        parts.append(f"with {plan.num_frames - 1} actions of {plan.actions.width} values")
    if plan.actions and plan.actions.given:
        result.notes.append("its actions were checked as if in the model's units: `generate` asks for --units")
    result.facts.task = plan.task
    result.facts.output = ", ".join(parts)
