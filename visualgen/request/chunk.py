"""Cuts a plan's inputs into what the model is given for one chunk. A request of one chunk goes this way too.

Only that chunk's frames are decoded, so memory does not follow the length of a clip.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from visualgen.errors import RequestError
from visualgen.media.clips import InputClip, iter_frames
from visualgen.media.hints import compute_hint, darkness_warnings
from visualgen.media.images import cover
from visualgen.request.canvas import pad_to_canvas, shrink
from visualgen.request.plan import Plan

Fit = Callable[[np.ndarray], np.ndarray]  # gives a frame the size that the model takes


class Carry(NamedTuple):
    """What a finished chunk leaves for the next, as arrays or as tensors."""

    frames: Any  # its last ones, unrounded: float32 (T, H, W, 3) from -1 to 1
    noise_state: Any  # of the generator that all chunks draw their noise from


@dataclass(frozen=True)
class Chunk:
    index: int
    start: int  # the frame of the whole output at which it begins
    new_frames: range  # those of its own frames that the output takes: not the overlap, nor any beyond the end
    opening: np.ndarray | None = None  # the frames that it starts with: uint8 (T, H, W, 3), or a carry's floats
    clean: tuple[int, ...] | None = None  # the latent frames of those that are kept; None for all
    hints: tuple[np.ndarray, ...] = ()  # uint8 (T, H, W, 3), in the plan's order
    shown_input: np.ndarray | None = None  # the source, if the output shows it
    actions: np.ndarray | None = None  # float32 (steps, width), for forward dynamics
    noise_state: np.ndarray | None = None  # None starts from the plan's seed
    carried: int | None = None  # the count of frames that it leaves for the next; None if it is the last


def cut_chunk(plan: Plan, index: int, carry: Carry | None, frames_per_latent: int) -> Chunk:
    """Gather the inputs of one chunk. `carry` is that of the chunk before."""
    chunk = place_chunk(plan, index)
    if carry:
        chunk = replace(chunk, opening=carry.frames if len(carry.frames) else None, noise_state=carry.noise_state)
    elif plan.image:
        chunk = replace(chunk, opening=plan.image.pixels[None])
    elif plan.continuation:
        opening = continuation_opening(plan, frames_per_latent)
        chunk = replace(chunk, opening=opening, clean=plan.continuation.latent_indexes)

    if plan.transfer:
        return with_hints(chunk, plan)
    if plan.actions:
        return with_actions(chunk, plan)
    return chunk


def place_chunk(plan: Plan, index: int) -> Chunk:
    """Find where a chunk lies in the whole output."""
    chunks = plan.chunks
    if chunks is None:
        return Chunk(index, start=0, new_frames=range(plan.num_frames))
    start = chunks.start(index)
    made = start + chunks.overlap if index else 0
    if plan.actions and plan.actions.mode == "inverse_dynamics":
        start = min(start, plan.num_frames - chunks.frames)  # the last reaches back, so that it sees only real frames
    new_frames = range(made - start, min(chunks.frames, plan.num_frames - start))
    return Chunk(index, start, new_frames, carried=chunks.overlap if index < chunks.count - 1 else None)


def read_frames(clip: InputClip, numbers: Sequence[int], fit: Fit, name: str = "video_reference") -> np.ndarray:
    """Decode the clip's frames of these numbers, which may repeat and come in any order. `name` is for errors."""
    first = min(numbers)
    wanted = set(numbers)
    decoded = enumerate(iter_frames(clip, first, max(numbers) + 1), start=first)
    try:
        fitted = {number: fit(frame) for number, frame in decoded if number in wanted}
    except RequestError as error:
        raise RequestError(f"{name}: {error}") from None
    return np.stack([fitted[number] for number in numbers])


def covering(plan: Plan) -> Fit:
    return partial(cover, width=plan.width, height=plan.height)


def repeat_last(numbers: Sequence[int], count: int) -> list[int]:
    return [*numbers, *[numbers[-1]] * (count - len(numbers))]


def mirror(numbers: Sequence[int], count: int) -> list[int]:
    """Lengthen a run of frames by playing it backwards, as upstream does: a b c becomes a b c c b, and so on."""
    if len(numbers) == 1:
        return repeat_last(numbers, count)
    longer = list(numbers)
    while len(longer) < count:
        longer += reversed(longer[1:])
    return longer[:count]


def continuation_opening(plan: Plan, frames_per_latent: int) -> np.ndarray:
    assert plan.continuation and plan.video
    count = plan.continuation.source_frames(frames_per_latent)
    all_frames = range(plan.video.num_frames)
    kept = all_frames[:count] if plan.continuation.keep == "first" else all_frames[-count:]
    return read_frames(plan.video, repeat_last(kept, count), covering(plan))


def read_window(clip: InputClip, chunk: Chunk, plan: Plan, name: str) -> np.ndarray:
    """Read the frames of a hint, or of the source, that lie under a chunk."""
    length = plan.chunk_shape.num_frames
    window = mirror(range(clip.num_frames), plan.num_frames)[chunk.start : chunk.start + length]
    return read_frames(clip, mirror(window, length), covering(plan), name)


def with_hints(chunk: Chunk, plan: Plan) -> Chunk:
    transfer = plan.transfer
    assert transfer
    source = None
    if plan.video and (transfer.show_input or any(hint.preset for hint in transfer.hints)):
        source = read_window(plan.video, chunk, plan, "video_reference")
    hints = []
    for hint in transfer.hints:
        if hint.clip:
            hints.append(read_window(hint.clip, chunk, plan, f"extra_params.{hint.kind}"))
        else:
            assert source is not None and hint.preset
            hints.append(np.stack([compute_hint(hint.kind, frame, hint.preset) for frame in source]))
    if plan.video and transfer.first_frames and chunk.index == 0:
        chunk = replace(chunk, opening=read_frames(plan.video, range(transfer.first_frames), covering(plan)))
    return replace(chunk, hints=tuple(hints), shown_input=source if transfer.show_input else None)


def hint_warnings(chunk: Chunk, plan: Plan) -> Iterator[str]:
    """Warn of each supplied hint in which the model will see next to nothing."""
    if plan.transfer:
        for hint, frames in zip(plan.transfer.hints, chunk.hints, strict=True):
            if hint.preset is None:  # a chunk's plan has no clips
                yield from darkness_warnings(hint.kind, frames)


def with_actions(chunk: Chunk, plan: Plan) -> Chunk:
    """Put a chunk's frames on the canvas, and add its share of any given actions."""
    actions = plan.actions
    assert actions
    fit = partial(shrink, size=actions.picture)
    opening = chunk.opening
    if plan.video and actions.mode == "inverse_dynamics":
        frames = range(chunk.start, chunk.start + actions.chunk_size + 1)
        opening = read_frames(plan.video, [frame * actions.stride for frame in frames], fit)
    elif plan.video and opening is None:
        opening = read_frames(plan.video, [0], fit)
    assert opening is not None

    rows = None
    if actions.given:
        steps = range(len(actions.given))[chunk.start : chunk.start + actions.chunk_size]
        rows = np.array([actions.given[step] for step in repeat_last(steps, actions.chunk_size)], np.float32)
    return replace(chunk, opening=pad_to_canvas(opening, actions.canvas), actions=rows)
