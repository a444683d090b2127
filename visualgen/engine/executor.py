"""What the API, the server and the commands ask of whatever runs their requests."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch

from visualgen.engine.output import encode_frames
from visualgen.errors import WorkerLostError
from visualgen.media.output_check import check_output
from visualgen.models.outputs import OnStep, Outputs
from visualgen.request.plan import Plan
from visualgen.request.receipt import Receipt, ReceiptJson, Stopwatch


class Generation(NamedTuple):
    outputs: Outputs
    receipt: Receipt


def check_generation(generation: Generation) -> None:
    """Run the output check, and write what it finds in the receipt."""
    receipt = generation.receipt
    stopwatch = Stopwatch(receipt.seconds)
    warnings_by_flag = dict(check_output(generation.outputs.video.numpy()))
    receipt.flags = list(warnings_by_flag)
    receipt.warnings += warnings_by_flag.values()
    stopwatch.lap("output_check")


class Executor(ABC):
    """Runs plans: `ModelRunner` in this process, or `TorchrunExecutor` on ranks that it starts."""

    fingerprint: str
    device: str  # on which this process computes

    @abstractmethod
    def generate(self, plan: Plan, on_step: OnStep | None = None) -> Generation:
        """Do the part of a request that needs the device. `run` or `encode` adds the output check."""

    @abstractmethod
    def close(self) -> None:
        """End any other ranks."""

    def run(self, plan: Plan, on_step: OnStep | None = None) -> Generation:
        """Generate, and check the outputs."""
        generation = self.generate(plan, on_step)
        check_generation(generation)
        return generation

    def encode(self, generation: Generation, format: str, embed_receipt: bool) -> tuple[bytes, ReceiptJson]:
        """Check the outputs, and make their file. It needs no device, so another thread may generate meanwhile."""
        check_generation(generation)
        receipt = generation.receipt
        assert receipt.request
        stopwatch = Stopwatch(receipt.seconds)
        frame_rate = receipt.request.frame_rate if receipt.request.output_type == "video" else None
        embedded = receipt.to_json() if embed_receipt else None
        data = encode_frames(generation.outputs.video, format, frame_rate, embedded)
        stopwatch.lap("write_file")
        return data, receipt.to_json()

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
