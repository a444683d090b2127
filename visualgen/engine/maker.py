"""What the API, the server and the commands ask of an engine."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from visualgen.engine.output import encode_result
from visualgen.errors import WorkerLostError
from visualgen.media.output_check import check_output
from visualgen.models.step import OnStep
from visualgen.request.plan import Plan
from visualgen.request.receipt import ReceiptJson, Stopwatch


def check_frames(frames: Tensor, receipt: ReceiptJson) -> None:
    """Run the output check, and write what it finds in the receipt."""
    watch = Stopwatch(receipt)
    flags = dict(check_output(frames.numpy()))
    receipt["flags"] = list(flags)
    receipt["warnings"] += flags.values()
    watch.lap("output_check")


class Maker(ABC):
    """Whatever runs plans: this process, or ranks that work for it."""

    fingerprint: str
    device: str  # on which this process computes

    @abstractmethod
    def make_frames(self, plan: Plan, on_step: OnStep | None = None) -> tuple[Tensor, ReceiptJson]:
        """uint8 frames (T, H, W, 3) on the CPU, and their receipt, both before the output check."""

    @abstractmethod
    def close(self) -> None:
        """End any other ranks."""

    def run(self, plan: Plan, on_step: OnStep | None = None) -> tuple[Tensor, ReceiptJson]:
        """As `make_frames`, with the output check."""
        frames, receipt = self.make_frames(plan, on_step)
        check_frames(frames, receipt)
        return frames, receipt

    def make_file(self, plan: Plan, format: str, embed_receipt: bool, on_step: OnStep) -> tuple[bytes, ReceiptJson]:
        frames, receipt = self.make_frames(plan, on_step)
        return self.finish_file(plan, frames, receipt, format, embed_receipt), receipt

    def finish_file(self, plan: Plan, frames: Tensor, receipt: ReceiptJson, format: str, embed_receipt: bool) -> bytes:
        """Check and encode what `make_frames` gave. It needs no device, so another thread may make more meanwhile."""
        check_frames(frames, receipt)
        watch = Stopwatch(receipt)
        frame_rate = plan.frame_rate if plan.output_type == "video" else None
        data = encode_result(frames, format, frame_rate, receipt if embed_receipt else None)
        watch.lap("write_file")
        return data

    def generate(self, plan: Plan, on_step: OnStep | None = None) -> tuple[Plan, Tensor, ReceiptJson]:
        return plan, *self.make_frames(plan, on_step)

    def encode(
        self, generation: tuple[Plan, Tensor, ReceiptJson], format: str, embed_receipt: bool
    ) -> tuple[bytes, ReceiptJson]:
        return self.finish_file(*generation, format, embed_receipt), generation[2]

    def check_device(self, failure: Exception) -> None:
        """Raise WorkerLostError if `failure` has left the device unable to compute.

        After some errors, such as an illegal address, every later CUDA call of the process fails.
        Their text does not tell them from harmless ones, so this tries a small operation.
        """
        if isinstance(failure, WorkerLostError):  # it is decided, and the device may be waiting for a dead rank
            return
        try:
            if self.device == "cuda":
                torch.cuda.synchronize()
            torch.ones(1, device=self.device).add(1).item()
        except torch.OutOfMemoryError:  # the failed request's tensors are not freed yet
            return
        except RuntimeError as fault:
            reason = str(fault).partition("\n")[0]
            raise WorkerLostError(f"the device no longer works ({reason}), after this error: {failure}") from failure
