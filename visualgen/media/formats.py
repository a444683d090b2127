"""The output formats: their names and media types, and encoding to and decoding from any of them."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from visualgen.errors import RequestError, excerpt, quote
from visualgen.files import PathLike
from visualgen.media.frames import Frames, Waveform, as_array
from visualgen.media.images import encode_image, open_image

STILLS = {"png": "image/png", "jpeg": "image/jpeg", "webp": "image/webp"}
CLIPS = {"mp4": "video/mp4", "avi": "video/x-msvideo"}
TENSORS = dict.fromkeys(("safetensors", "pt"), "application/octet-stream")
MEDIA_TYPES = STILLS | CLIPS | TENSORS
RATE_DTYPES = {"frame_rate": np.float32, "audio_sample_rate": np.int64}
TENSOR_DTYPES = {"U8": "u1", "I32": "<i4", "I64": "<i8", "BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"}
ACTION_LABELS = {"units": "action_units", "domain": "action_domain"}  # their keys in a safetensors header
OTHER_NAMES = {"jpg": "jpeg", "auto": "mp4"}
DEFAULT_QUALITY = 95  # of a JPEG or a WebP, out of 100


class SoundAndActions(NamedTuple):
    """What a file holds besides its frames."""

    audio: np.ndarray | None = None  # float32 (channels, samples)
    sample_rate: int | None = None
    action: np.ndarray | None = None  # float32 (steps, width)


def check_format(name: str) -> str:
    """Return a format's usual name, or refuse an unknown one."""
    format = OTHER_NAMES.get(name.lower(), name.lower())
    if format not in MEDIA_TYPES:
        raise RequestError(f"format {quote(name)} is unknown: choose from {', '.join(MEDIA_TYPES)}")
    return format


def format_of(path: PathLike) -> str:
    """Return the format that a file's suffix names."""
    suffix = Path(path).suffix
    if not suffix:
        raise RequestError(f"{excerpt(path)} needs a suffix that picks the format: .{', .'.join(MEDIA_TYPES)}")
    return check_format(suffix.removeprefix("."))


def encode(
    frames: Frames,
    format: str,
    frame_rate: float | None,
    quality: int = DEFAULT_QUALITY,
    note: str | None = None,
    *,
    audio: Waveform | None = None,
    sample_rate: int | None = None,
    action: np.ndarray | None = None,
    action_labels: dict[str, Any] | None = None,
) -> bytes:
    """Encode uint8 frames (T, H, W, 3). A still has no `frame_rate`. `note` is text for a PNG or an MP4 to carry.

    MP4, AVI and safetensors hold the sound, and only safetensors holds the actions. It also keeps the `units` and
    `domain` of `action_labels`, which may be a receipt's `units`.
    """
    if format in CLIPS:
        from visualgen.media.video import encode_avi, encode_mp4  # PyAV is slow to import

        if format == "mp4":
            return encode_mp4(frames, frame_rate or 1, note, audio=audio, sample_rate=sample_rate)
        return encode_avi(frames, frame_rate or 1, audio=audio, sample_rate=sample_rate)
    if format == "pt":
        raise RequestError("only the model's own process writes the pt format: ask for it there, or use safetensors")
    if format == "safetensors":
        tensors = tensors_of(frames, frame_rate, audio=audio, sample_rate=sample_rate, action=action)
        return encode_tensors(tensors, action_labels)
    if len(frames) > 1:
        raise RequestError(f"a clip of {len(frames)} frames cannot be saved as {format}: use mp4")
    return encode_image(frames[0], format, quality, note)


def tensors_of(
    frames: Frames,
    frame_rate: float | None,
    *,
    audio: Waveform | None = None,
    sample_rate: int | None = None,
    action: np.ndarray | None = None,
) -> dict[str, Any]:
    """Return what a tensor file holds, under upstream's keys: contiguous arrays, and the rates as plain numbers."""
    if frame_rate is None:
        return {"image": np.ascontiguousarray(frames[0])}
    tensors: dict[str, Any] = {"video": as_array(frames), "frame_rate": frame_rate}
    if audio is not None:
        if not sample_rate:
            raise RequestError(f"sound needs a positive sample rate (got {sample_rate})")
        tensors["audio"] = np.ascontiguousarray(audio[:, :], np.float32)  # the slice reads a sound on disk
        tensors["audio_sample_rate"] = int(sample_rate)
    if action is not None:
        tensors["action"] = np.ascontiguousarray(action, np.float32)
    return tensors


def encode_tensors(tensors: dict[str, Any], action_labels: dict[str, Any] | None = None) -> bytes:
    """Write safetensors as upstream does, with each rate both as a tensor and as text in the header."""
    rates = {name: tensors[name] for name in RATE_DTYPES if name in tensors}
    arrays = tensors | {name: np.array(rate, RATE_DTYPES[name]) for name, rate in rates.items()}
    texts = {name: str(rate) for name, rate in rates.items()}
    if action_labels and "action" in tensors:
        texts |= {key: action_labels[label] for label, key in ACTION_LABELS.items() if action_labels.get(label)}
    data = safetensors.numpy.save(arrays, texts or None)
    if len(texts) < 2:
        return data
    # The library writes the texts in a random order, and the same clip should give the same file.
    in_order = json.dumps(texts, separators=(",", ":"), ensure_ascii=False).encode()
    start = data.index(b"{", data.index(b'"__metadata__"'))
    return b"".join((data[:start], in_order, memoryview(data)[start + len(in_order) :]))


def load_tensors(data: bytes) -> dict[str, np.ndarray]:
    """Read a safetensors file. trtllm-serve writes sound in the model's dtype, so 16-bit floats become float32."""
    arrays = {}
    for name, tensor in safetensors.deserialize(data):
        array = np.frombuffer(tensor["data"], TENSOR_DTYPES[tensor["dtype"]])
        if tensor["dtype"] == "BF16":  # numpy lacks it, but it is the upper half of a float32
            array = (array.astype(np.uint32) << 16).view(np.float32)
        elif tensor["dtype"] == "F16":
            array = array.astype(np.float32)
        arrays[name] = array.reshape(tensor["shape"])
    return arrays


def decode_extras(data: bytes, format: str) -> SoundAndActions:
    """Decode a file's sound and actions. Each is None if the file has none."""
    if format in STILLS:
        return SoundAndActions()
    if format == "pt":
        raise RequestError("reading the pt format takes torch: use torch.load on the saved file")
    try:
        if format in CLIPS:
            from visualgen.media.video import decode_sound

            return SoundAndActions(*decode_sound(data) or ())
        tensors = load_tensors(data)
        sample_rate = int(tensors["audio_sample_rate"]) if "audio_sample_rate" in tensors else None
        return SoundAndActions(tensors.get("audio"), sample_rate, tensors.get("action"))
    except Exception as error:  # decoders raise many kinds on broken files
        raise RequestError(f"the {format} file could not be decoded: {error}") from None


def decode(data: bytes, format: str) -> np.ndarray:
    """Decode a file to uint8 frames (T, H, W, 3), of which a still has one."""
    if format in STILLS:
        return np.array(open_image(data).convert("RGB"))[None]
    if format == "pt":
        raise RequestError("reading the pt format takes torch: use torch.load on the saved file")
    try:
        if format in CLIPS:
            from visualgen.media.video import decode_video

            return decode_video(data)
        tensors = load_tensors(data)
        if "video" in tensors:
            return tensors["video"]
        return tensors["image"][None]
    except Exception as error:  # decoders raise many kinds on broken files
        raise RequestError(f"the {format} file could not be decoded: {error}") from None
