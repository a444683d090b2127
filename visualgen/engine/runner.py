"""Loads a service's model, applies its config, warms it up, and runs plans."""

import logging
import time

import torch
from torch import Tensor

from visualgen.attention.select import select_kernel
from visualgen.config.support import idle_keys, refuse_unbuilt
from visualgen.errors import CheckpointError, ConfigError, GenerationError
from visualgen.models.cosmos3.pipeline import Cosmos3Pipeline, OnStep
from visualgen.models.guardrail import Networks
from visualgen.request.plan import Plan
from visualgen.request.receipt import Receipt, Stopwatch, start_receipt
from visualgen.request.service import Service
from visualgen.request.warm_up import plan_warm_up

log = logging.getLogger(__name__)


def choose_device(wanted: str | None) -> str:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"the device is cuda, but torch {torch.__version__} finds no GPU")
    return wanted or ("cuda" if torch.cuda.is_available() else "cpu")


class Runner:
    def __init__(self, service: Service) -> None:
        args, self.checkpoint, self.device = service.args, service.checkpoint, choose_device(service.device)
        self.dtype = torch.bfloat16 if self.device == "cuda" else torch.float32  # bf16 is far slower on most CPUs
        refuse_unbuilt(args, self.device)
        self.kernel = select_kernel(
            args.attention_config, self.device, self.checkpoint.transformer.get("head_dim", 128)
        )
        self.notes = [*service.notes(), *idle_keys(args, self.device)]
        for note in self.notes:
            log.info("Config: %s", note)
        if self.kernel.fallback:
            log.warning("%s", self.kernel.fallback)
        service.policy.announce(toy_model=bool(self.checkpoint.profile.vocabulary))
        self.networks = Networks(self.device) if service.policy.networks else None
        log.info("Loading %s on %s, with %s attention", self.checkpoint.name, self.device, self.kernel.name)
        if sigmas := self.checkpoint.sigmas:
            log.info("Distilled Cosmos3 checkpoint: fixed %d-step schedule %s", len(sigmas), list(sigmas))
        try:
            self.pipeline = Cosmos3Pipeline(self.checkpoint, self.device, self.dtype, self.kernel.run)
        except torch.OutOfMemoryError as error:
            raise CheckpointError(f"the weights of {self.checkpoint.name} do not fit on the GPU: {error}") from None
        plans, problems = plan_warm_up(args.compilation_config, self.checkpoint)
        for problem in problems:
            log.warning("Skipping the warm-up shape %s", problem)
        for plan in plans:
            started = time.perf_counter()
            self.run(plan)
            log.info(
                "Warmed up %dx%d, %d frames, in %.1f s",
                plan.width,
                plan.height,
                plan.num_frames,
                time.perf_counter() - started,
            )

    def run(self, plan: Plan, on_step: OnStep | None = None) -> tuple[Tensor, Receipt]:
        """uint8 frames (T, H, W, 3), and their receipt."""
        receipt = start_receipt(plan, self.checkpoint)
        receipt["kernels"] = {"attention": self.kernel.name}
        receipt["runtime"] = {
            "device": torch.cuda.get_device_name() if self.device == "cuda" else "cpu",
            "dtype": str(self.dtype).removeprefix("torch."),
            "torch": str(torch.__version__),
            "config_notes": list(self.notes),
        }
        if self.kernel.fallback:
            receipt["warnings"].append(self.kernel.fallback)
        networks, watch = self.networks if plan.use_guardrails else None, Stopwatch(receipt)
        if networks:
            receipt["guardrail"].append(networks.check_text(plan))
            watch.lap("text_guardrail")
        try:
            frames = self.pipeline.generate(plan, receipt, on_step)
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise GenerationError(f"out of memory: try a smaller size or fewer frames ({error})") from None
        watch.lap("generation")
        if networks:
            frames, stage = networks.blur_faces(frames)
            receipt["guardrail"].append(stage)
            if stage["altered"]:
                receipt["warnings"].append(f"face blur altered {len(stage['altered'])} of {len(frames)} frames")
            watch.lap("face_blur")
        return frames, receipt
