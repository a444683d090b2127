"""A model's contract, sizes and memory."""

from visualgen.check.fit import check_memory, state_memory
from visualgen.check.report import Section, amount
from visualgen.checkpoint.profile import Shape
from visualgen.checkpoint.reader import Checkpoint
from visualgen.config import VisualGenArgs
from visualgen.execution.devices import Gpu
from visualgen.execution.memory import estimate_memory
from visualgen.request.resolve import defaults_for


def check_model(checkpoint: Checkpoint, gpu: Gpu | None, shape: Shape, *, has_config: bool = False) -> Section:
    section = Section(checkpoint.name, "model")
    section.facts["family"] = f"{checkpoint.family.name}: {', '.join(checkpoint.tasks)}"
    if checkpoint.distilled:
        steps = f"{len(checkpoint.sigmas)} steps at noise levels {[round(sigma, 4) for sigma in checkpoint.sigmas]}"
        section.facts["contract"] = f"distilled: {steps}, guidance 1.0; other values are refused"
    else:
        section.facts["contract"] = "base: any steps and guidance"
    for kind in dict.fromkeys(task.rpartition("-")[2] for task in checkpoint.tasks):
        defaults = defaults_for(checkpoint, kind)
        sampling = f"{defaults.num_inference_steps} steps, guidance {defaults.guidance_scale}"
        section.facts[f"default_{kind}"] = f"{defaults.shape}, {sampling}"
    sizes = f"multiples of {checkpoint.size_step} with {checkpoint.frames_per_latent}k+1 frames"
    section.facts["sizes"] = f"{sizes}, up to {checkpoint.profile.largest}"
    if checkpoint.is_cosmos3:
        on_gpu, on_cpu = (estimate_memory(checkpoint, VisualGenArgs(), shape, size).stages for size in (2, 4))
        section.facts["transformer_weights"] = (
            f"{amount(on_gpu['reasoner'] + on_gpu['generator'])} on a GPU ({amount(on_gpu['reasoner'])} of it the "
            f"reasoner), {amount(on_cpu['reasoner'] + on_cpu['generator'])} on a CPU"
        )
    if gpu and has_config and checkpoint.is_cosmos3:
        state_memory(section, checkpoint, VisualGenArgs(), shape)
        section.notes.append("that estimate is without any config: each config below has its own")
    elif gpu:
        check_memory(section, checkpoint, VisualGenArgs(), shape, gpu)
    return section
