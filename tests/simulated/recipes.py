"""Every way that the project tells a reader to run a published model, and how to run one on the simulated device."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import yaml

import visualgen as vg
from tests.helpers import IMAGE, ROOT, file_bytes
from tests.pages import PAGES, read_page
from tests.shell import split_commands
from tests.simulated.device import simulated_cuda
from visualgen.engine.runner import ModelRunner
from visualgen.execution.devices import find_gpu
from visualgen.execution.memory import KEPT_PROMPTS, estimate_memory
from visualgen.guardrail.policy import make_policy
from visualgen.models.state import RequestState
from visualgen.parallel.mesh import Group, Mesh
from visualgen.request.demand import demand_of
from visualgen.request.service import open_service

NANO = "nvidia/Cosmos3-Nano"
STILLS = "nvidia/Cosmos3-Super-Text2Image-4Step"
CLIPS = "nvidia/Cosmos3-Super-Image2Video-4Step"
PROMPT_TOKENS = 2040  # as long as NVIDIA's own prompts
# The model and the smallest card that a config names. Any other config is for Nano on an H100.
MEANT_FOR = {
    "cosmos3-nano-1gpu.yaml": (NANO, "RTX5090"),
    "cosmos3-nano-24gb.yaml": (NANO, "A10G"),
    "cosmos3-super-1gpu.yaml": (CLIPS, "L40S"),
    "cosmos3-super-fp8-1gpu.yaml": (CLIPS, "H100"),
    "cosmos3-super-fp8-stills.yaml": (STILLS, "H100"),
    "cosmos3-super-4gpu.yaml": (CLIPS, "H100"),
    "cosmos3-super-8gpu.yaml": (CLIPS, "H100"),
}


@dataclass(frozen=True)
class Recipe:
    model: str
    config_text: str
    name: str = field(default="", compare=False)
    card: str = field(default="H100", compare=False)

    @property
    def config(self):
        return yaml.safe_load(self.config_text) or {}

    @property
    def makes_stills(self):
        return self.model == STILLS or self.config.get("compilation_config", {}).get("num_frames") == [1]


def without_comments(text):
    """One spelling for a config, so that a page which quotes a file does not cost a second run."""
    return yaml.safe_dump(yaml.safe_load(text))


def config_recipes():
    for path in sorted((ROOT / "configs").glob("*.yaml")):
        model, card = MEANT_FOR.get(path.name, (NANO, "H100"))
        yield Recipe(model, without_comments(path.read_text()), path.name, card)


def command_recipe(words, page):
    """The recipe in a documented command, if it has visualgen load a published model."""
    loads = "visualgen" in words and {"serve", "generate", "tune", "bench"} & set(words)
    models = [word for word in words if word in vg.VisualGen.supported_models() and "/" in word]
    if not (loads and models):
        return None
    if "--visual_gen_args" not in words:
        return Recipe(models[0], "", f"{page.name}: {models[0]}")
    path = words[words.index("--visual_gen_args") + 1]
    return Recipe(models[0], without_comments((ROOT / path).read_text()), f"{page.name}: {models[0]} with {path}")


def documented_recipes():
    for page in PAGES:
        for text, language in read_page(page).blocks:
            if language == "yaml":
                yield Recipe(NANO, without_comments(text), f"{page.name}: {text.partition(':')[0]}")
            elif language == "bash":
                yield from filter(None, (command_recipe(words, page) for words in split_commands(text)))


RECIPES = list(dict.fromkeys([*config_recipes(), *documented_recipes()]))


@contextmanager
def as_rank_zero(parallel):
    """The mesh of rank 0, which holds the most. The others are absent, so what it exchanges goes nowhere."""
    done = SimpleNamespace(wait=lambda: None)
    rows, columns = parallel.attn2d_size
    sizes = {
        "cfg": parallel.cfg_size,
        "tp": parallel.tp_size,
        "keys": parallel.ring_size * rows,
        "queries": columns,
        "ulysses": parallel.ulysses_size,
        "tokens": parallel.sequence_ranks,
        "vae": parallel.parallel_vae_size,
    }
    with ExitStack() as stack:
        for name in ("all_to_all_single", "all_reduce"):
            stack.enter_context(mock.patch(f"torch.distributed.{name}", lambda *args, **options: done))
        stack.enter_context(mock.patch("torch.distributed.P2POp", lambda *args, **options: None))
        stack.enter_context(mock.patch("torch.distributed.batch_isend_irecv", lambda transfers: [done]))
        yield Mesh(parallel, **{name: Group(name, 0, size) for name, size in sizes.items()})


def request_for(service, still):
    """The model's default shape. A base model takes only a few steps, or enough to fill its cache."""
    checkpoint = service.checkpoint
    steps = 12 if service.args.cache_config else 2
    params = vg.VisualGenParams(seed=0, num_inference_steps=None if checkpoint.distilled else steps)
    if still:
        params.extra_params = IMAGE
    elif "image-to-video" in checkpoint.tasks:
        params.image_reference = vg.MediaRef(file_bytes(np.zeros((720, 1280, 3), np.uint8)), "bytes")
    return params


@torch.no_grad()
def keep_other_prompts(runner, plan):
    """Leave the pipeline as earlier requests with other prompts would, without the time that they take."""
    pipeline = runner.pipeline
    request = RequestState(plan, runner.execution, runner.mesh, pipeline.offload, pipeline.quantized)
    for token in range(KEPT_PROMPTS - 1):
        pipeline.read_prompt([token] * PROMPT_TOKENS, request)


def estimate_for(service, plan):
    demand = demand_of(plan)
    return estimate_memory(service.checkpoint, service.args, demand.shape, workload=demand.workload)


def simulate(folder, config, card="H100", *, still=False, memory_gb=None, params=None):
    """Load a model on a simulated card, and serve one request when as many prompts are kept as can be."""
    service = open_service(folder, config, "cuda", make_policy("off", None, False))
    params = params or request_for(service, still)
    plan = service.admit("red " * PROMPT_TOKENS, params)
    with (
        simulated_cuda(sm=find_gpu(card).sm, memory_gb=memory_gb or 1000) as gpu,
        as_rank_zero(service.args.parallel_config) as mesh,
    ):
        runner = ModelRunner(service, warm_up=False, mesh=mesh)
        if service.checkpoint.is_cosmos3:
            keep_other_prompts(runner, plan)
        loaded = SimpleNamespace(peak=gpu.peak, line=gpu.peak_line)
        gpu.start_counting()
        outputs, receipt = runner.generate(plan)
        left = gpu.used
    shape = plan.shape
    assert outputs.video.shape == (shape.num_frames, shape.height, shape.width, 3)
    return SimpleNamespace(
        outputs=outputs,
        left=left,
        demand=demand_of(plan),
        peak=max(gpu.peak, loaded.peak),
        peak_line=gpu.peak_line if gpu.peak > loaded.peak else loaded.line,
        uploaded=gpu.uploaded,
        waits=gpu.waits,
        pinned=gpu.pinned,
        offloaded=sum(copy.nbytes for copies in runner.pipeline.offload.copies.values() for _, copy in copies),
        receipt=receipt.to_json(),
        estimate=estimate_for(service, plan) if service.checkpoint.is_cosmos3 else None,
    )
