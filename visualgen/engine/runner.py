"""Loads a service's model on one rank, applies its config, warms it up, and runs plans."""

import json
import logging
import time
from contextlib import suppress

import torch
from torch import Tensor

from visualgen.attention.select import select_kernel
from visualgen.attention.self_test import self_test
from visualgen.config.args import VisualGenArgs, changed_keys
from visualgen.engine.maker import Maker
from visualgen.engine.room import check_room
from visualgen.errors import (
    CheckpointError,
    ConfigError,
    OutOfMemoryError,
    RanksOutOfMemoryError,
    VisualGenError,
    WorkerLostError,
)
from visualgen.execution.rules import GUARDRAILS, compiles, idle_keys, idle_model_keys, refuse_unsupported
from visualgen.models.device import choose_device, compiler_problem, dtype_on, is_shortage
from visualgen.models.guardrail import Networks
from visualgen.models.pipeline import Pipeline, Setup
from visualgen.models.step import OnStep, Step
from visualgen.parallel.mesh import Mesh
from visualgen.request.plan import Plan
from visualgen.request.receipt import ReceiptJson, Stopwatch, blank_receipt, start_receipt
from visualgen.request.service import Service
from visualgen.request.warm_up import plan_warm_up

log = logging.getLogger(__name__)


class Stopped(VisualGenError):
    """The caller's `on_step` raised, so every rank stops after this step. On rank 0, that error is the cause."""


def name_shortage(error: BaseException) -> OutOfMemoryError | None:
    if is_shortage(error):
        return OutOfMemoryError(f"out of memory: try a smaller size or fewer frames ({error})")
    return None


def choose_compiling(args: VisualGenArgs, device: str) -> tuple[bool, str]:
    """Whether to compile the blocks, and if a GPU cannot, a warning. It is found out before the load, not after."""
    wanted = compiles(args, device)
    problem = compiler_problem(device) if wanted and device == "cuda" else ""
    if not problem:
        return wanted, ""
    if "enable" in args.torch_compile_config.model_fields_set:
        raise ConfigError(f"torch_compile_config.enable: {problem}")
    return False, f"the blocks run uncompiled, which is slower, as {problem}"


def load_pipeline(setup: Setup) -> Pipeline:
    check_room(setup)
    setup.mesh.wait_for_all()  # a rank that had begun to load would make the host's memory look short to the others
    log.info("Loading %s on %s, with %s attention", setup.checkpoint.name, setup.device, setup.kernel.name)
    if sigmas := setup.checkpoint.sigmas:
        log.info("Distilled Cosmos3 checkpoint: fixed %d-step schedule %s", len(sigmas), list(sigmas))
    try:  # each import takes seconds
        if setup.checkpoint.is_cosmos3:
            from visualgen.models.cosmos3.pipeline import Cosmos3Pipeline

            return Cosmos3Pipeline(setup)
        from visualgen.models.stock.pipeline import StockPipeline

        return StockPipeline(setup)
    except torch.OutOfMemoryError as error:
        raise CheckpointError(f"the weights of {setup.checkpoint.name} do not fit on the GPU: {error}") from None


class Runner(Maker):
    """With a `mesh`, rank 0 calls `make_frames`, and the others `follow`."""

    def __init__(self, service: Service, *, warm_up: bool = True, mesh: Mesh | None = None) -> None:
        args, self.checkpoint, self.device = service.args, service.checkpoint, choose_device(service.device)
        self.dtype = dtype_on(self.device)
        self.mesh, heads, sparse = mesh or Mesh(), self.checkpoint.heads, args.attention_config.sparse_attention_config
        refuse_unsupported(args, self.device)
        kernel = select_kernel(args.attention_config, self.device, heads.size, service.emulate)
        if kernel.name != "sdpa":
            self_test(kernel, heads, self.device, self.dtype, sparse.algorithm if sparse else None)
        compiled, uncompiled_warning = choose_compiling(args, self.device)
        self.pipeline = load_pipeline(
            Setup(self.checkpoint, args, self.device, self.dtype, kernel, self.mesh, compiled)
        )
        if uncompiled_warning:
            self.pipeline.warnings.append(uncompiled_warning)
        self.fingerprint = service.fingerprint()
        self.setup = json.dumps({"config": changed_keys(args), "emulate": service.emulate}, default=dict)
        self.mesh.wait_for_all()  # one machine may still be downloading
        if len(set(self.mesh.from_all((self.fingerprint, self.setup)))) > 1:
            raise ConfigError("the ranks have different models or configs: give every machine the same")
        if self.mesh.rank:
            return
        self.notes = [*idle_model_keys(args, self.checkpoint), *idle_keys(args, self.device, service.emulate)]
        self.networks = Networks(self.device, self.pipeline.offload) if service.policy.networks else None
        for name in (name for name in GUARDRAILS if name in self.pipeline.offload.copies and not self.networks):
            self.notes.append(f"cpu_offload_config.stages: {name} is idle without the guardrail's networks")
        for note in self.notes:
            log.info("Config: %s", note)
        for warning in self.pipeline.warnings:
            log.warning("%s", warning)
        service.policy.announce(toy_model=bool(self.checkpoint.profile.vocabulary))
        if warm_up:
            self.warm_up()

    def warm_up(self) -> None:
        plans, problems = plan_warm_up(self.pipeline.setup.args, self.checkpoint)
        for problem in problems:
            log.warning("Skipping the warm-up shape %s", problem)
        for plan in plans:
            started = time.perf_counter()
            self.run(plan)
            taken = time.perf_counter() - started
            log.info("Warmed up %dx%d, %d frames, in %.1f s", plan.width, plan.height, plan.num_frames, taken)

    def generate_on_ranks(self, plan: Plan, receipt: ReceiptJson, on_step: OnStep | None) -> Tensor:
        """All ranks leave it together, unless it raises WorkerLostError."""

        def agree(step: Step) -> None:
            try:
                if on_step:
                    on_step(step)
            except BaseException as error:
                self.mesh.from_leader("stop")
                raise Stopped from error
            if self.mesh.from_leader("go") == "stop":
                raise Stopped

        try:
            return self.pipeline.generate(plan, receipt, agree)
        except VisualGenError:  # these follow from what all ranks hold
            raise
        except Exception as error:
            if shortage := name_shortage(error):
                raise (RanksOutOfMemoryError(*shortage.args) if self.mesh.control else shortage) from None
            if self.mesh.control:
                raise WorkerLostError(f"rank {self.mesh.rank} failed, or lost another: {error}") from error
            raise

    def follow(self) -> None:
        """Until rank 0 closes."""
        while plan := self.mesh.from_leader():
            try:
                self.generate_on_ranks(plan, blank_receipt(), None)
            except WorkerLostError:
                raise
            except VisualGenError:  # rank 0 has met it too, and reports it
                continue

    def close(self) -> None:
        with suppress(RuntimeError):  # the others may have gone already
            self.mesh.from_leader(None)

    def start_receipt(self, plan: Plan) -> ReceiptJson:
        receipt = start_receipt(plan, self.checkpoint, self.fingerprint).to_json()
        self.pipeline.report_kernels(plan, receipt)
        receipt["runtime"] = {
            "device": torch.cuda.get_device_name() if self.device == "cuda" else "cpu",
            "dtype": str(self.dtype).removeprefix("torch."),
            "torch": str(torch.__version__),
            "compiled": self.pipeline.setup.compiled,
            "ranks": self.mesh.config.ranks,
            **json.loads(self.setup),
            "config_notes": list(self.notes),
        }
        return receipt

    def make_frames(self, plan: Plan, on_step: OnStep | None = None) -> tuple[Tensor, ReceiptJson]:
        receipt = self.start_receipt(plan)
        networks, watch = self.networks if plan.use_guardrails else None, Stopwatch(receipt)
        if networks:  # on rank 0 alone, before any other hears of the request
            receipt["guardrail"].append(networks.check_text(plan))
            watch.lap("text_guardrail")
        try:
            self.mesh.from_leader(plan)
        except RuntimeError as error:
            raise WorkerLostError(f"a rank has gone: {error}") from None
        try:
            frames = self.generate_on_ranks(plan, receipt, on_step)
        except Stopped as stopped:
            cause = stopped.__cause__ or stopped
            raise name_shortage(cause) or cause from None  # a preview takes memory too
        watch.lap("generation")
        receipt["runtime"]["bytes_sent"] = dict(self.mesh.sent) if self.checkpoint.is_cosmos3 else None
        if networks:
            frames, stage = networks.blur_faces(frames)
            receipt["guardrail"].append(stage)
            if stage["altered"]:
                receipt["warnings"].append(f"face blur altered {len(stage['altered'])} of {len(frames)} frames")
            watch.lap("face_blur")
        return frames, receipt
