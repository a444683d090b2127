"""What the API, the server and the commands ask of an engine."""

from abc import ABC, abstractmethod

from torch import Tensor

from visualgen.engine.output import encode_result
from visualgen.models.step import OnStep
from visualgen.request.plan import Plan
from visualgen.request.receipt import Receipt, Stopwatch


class Maker(ABC):
    """Whatever runs plans: this process, or ranks that work for it."""

    fingerprint: str

    @abstractmethod
    def run(self, plan: Plan, on_step: OnStep | None = None) -> tuple[Tensor, Receipt]:
        """uint8 frames (T, H, W, 3), and their receipt."""

    @abstractmethod
    def close(self) -> None:
        """End any other ranks."""

    def make_file(self, plan: Plan, format: str, embed_receipt: bool, on_step: OnStep) -> tuple[bytes, Receipt]:
        frames, receipt = self.run(plan, on_step)
        watch, rate = Stopwatch(receipt), plan.frame_rate if plan.output_type == "video" else None
        data = encode_result(frames, format, rate, receipt if embed_receipt else None)
        watch.lap("write_file")
        return data, receipt
