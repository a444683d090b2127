"""What `VisualGen` returns."""

import asyncio
import io
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from visualgen.errors import GenerationError, RequestError
from visualgen.files import PathLike, write_atomically
from visualgen.media.formats import DEFAULT_QUALITY, check_format, encode, format_of, tensors_of
from visualgen.models.outputs import Outputs
from visualgen.request.receipt import ReceiptJson, embedded_form

T = TypeVar("T")


@dataclass(frozen=True)
class Metrics:
    """The seconds that a request took, in all and in each stage."""

    generation: float
    pre_denoise: float
    denoise: float
    post_denoise: float


@dataclass(frozen=True)
class VisualGenOutput:
    request_id: int
    image: Tensor | None = field(default=None, repr=False)  # uint8 (B, H, W, 3)
    video: Tensor | None = field(default=None, repr=False)  # uint8 (B, T, H, W, 3)
    audio: Tensor | None = field(default=None, repr=False)  # float32 (B, channels, samples)
    frame_rate: float | None = None
    audio_sample_rate: int | None = None
    error: str | None = None
    metrics: Metrics | None = None
    receipt: ReceiptJson | None = field(default=None, repr=False)
    action: Tensor | None = field(default=None, repr=False)  # float32 (B, steps, width), in the model's space

    def save(
        self,
        path: PathLike | list[PathLike],
        *,
        format: str | None = None,
        frame_rate: float | None = None,
        audio_sample_rate: int | None = None,
        quality: int = DEFAULT_QUALITY,
        embed_receipt: bool = True,
    ) -> Path | list[Path]:
        """Write the image or the clip, with any sound. The suffix picks the format, unless `format` does.

        Only safetensors and pt hold actions.
        """
        paths = path if isinstance(path, list) else [path]
        if len(paths) != 1:
            raise RequestError(f"there is one result to save, but {len(paths)} paths")
        frames = self.image if self.video is None else self.video[0]
        if frames is None:
            raise GenerationError(f"there is nothing to save, as the request failed: {self.error}")
        format = check_format(format) if format else format_of(paths[0])
        receipt = self.receipt if embed_receipt else None
        audio = None if self.audio is None else self.audio[0]
        action = None if self.action is None else self.action[0]
        outputs = Outputs(frames, audio, action, audio_sample_rate or self.audio_sample_rate)
        data = encode_outputs(outputs, format, frame_rate or self.frame_rate, receipt, quality)
        saved = write_atomically(paths[0], data)
        return [saved] if isinstance(path, list) else saved


def as_array(tensor: Tensor | None) -> np.ndarray | None:
    return None if tensor is None else tensor.numpy()


def encode_outputs(
    outputs: Outputs, format: str, frame_rate: float | None, receipt: ReceiptJson | None, quality: int = DEFAULT_QUALITY
) -> bytes:
    """Make the file of a request's outputs. Without a `frame_rate`, they are one image."""
    audio = as_array(outputs.audio)
    action = as_array(outputs.action)
    rate = outputs.sample_rate
    if format != "pt":
        note = embedded_form(receipt) if receipt else None
        return encode(
            outputs.frames,
            format,
            frame_rate,
            quality,
            note,
            audio=audio,
            sample_rate=rate,
            action=action,
            action_labels=outputs.action_labels,
        )
    arrays = tensors_of(outputs.frames, frame_rate, audio=audio, sample_rate=rate, action=action)
    buffer = io.BytesIO()
    torch.save(tree_map_only(np.ndarray, torch.from_numpy, arrays), buffer)
    return buffer.getvalue()


def write_outputs(
    path: Path, outputs: Outputs, format: str, frame_rate: float | None, receipt: ReceiptJson | None
) -> None:
    """Write what `encode_outputs` makes. An MP4 goes straight to the disk, however long it is."""
    if format != "mp4":
        path.write_bytes(encode_outputs(outputs, format, frame_rate, receipt))
        return
    from visualgen.media.video import write_mp4  # PyAV is slow to import

    note = embedded_form(receipt) if receipt else None
    write_mp4(path, outputs.frames, frame_rate or 1, note, audio=outputs.waveform, sample_rate=outputs.sample_rate)


def make_output(request_id: int, outputs: Outputs, receipt: ReceiptJson) -> VisualGenOutput:
    """Put the outputs into trtllm-serve's form, in which each tensor is a batch of one."""
    seconds = receipt["seconds"]
    request = receipt["request"]
    metrics = Metrics(
        generation=seconds["generation"],
        pre_denoise=seconds["read_prompt"] + seconds["encode_image"],
        denoise=seconds["denoise"],
        post_denoise=seconds["decode"],
    )
    if request["output_type"] == "image":
        return VisualGenOutput(request_id, image=outputs.video, metrics=metrics, receipt=receipt)
    return VisualGenOutput(
        request_id,
        video=outputs.video[None],
        audio=None if outputs.audio is None else outputs.audio[None],
        frame_rate=request["frame_rate"],
        audio_sample_rate=outputs.sample_rate,
        metrics=metrics,
        receipt=receipt,
        action=None if outputs.action is None else outputs.action[None],
    )


class VisualGenResult(Generic[T]):
    """A request that is under way. Await it, or call `result`."""

    def __init__(self, request_id: int, future: Future[T]) -> None:
        self.request_id = request_id
        self._future = future

    @property
    def done(self) -> bool:
        return self._future.done()

    def result(self, timeout: float | None = None) -> T:
        return self._future.result(timeout)

    async def aresult(self, timeout: float | None = None) -> T:
        # Shielded, so that a caller who ran out of time can wait again.
        return await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(self._future)), timeout)

    def __await__(self) -> Generator[Any, None, T]:
        return self.aresult().__await__()
