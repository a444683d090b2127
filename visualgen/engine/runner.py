"""Loads a service's model, applies its config, warms it up, and runs plans."""

import json
import logging
import os
import time

import torch
from torch import Tensor

from visualgen.attention.select import select_kernel
from visualgen.attention.self_test import Heads, self_test
from visualgen.checkpoint.cosmos3 import Checkpoint
from visualgen.checkpoint.fingerprint import fingerprint
from visualgen.checkpoint.memory import DEFAULTS, count_weights
from visualgen.config import CompilationConfig
from visualgen.config.args import changed_keys
from visualgen.config.support import idle_keys, refuse_unbuilt
from visualgen.engine.output import encode_result
from visualgen.errors import CheckpointError, ConfigError, OutOfMemoryError
from visualgen.media.output_check import check_output
from visualgen.models.cosmos3.pipeline import Cosmos3Pipeline, OnStep
from visualgen.models.guardrail import Networks
from visualgen.request.plan import Plan
from visualgen.request.receipt import Receipt, Stopwatch, start_receipt
from visualgen.request.service import Service, idle_model_keys
from visualgen.request.warm_up import plan_warm_up

log = logging.getLogger(__name__)


def choose_device(wanted: str | None) -> str:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"the device is cuda, but torch {torch.__version__} finds no GPU")
    return wanted or ("cuda" if torch.cuda.is_available() else "cpu")


def check_room(checkpoint: Checkpoint, device: str, dtype: torch.dtype) -> None:
    """Before the download, refuse weights that are larger than the whole of the device's memory."""
    needed = sum(count_weights(checkpoint.transformer).values()) * dtype.itemsize
    if device == "cuda":
        there = torch.cuda.mem_get_info()[1]
    elif hasattr(os, "sysconf"):
        there = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if needed > there:
        raise CheckpointError(
            f"the weights of {checkpoint.name} take {needed / 1e9:.0f} GB as {dtype}, "
            f"but the device ({device}) has {there / 1e9:.0f} GB"
        )


class Runner:
    def __init__(self, service: Service, *, warm_up: bool = True) -> None:
        args, self.checkpoint, self.device = service.args, service.checkpoint, choose_device(service.device)
        self.dtype = torch.bfloat16 if self.device == "cuda" else torch.float32  # bf16 is far slower on most CPUs
        refuse_unbuilt(args, self.device)
        check_room(self.checkpoint, self.device, self.dtype)
        model = DEFAULTS | self.checkpoint.transformer
        self.heads = Heads(model["head_dim"], model["num_attention_heads"], model["num_key_value_heads"])
        self.kernel = select_kernel(args.attention_config, self.device, self.heads.size, service.emulate)
        if self.kernel.name != "sdpa":
            self_test(self.kernel, self.heads, self.device, self.dtype)
        self.notes = [*idle_model_keys(args, self.checkpoint), *idle_keys(args, self.device, service.emulate)]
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
        self.fingerprint = fingerprint(self.checkpoint.location)
        self.setup = json.dumps({"config": changed_keys(args), "emulate": service.emulate}, default=dict)
        if warm_up:
            self.warm_up(args.compilation_config)

    def warm_up(self, config: CompilationConfig) -> None:
        plans, problems = plan_warm_up(config, self.checkpoint)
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
        receipt = start_receipt(plan, self.checkpoint, self.fingerprint)
        receipt["kernels"] = {"attention": self.kernel.name}
        receipt["runtime"] = {
            "device": torch.cuda.get_device_name() if self.device == "cuda" else "cpu",
            "dtype": str(self.dtype).removeprefix("torch."),
            "torch": str(torch.__version__),
            **json.loads(self.setup),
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
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate" not in str(error):
                raise
            raise OutOfMemoryError(f"out of memory: try a smaller size or fewer frames ({error})") from None
        watch.lap("generation")
        if networks:
            frames, stage = networks.blur_faces(frames)
            receipt["guardrail"].append(stage)
            if stage["altered"]:
                receipt["warnings"].append(f"face blur altered {len(stage['altered'])} of {len(frames)} frames")
            watch.lap("face_blur")
        flags = dict(check_output(frames.numpy()))
        receipt["flags"] = list(flags)
        receipt["warnings"] += flags.values()
        watch.lap("output_check")
        return frames, receipt

    def make_file(self, plan: Plan, format: str, embed_receipt: bool, on_step: OnStep) -> tuple[bytes, Receipt]:
        frames, receipt = self.run(plan, on_step)
        watch, rate = Stopwatch(receipt), plan.frame_rate if plan.output_type == "video" else None
        data = encode_result(frames, format, rate, receipt if embed_receipt else None)
        watch.lap("write_file")
        return data, receipt
