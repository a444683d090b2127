"""A model's contract, sizes and memory."""

from visualgen.check.report import Section
from visualgen.checkpoint.cosmos3 import Checkpoint
from visualgen.checkpoint.memory import count_weights
from visualgen.config.gpus import Gpu
from visualgen.request.resolve import defaults_for


def amount(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def check_model(checkpoint: Checkpoint, gpu: Gpu | None) -> Section:
    section = Section(checkpoint.name, "model")
    if checkpoint.distilled:
        steps = f"{len(checkpoint.sigmas)} steps at noise levels {[round(sigma, 4) for sigma in checkpoint.sigmas]}"
        section.facts["contract"] = f"distilled: {steps}, guidance 1.0; other values are refused"
    else:
        section.facts["contract"] = "base: any steps and guidance"
    for kind in ("image", "video"):
        defaults = defaults_for(checkpoint, kind)
        sampling = f"{defaults.num_inference_steps} steps, guidance {defaults.guidance_scale}"
        section.facts[f"default_{kind}"] = f"{defaults.shape}, {sampling}"
    sizes = f"multiples of {checkpoint.pixels_per_latent} with {checkpoint.frames_per_latent}k+1 frames"
    section.facts["sizes"] = f"{sizes}, up to {checkpoint.profile.largest}"
    weights = count_weights(checkpoint.transformer)
    total = sum(weights.values())
    section.facts["transformer_weights"] = (
        f"{amount(2 * total)} in bfloat16 on a GPU ({amount(2 * weights['reasoner'])} of it the reasoner), "
        f"{amount(4 * total)} in float32 on a CPU; the VAE and activations come on top"
    )
    if gpu and gpu.memory_gb and 2 * total > gpu.memory_gb * 1e9:
        section.notes.append(f"in bfloat16 that is more than one {gpu.name} holds ({gpu.memory_gb} GB)")
    return section
