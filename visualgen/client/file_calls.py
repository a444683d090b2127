"""Makes the clip of a `FileRequest`, by the client's call for its mode."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from visualgen.client.extend import count_opening_frames
from visualgen.client.file_request import FileRequest
from visualgen.client.http import Client
from visualgen.client.jobs import OnProgress, Waiting
from visualgen.client.receipts import NO_NOTES, Notes
from visualgen.client.results import Clip
from visualgen.client.sources import open_ending, open_source, with_own_size
from visualgen.client.uploads import pack
from visualgen.errors import RequestError
from visualgen.media.clips import FALLBACK_RATE, iter_frames
from visualgen.request.domains import name_of
from visualgen.request.mode_keys import HintKeys, as_hint_object
from visualgen.request.modes import COMPUTED_HINTS
from visualgen.request.params import read_clip_reference


def first_frame(request: FileRequest) -> Path | np.ndarray:
    """Return the image that actions start from, which the framework's samples give as a video."""
    if "image" in request.files:
        return request.files["image"]
    return next(iter_frames(open_source(request.files["video"], "video")))


def call_with_actions(client: Client, request: FileRequest) -> Clip:
    """Have actions played, found or chosen. The client's calls scale them, both ways."""
    extras = request.extras
    number = extras.get("domain_id")
    domain = extras.get("domain_name") or (number if number is None else name_of(number) or number)
    units = {name: value for name, value in request.units._asdict().items() if value is not None}
    fields: dict[str, Any] = request.fields | units | {"domain": domain, "seconds": request.seconds}
    if request.action_mode == "forward_dynamics":
        return client.simulate(first_frame(request), request.table, prompt=request.prompt, **fields)
    if request.action_mode == "inverse_dynamics":
        return client.infer_actions(request.files["video"], prompt=request.prompt, **fields)
    return client.act(first_frame(request), request.prompt, state=request.rows, **fields)


def controls_of(request: FileRequest) -> dict[str, Any]:
    """Write the hints as `Client.transfer` takes them: each as a clip, a preset or True."""
    hints = {kind: HintKeys.model_validate(as_hint_object(hint)) for kind, hint in request.hints.items()}
    if len({1.0 if hint.control_weight is None else hint.control_weight for hint in hints.values()}) > 1:
        raise RequestError("control_weight: all hints share one attention, which has no weights, so they must be equal")
    controls: dict[str, Any] = {}
    for kind, hint in hints.items():
        if kind in request.files:
            controls[kind] = request.files[kind]
        elif hint.control:
            controls[kind] = read_clip_reference(hint.control, kind)
        else:
            controls[kind] = getattr(hint, COMPUTED_HINTS[kind]) or True
    return controls


def send_as_stated(client: Client, request: FileRequest, on_progress: OnProgress | None) -> Clip:
    """Send the request's own fields, with its clips. What may take several chunks goes as a job."""
    clips = dict(request.clips)
    notes = NO_NOTES
    if request.keeps_ending:  # as `Client.extend` sends it, but for the server's default length
        opening = count_opening_frames(request.fields)
        source = open_ending(request.files["video"], opening)
        usual_rate = client._transport.facts.frame_rate or FALLBACK_RATE
        rate = request.fields.get("frame_rate") or source.frame_rate or usual_rate
        uploads = pack(client._transport, {"video": source}, rate, start=-opening)
        clips |= uploads.files
        notes = Notes(source).sending(uploads)
        request = replace(
            request, fields=with_own_size(client._transport, request.fields, source) | {"frame_rate": rate}
        )
    elif "video" in request.files:
        source = open_source(request.files["video"], "video")
        uploads = pack(client._transport, {"video": source}, request.fields.get("frame_rate"))
        clips |= uploads.files
        notes = Notes(source).sending(uploads)
    if request.seconds is not None:
        request = request.with_extras(chunked=True)
    image = clips.pop("image", None) or request.files.get("image")
    video = clips.pop("video", None)
    request = request.with_extras(**{kind: {"control": data} for kind, data in clips.items()})
    fields: dict[str, Any] = request.fields | {"video_reference": video, "seconds": request.seconds}
    fields["format"] = "safetensors" if request.action_mode else request.format
    if request.extras.get("chunked") or request.hints:
        clip = Waiting(wait=True, on_progress=on_progress).finish(client.submit(request.prompt, image=image, **fields))
        assert isinstance(clip, Clip)
    else:
        clip = client.video(request.prompt, image=image, **fields)
    return replace(clip, receipt=notes.added_to(clip.receipt))


def call_for_clip(client: Client, request: FileRequest, on_progress: OnProgress | None) -> Clip:
    """Choose the client's call, and make it. What it warns of is in the clip's receipt too."""
    fields: dict[str, Any] = request.fields | {
        "format": request.format,
        "seconds": request.seconds,
        "on_progress": on_progress,
    }
    if request.is_replay:
        return send_as_stated(client, request, on_progress)
    if request.action_mode:
        return call_with_actions(client, request)
    if request.hints:
        fields["extra_params"] = {key: value for key, value in request.extras.items() if key not in request.hints}
        clip = client.transfer(request.files.get("video"), request.prompt, control=controls_of(request), **fields)
    elif request.keeps_ending and request.has_length:
        clip = client.extend(request.files["video"], request.prompt, **fields)
    else:
        clip = send_as_stated(client, request, on_progress)
    assert isinstance(clip, Clip)
    return clip
