"""Chooses the format of a request's result, and refuses a result for which the server has no room."""

import shutil
from dataclasses import replace
from pathlib import Path

from visualgen.errors import RequestError
from visualgen.media.formats import CLIPS, TENSORS, check_format
from visualgen.request.plan import Plan
from visualgen.server.wire import ImageBody, VideoBody
from visualgen.server.worker import StorageError, WorkerRequest

MAX_TENSOR_BYTES = 2 << 30  # of frames in a tensor file, which is built in memory and copied between the processes
ANY_TENSOR_FILE = {"*/*", "application/*", *TENSORS.values()}
NO_ACTIONS_IN_MP4 = "an MP4 holds no actions: send this request as a job, and read them from the job's `action`"


def choose_format(body: ImageBody | VideoBody, plan: Plan, accept: str) -> str:
    """Choose the result's format. Actions come as tensors, unless the caller names no format and accepts only MP4."""
    format = body.format
    if not plan.actions:
        return check_format(format)
    if "format" not in body.model_fields_set and accepts_only_mp4(accept):
        return "mp4"
    if format in CLIPS:
        raise RequestError(
            f"format {format!r} cannot hold the actions of action_mode {plan.actions.mode!r}: ask for safetensors or "
            "pt. For the frames alone, send no format, and the header `Accept: video/mp4`"
        )
    return "safetensors" if format == "auto" else format


def accepts_only_mp4(accept: str) -> bool:
    """Say whether an Accept header names MP4, and nothing that a tensor file could pass for."""
    media_types = {item.partition(";")[0].strip().lower() for item in accept.split(",")}
    return CLIPS["mp4"] in media_types and not media_types & ANY_TENSOR_FILE


def warn_of_lost_actions(request: WorkerRequest) -> WorkerRequest:
    """Add a warning to a synchronous request whose reply will leave out the actions that the model finds."""
    plan = request.plan
    if not plan.actions or plan.actions.given or request.format in TENSORS:
        return request
    return replace(request, plan=replace(plan, warnings=(*plan.warnings, NO_ACTIONS_IN_MP4)))


def check_room(plan: Plan, format: str, folder: Path) -> None:
    """Refuse a clip of several chunks whose file would not fit in memory, or whose chunks would not fit in `folder`."""
    if plan.chunk_count == 1:
        return
    needed = plan.raw_bytes
    frames = f"{plan.num_frames:,} frames of {plan.output_width}x{plan.height} take {needed / 2**30:,.1f} GiB"
    if format in TENSORS and needed > MAX_TENSOR_BYTES:
        mp4 = "mp4 (with actions: no format, and the header `Accept: video/mp4`)" if plan.actions else "format mp4"
        raise RequestError(
            f"{frames} as {format}, and the limit is {MAX_TENSOR_BYTES >> 30} GiB: ask for {mp4}, or send shorter "
            "requests"
        )
    try:
        free = shutil.disk_usage(folder).free
    except OSError as error:
        raise StorageError(f"the server's storage failed: {error.strerror}") from None
    if needed > free:
        raise StorageError(
            f"{frames} until they are encoded, and the server's storage has {free / 2**30:,.1f} GiB free: "
            "send shorter requests, or give the server a larger --storage"
        )
