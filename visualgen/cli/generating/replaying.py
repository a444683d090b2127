"""Makes the request of `generate --replay`, and checks that it is given the original's input files."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import typer

from visualgen.cli.common import warn
from visualgen.cli.generating.request import ModeFlags
from visualgen.client.file_request import FileRequest
from visualgen.client.sources import open_ending, open_source
from visualgen.client.uploads import exact_copy
from visualgen.errors import RequestError, quote
from visualgen.media.clips import InputClip, iter_frames, portable_clip
from visualgen.media.formats import CLIPS, STILLS
from visualgen.media.images import portable_image
from visualgen.request.action_stats import Scaling
from visualgen.request.named_files import flag_for
from visualgen.request.receipt import ClipRecord
from visualgen.request.replay import Original, SourceRecord
from visualgen.request.units import ActionSpace


def uploads_of(clip: InputClip, record: ClipRecord, original: Original) -> Iterator[bytes]:
    """Yield each form in which the client may have sent a clip, if it has the frames that the server got."""
    yield clip.data
    is_of_that_size = all(0 <= sent - own <= 1 for sent, own in zip(record.size, clip.size, strict=True))
    if record.num_frames > clip.num_frames or not is_of_that_size:
        return
    start = clip.num_frames - record.num_frames if original.keeps_ending else 0
    frame_rate = clip.frame_rate or original.request.frame_rate
    stop = start + record.num_frames
    if exact := exact_copy(clip, frame_rate, start, stop):
        yield exact
    yield portable_clip(clip, start=start, stop=stop, frame_rate=frame_rate, lossless=False)


def find_upload(clip: InputClip, record: ClipRecord, original: Original) -> bytes | None:
    forms = uploads_of(clip, record, original)
    return next((data for data in forms if hashlib.sha256(data).hexdigest() == record.sha256), None)


def read_original_clip(role: str, record: ClipRecord, path: Path | None, original: Original) -> bytes:
    """Return the very clip that the original's model was given. Raises RequestError unless it comes from `path`."""
    name = "video" if role == "video" else f"{role} hint"
    needed = f"the original was given the {name} with the SHA-256 {quote(record.sha256)}"
    if path is None:
        raise RequestError(f"{needed}: pass it as {flag_for(role)}")
    continuation = original.request.continuation
    if continuation and original.keeps_ending:
        clip = open_ending(path, 4 * max(continuation.latent_indexes) + 1)
    else:
        clip = open_source(path, name)

    upload = record.upload if isinstance(record, SourceRecord) else None
    data = find_upload(clip, upload or record, original)
    if data is None and clip.sha256 == record.sha256:
        warn([f"{path} cannot be encoded here just as the client uploaded it, so pixels may differ"])
        return clip.data
    if data is None:
        raise RequestError(f"{needed}, and {path} is another")
    return data


def read_original_inputs(original: Original, files: dict[str, Path]) -> dict[str, bytes]:
    """Check all the input files, and return by role those that are not sent as a path."""
    records = original.clips
    if original.input_image and "video" in files and "image" not in files:  # `generate --url` sent its first frame
        frame = portable_image(next(iter_frames(open_source(files["video"], "video"))))
        if hashlib.sha256(frame).hexdigest() == original.input_image.sha256 and len(files) == 1:
            return {"image": frame}
    original.check_image(files.get("image"))
    for role in files.keys() - records.keys() - {"image"}:
        raise RequestError(f"the original was given no such file: drop {flag_for(role)}")
    return {role: read_original_clip(role, record, files.get(role), original) for role, record in records.items()}


def original_space(original: Original) -> ActionSpace | None:
    """Rebuild the units in which the original's actions were handed over. A server's own are the model's."""
    actions = original.request.actions
    if actions is None:
        return None
    record = original.units or {"units": "model"}
    scaling = None
    try:
        if record.get("scaling"):
            stored = record["scaling"]
            offset, scale = np.array([stored["offset"], stored["scale"]], np.float64).reshape(2, actions.width)
            scaling = Scaling(offset=offset, scale=scale, method=stored["method"], source=stored["source"])
        return ActionSpace(actions.domain_name, actions.width, record["units"], scaling, record.get("poses"))
    except (KeyError, TypeError, ValueError) as error:
        raise RequestError(f"cannot replay it: its receipt's units are damaged ({error})") from None


def request_from_original(original: Original, modes: ModeFlags, format: str) -> FileRequest:
    is_image = original.request.output_type == "image"
    if is_image and format in CLIPS:
        raise typer.BadParameter(f"the original is an image, which a .{format} file is not")
    if not is_image and format in STILLS:
        raise typer.BadParameter(f"the original is a clip, which a .{format} file is not")
    files = modes.files
    return FileRequest(
        original.request_today().prompt,
        original.fields(),
        format,
        files={"image": files["image"]} if "image" in files else {},
        is_replay=True,
        clips=read_original_inputs(original, files),
        space=original_space(original),
    )
