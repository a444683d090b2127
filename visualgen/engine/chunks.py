"""From what the model made for one chunk to what the request gets: its new frames, and its share of the receipt."""

import math
from collections import Counter
from typing import Any

import torch

from visualgen.models.outputs import Outputs
from visualgen.request.chunk import Chunk
from visualgen.request.plan import Plan
from visualgen.request.receipt import Receipt, SkippedRecord

CHANGED_SET_UP = "the run was resumed on other kernels or settings, so no replay gives all of its chunks"


def take_new_frames(outputs: Outputs, plan: Plan, chunk: Chunk) -> Outputs:
    """Drop a chunk's overlap and whatever lies past the clip's end, and put any hints and source beside it.

    The sound keeps its overlap, over which it is faded in.
    """
    if plan.chunks is None:
        return outputs
    new = slice(chunk.new_frames.start, chunk.new_frames.stop)
    panels = list(chunk.hints) if plan.transfer and plan.transfer.show_hints else []
    if chunk.shown_input is not None:
        panels.append(chunk.shown_input)
    video = outputs.video[new]
    if panels:
        video = torch.cat([*(torch.from_numpy(panel[new]) for panel in panels), video], dim=2)

    action = outputs.action
    if action is not None:  # action i leads to frame i + 1
        action = action[max(new.start - 1, 0) : new.stop - 1]
    audio = outputs.audio
    if audio is not None and outputs.sample_rate and chunk.carried is None:
        audio = audio[:, : math.ceil(new.stop / plan.frame_rate * outputs.sample_rate)]
    return outputs._replace(video=video, audio=audio, action=action)


def add_skipped(earlier: SkippedRecord, later: SkippedRecord) -> SkippedRecord:
    of_blocks = earlier.of_blocks + later.of_blocks
    attention = (earlier.attention * earlier.of_blocks + later.attention * later.of_blocks) / max(of_blocks, 1)
    return SkippedRecord(
        attention=round(attention, 4),
        steps={name: earlier.steps.get(name, []) + later.steps.get(name, []) for name in earlier.steps | later.steps},
        blocks=earlier.blocks + later.blocks,
        of_blocks=of_blocks,
    )


def blurred_frames(receipt: Receipt) -> list[dict[str, Any]]:
    """Return the receipt's own list of the frames in which faces were blurred."""
    for stage in receipt.guardrail or []:
        if "altered" in stage:
            return stage["altered"]
    return []


def set_up_of(receipt: Receipt) -> tuple[object, ...]:
    """Pick what decides the pixels, and could differ after a restart."""
    assert receipt.runtime and receipt.kernels
    kernels = {part: name.removesuffix("+tiled") for part, name in receipt.kernels.items() if name != "tiled"}
    return kernels, receipt.runtime.model_dump(mode="json", exclude={"bytes_sent", "fast"})


def add_receipt(total: Receipt, later: Receipt) -> None:
    """Add a later chunk's receipt to that of the chunks before it."""
    assert total.runtime and later.runtime and total.skipped and later.skipped
    if set_up_of(total) != set_up_of(later):
        total.warnings.append(CHANGED_SET_UP)
    total.warnings = list(dict.fromkeys(total.warnings + later.warnings))
    for stage, seconds in later.seconds.items():
        total.seconds[stage] = round(total.seconds.get(stage, 0) + seconds, 4)
    total.skipped = add_skipped(total.skipped, later.skipped)
    total.runtime.bytes_sent = dict(Counter(total.runtime.bytes_sent) + Counter(later.runtime.bytes_sent))
    blurred_frames(total).extend(blurred_frames(later))


def finish_receipt(receipt: Receipt, plan: Plan) -> None:
    """Write down what concerns the whole request, of which each chunk saw only a part."""
    receipt.describe_request(plan)
    blurred = blurred_frames(receipt)
    if blurred:
        receipt.warnings.append(f"face blur altered {len(blurred)} of {plan.num_frames} frames")
