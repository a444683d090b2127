"""A published model's size with random weights, which take neither the disk nor a float32 copy on the host.

The real loader reads sparse files of zeros, and the values are then drawn on the device.
"""

import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.gpu.part import Part
from tests.simulated.checkpoints import write_checkpoint
from visualgen.engine.runner import ModelRunner
from visualgen.guardrail.policy import make_policy
from visualgen.optimize.linear import QuantizedLinear
from visualgen.request.params import VisualGenParams
from visualgen.request.plan import Plan
from visualgen.request.service import Service, open_service

CODES_PER_DEVIATION = 64  # FP8 ends at 448, which is then 7 standard deviations


def read_through(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        while file.read(1 << 20):
            pass


def write_model(part: Part, name: str, *, fp8: bool = False, **config: Any) -> Path:
    """Write a checkpoint of zeros, "nano" or "super", in place of the part's last one."""
    folder = part.scratch / "model"
    shutil.rmtree(folder, ignore_errors=True)
    write_checkpoint(folder, name, fp8=fp8, vae=part.size.vae, **part.size.transformer | config)
    with ThreadPoolExecutor() as pool:  # the system clears a page for each that is read, which one core does slowly
        list(pool.map(read_through, folder.rglob("*.safetensors")))
    return folder


def draw_matrix(name: str, like: Tensor, deviation: float) -> Tensor:
    """Draw a matrix that its name alone decides, so that a model has the same weights in each format."""
    generator = torch.Generator(like.device).manual_seed(zlib.crc32(name.encode()))
    return torch.empty(like.shape, dtype=torch.bfloat16, device=like.device).normal_(0, deviation, generator=generator)


@torch.no_grad()
def fill_weights(model: nn.Module) -> None:
    """Give each layer weights that keep its input's variance. Norms get 1, and biases stay 0."""
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLinear):
            codes = draw_matrix(name, module.weight, CODES_PER_DEVIATION)
            module.weight.copy_(codes.clamp_(-448, 448))
            module.weight_scale.fill_(module.in_features**-0.5 / CODES_PER_DEVIATION)
            continue
        for leaf, weight in module.named_parameters(recurse=False):
            if leaf == "weight" and weight.ndim > 1:
                weight.copy_(draw_matrix(name, weight, weight[0].numel() ** -0.5))
            elif leaf != "bias":
                weight.fill_(1)


def load_model(part: Part, folder: Path, *, compiled: bool) -> tuple[Service, ModelRunner]:
    """Load a checkpoint of zeros through the real loader, and then draw its weights."""
    config = {"torch_compile_config": {"enable": compiled}}
    service = open_service(folder, config, part.device, make_policy("off", None, False))
    runner = ModelRunner(service, warm_up=False)
    fill_weights(runner.pipeline.transformer)
    fill_weights(runner.pipeline.autoencoder.vae)
    return service, runner


def plan_clip(part: Part, service: Service, **params: Any) -> Plan:
    size = part.size
    shape = {"width": size.width, "height": size.height, "num_frames": size.frames}
    return service.admit("red " * size.prompt_tokens, VisualGenParams(seed=0, **shape, **params))
