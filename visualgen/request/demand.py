"""What a request asks of a device at once, in the terms of the memory estimate."""

from typing import NamedTuple

from visualgen.checkpoint.profile import Shape
from visualgen.execution.memory import PLAIN, Estimate, Workload, memory_needed
from visualgen.execution.plan import ExecutionPlan
from visualgen.request.plan import Plan


class Demand(NamedTuple):
    """The shape that the model makes at once, which for a long clip is one chunk's, and what the mode adds to it."""

    shape: Shape
    workload: Workload = PLAIN

    def memory(self, execution: ExecutionPlan) -> Estimate:
        return memory_needed(execution, self.shape, workload=self.workload)

    def __str__(self) -> str:
        parts = [str(self.shape)]
        if self.workload.hints:
            parts.append("1 control video" if self.workload.hints == 1 else f"{self.workload.hints} control videos")
        if self.workload.sound_seconds:
            parts.append("sound")
        if self.workload.actions:
            parts.append(f"{self.workload.actions} actions")
        return " and ".join(parts)


def demand_of(plan: Plan) -> Demand:
    shape = plan.chunk_shape
    transfer = plan.transfer
    actions = plan.actions
    workload = Workload(
        hints=len(transfer.hints) if transfer else 0,
        control_branch=transfer is not None and transfer.control_guidance != 1,
        encoded=encoded_shape(plan),
        sound_seconds=shape.num_frames / plan.frame_rate if plan.sound else 0,
        actions=actions.chunk_size + (actions.state is not None) if actions else 0,
    )
    return Demand(shape, workload)


def encoded_shape(plan: Plan) -> Shape | None:
    """Return the most that the plan could give the VAE's encoder as one clip, if it gives it anything but an image."""
    shape = plan.chunk_shape
    if plan.actions:  # the whole canvas is encoded, though only the picture in it is generated
        width, height = plan.actions.canvas
        frames = shape.num_frames if plan.actions.mode == "inverse_dynamics" else 1
        return Shape(width=width, height=height, num_frames=frames)
    if plan.transfer or plan.continuation or plan.chunks:
        return shape
    return None
