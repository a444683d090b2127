"""What `fast` may choose from, and the record of what it chose. `engine/fast/` does the measuring.

It chooses for three *parts* of a model: the attention kernel, the format of the weights, and the decoder's arithmetic.
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from visualgen.checkpoint.reader import Checkpoint
from visualgen.config import VisualGenArgs
from visualgen.config.args import changed_keys
from visualgen.config.quantization import Scheme, stored_scheme
from visualgen.errors import printable, quote
from visualgen.execution.devices import Device
from visualgen.execution.kernels import (
    LINEAR_KERNELS,
    SDPA,
    AttentionKernel,
    attention_choices,
    choose_linear,
)
from visualgen.execution.layers import LinearLayer, list_linear_layers
from visualgen.execution.rules import pads_prompts
from visualgen.execution.vendors import SAGE_ATTENTION_2

LEAST_PSNR = 35.0  # dB, of the probe against the exact result
PARTS = ("attention", "weights", "decoder")
NOT_X86 = (None, "portable", "neon")
IN_A_BLOCK = re.compile(r"(layers|\w*blocks)\.\d+\.")
# A block's layers that turn the timestep into scales and shifts. They see one token, so rounding them gains nothing.
MODULATION = re.compile(r"\.(norm\w*\.linear|\w+_mod\.1)$")


class FastChoice(BaseModel):
    """What `fast` chose. Receipts and the cache store it, so a field is never renamed, and a new one needs a default.

    A part that is None runs as it would without `fast`.
    """

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    attention: str | None = None  # a kernel's name
    dense_below: NonNegativeInt = 0  # that kernel's break-even: a request of fewer tokens runs SDPA
    weights: str | None = None  # a quant_algo
    decoder: str | None = None  # int8, or a dtype
    speed_ups: dict[str, float] = {}  # of each chosen part alone, on synthetic tensors
    psnr: float | None = None  # of the probe; None if nothing was chosen, or no pixel changed
    passed_over: tuple[str, ...] = ()  # each candidate that lost, and why
    warnings: tuple[str, ...] = ()

    def by_part(self) -> dict[str, str]:
        """Map each part for which something was chosen to that."""
        return {part: getattr(self, part) for part in PARTS if getattr(self, part)}

    def __str__(self) -> str:
        chosen = self.by_part()
        if not chosen:
            return "nothing"
        if self.attention and self.dense_below:
            chosen["attention"] += f" from {self.dense_below} tokens"
        text = ", ".join(f"{part} {name}" for part, name in chosen.items())
        return text if self.psnr is None else f"{text} ({self.psnr:.1f} dB on the probe)"


class Candidates(NamedTuple):
    """What could stand in for each part's usual way, before anything is measured."""

    attention: list[AttentionKernel]
    weights: list[str]  # the most faithful first
    decoder: list[str]

    def names(self) -> dict[str, list[str]]:
        attention = [kernel.name for kernel in self.attention]
        return {"attention": attention, "weights": self.weights, "decoder": self.decoder}


def parts_left_alone(args: VisualGenArgs, checkpoint: Checkpoint) -> dict[str, str]:
    """Map each part that the user or the checkpoint has already settled to the reason."""
    given = changed_keys(args)
    reasons = {}
    if given.get("attention_config"):
        reasons["attention"] = "the config has an attention_config"
    if given.get("quant_config"):
        reasons["weights"] = "the config has a quant_config"
    elif any(stored_scheme(config) for config in checkpoint.files.denoisers.values()):
        reasons["weights"] = "the checkpoint is already quantized"
    if given.get("vae_config"):
        reasons["decoder"] = "the config has a vae_config"
    elif not checkpoint.has_wan_vae:
        reasons["decoder"] = f"{checkpoint.family.name}'s VAE runs as diffusers has it"
    return reasons


def left_alone_notes(args: VisualGenArgs, checkpoint: Checkpoint) -> Iterator[str]:
    for part, reason in parts_left_alone(args, checkpoint).items():
        yield f"fast leaves the {part} alone, as {reason}"


def gains_from(algo: str, layer: LinearLayer, device: Device) -> bool:
    """Say whether a layer is worth rounding: it is in a block, sees every token, and fits the format's kernel."""
    if layer.stays_float32 or not IN_A_BLOCK.match(layer.name) or MODULATION.search(layer.name):
        return False
    return choose_linear(algo, device, layer.outputs, layer.inputs).implementation != "emulated"


def layers_to_quantize(
    algo: str, args: VisualGenArgs, checkpoint: Checkpoint, denoiser: str, device: Device
) -> list[LinearLayer]:
    layers = list_linear_layers(checkpoint, denoiser, args.parallel_config)
    return [layer for layer in layers if gains_from(algo, layer, device)]


def fast_scheme(algo: str, args: VisualGenArgs, checkpoint: Checkpoint, denoiser: str, device: Device) -> Scheme:
    """Make the scheme that rounds the layers which gain from it, and spares the rest."""
    layers = list_linear_layers(checkpoint, denoiser, args.parallel_config)
    return Scheme(algo, ignore=tuple(layer.name for layer in layers if not gains_from(algo, layer, device)))


def weight_formats(args: VisualGenArgs, checkpoint: Checkpoint, device: Device) -> list[str]:
    """List the formats for which the device has a kernel that fits some layer of every denoiser."""
    algos = dict.fromkeys(entry.kernel.algo for entry in LINEAR_KERNELS if entry.runs_on(device))
    denoisers = checkpoint.files.denoisers
    return [
        algo for algo in algos if all(layers_to_quantize(algo, args, checkpoint, name, device) for name in denoisers)
    ]


def usual_vae_dtype(checkpoint: Checkpoint, dtype: str) -> str:
    """Name the VAE's dtype without `fast`. It is the model's, but for Wan, whose own recipe decodes in float32."""
    return "float32" if checkpoint.has_wan_vae and not checkpoint.is_cosmos3 else dtype


def has_int8_decoder(device: Device) -> bool:
    return device.type == "cpu" and device.instruction_set not in NOT_X86


def decoder_formats(device: Device, usual: str, dtype_is_given: bool) -> list[str]:
    """List what the decoder could compute in besides its `usual` dtype. A dtype that the user gave stays."""
    formats = ["int8"] if has_int8_decoder(device) else []
    if dtype_is_given:
        return formats
    if usual == "float32" and (device.type == "cuda" or device.has_bfloat16):
        formats.append("bfloat16")
    if usual == "bfloat16" and device.type == "cpu":
        formats.append("float32")
    return formats


def list_candidates(
    args: VisualGenArgs, checkpoint: Checkpoint, device: Device, dtype: str, *, dtype_is_given: bool
) -> Candidates:
    """List what `fast` would time for this model on this device."""
    left_alone = parts_left_alone(args, checkpoint)
    kernels = [kernel for kernel in attention_choices(device, checkpoint.heads.size, dtype) if kernel != SDPA]
    if args.cuda_graph_config.enable and pads_prompts(checkpoint):  # a graph cannot capture it
        kernels = [kernel for kernel in kernels if kernel.name != SAGE_ATTENTION_2.name]
    decoders = decoder_formats(device, usual_vae_dtype(checkpoint, dtype), dtype_is_given)
    return Candidates(
        attention=[] if "attention" in left_alone else kernels,
        weights=[] if "weights" in left_alone else weight_formats(args, checkpoint, device),
        decoder=[] if "decoder" in left_alone else decoders,
    )


class FastParts(NamedTuple):
    """As much of a choice as a config and a device allow."""

    attention: AttentionKernel | None = None
    weights: str | None = None
    decoder: str | None = None
    warnings: tuple[str, ...] = ()


def find_kernel(name: str, kernels: list[AttentionKernel]) -> AttentionKernel | None:
    """Find a kernel by its name. The CPU's is named for its instruction set, so this CPU's stands in for another's."""
    for kernel in kernels:
        if kernel.name == name or (kernel.implementation == "int8-cpu" and name.startswith("int8-cpu-")):
            return kernel
    return None


def apply_choice(
    choice: FastChoice, args: VisualGenArgs, checkpoint: Checkpoint, device: Device, dtype: str
) -> FastParts:
    """Take from a choice what the config leaves open. Warn of what this device lacks, as a replay's device may."""
    left_alone = parts_left_alone(args, checkpoint)
    wanted = {part: name for part, name in choice.by_part().items() if part not in left_alone}
    kernel = find_kernel(wanted.get("attention", ""), attention_choices(device, checkpoint.heads.size, dtype))
    offered = {
        "attention": [wanted["attention"]] if kernel else [],
        "weights": weight_formats(args, checkpoint, device),
        "decoder": ["float32", "bfloat16", "int8"] if has_int8_decoder(device) else ["float32", "bfloat16"],
    }
    usable = {}
    warnings = [printable(warning) for warning in choice.warnings]  # a replay reads them from a file
    for part, name in wanted.items():
        if name in offered[part]:
            usable[part] = name
        else:
            warnings.append(
                f"fast chose {quote(name)} for the {part}, which this device ({device.name}) cannot run, so that part "
                "runs as usual. With --fast it chooses again, for this device"
            )
    return FastParts(kernel, usable.get("weights"), usable.get("decoder"), tuple(warnings))
