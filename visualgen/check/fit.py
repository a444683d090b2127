"""Whether a model fits a GPU, and if it does not, a config with which it would."""

import json
from collections.abc import Iterator
from typing import Any

import yaml

from visualgen.check.report import Section, amount
from visualgen.checkpoint.profile import Shape
from visualgen.checkpoint.reader import Checkpoint
from visualgen.config import VisualGenArgs
from visualgen.config.args import changed_keys
from visualgen.config.quantization import choose_scheme, has_fast_product
from visualgen.errors import ConfigError
from visualgen.execution.devices import LEAST_SM, OLD_GPU, RESERVE, Gpu
from visualgen.execution.memory import Estimate, estimate_memory
from visualgen.execution.plan import refuse_incompatible
from visualgen.execution.rules import refuse_unsupported
from visualgen.request.warm_up import warm_up_shapes

Keys = dict[str, Any]
OFFLOADS: list[Keys] = [
    {},
    {"cpu_offload_config": {"enable": True}},
    {"cpu_offload_config": {"enable": True, "stages": ["reasoner", "generator", "vae"]}},
]
MOST_RANKS = 8


def fits(need: Estimate, gpu: Gpu) -> bool:
    """Whether it runs on this GPU, if need be with the decoder in tiles."""
    return gpu.holds(need.least + (need.offloaded if gpu.shares_host_memory else 0))


def narrower_weights(gpu: Gpu) -> Iterator[Keys]:
    """The weight formats worth trying on this GPU, the most faithful first."""
    yield {}
    yield {"quant_config": {"quant_algo": "FP8" if has_fast_product("FP8", gpu.sm) else "INT8"}}
    if has_fast_product("NVFP4", gpu.sm):
        yield {"quant_config": {"quant_algo": "NVFP4"}}


def remedies(gpu: Gpu, ranks: int) -> Iterator[Keys]:
    """Sections to put in a config, the least costly first. More GPUs come last, and offload before any rounding."""
    layouts: list[Keys] = [{}]
    for count in (2, 4, MOST_RANKS):
        if count >= ranks:
            layouts.append({"parallel_config": {"tp_size": count, "parallel_vae_size": count}})
    for layout in layouts:
        for weights in narrower_weights(gpu):
            for offload in OFFLOADS:
                yield layout | weights | offload


def with_warm_up_that_fits(config: Keys, checkpoint: Checkpoint, shape: Shape, gpu: Gpu) -> Keys:
    args = VisualGenArgs.from_dict(config)
    if all(fits(estimate_memory(checkpoint, args, each), gpu) for each in warm_up_shapes(args, checkpoint)):
        return config
    return config | {
        "compilation_config": {"resolutions": [[shape.height, shape.width]], "num_frames": [shape.num_frames]}
    }


def find_fitting_config(checkpoint: Checkpoint, args: VisualGenArgs, shape: Shape, gpu: Gpu) -> Keys | None:
    """The user's config, with as little changed as makes it fit. None if nothing does."""
    given = json.loads(json.dumps(changed_keys(args), default=dict))  # as plain values, which YAML can write
    for remedy in remedies(gpu, args.parallel_config.ranks):
        try:
            candidate = VisualGenArgs.from_dict(given | remedy)
            refuse_unsupported(candidate, "cuda")
            refuse_incompatible(candidate, checkpoint)
        except ConfigError:  # such as another format for weights that are stored in one
            continue
        if fits(estimate_memory(checkpoint, candidate, shape), gpu):
            return with_warm_up_that_fits(given | remedy, checkpoint, shape, gpu)
    return None


def suggest_config(section: Section, checkpoint: Checkpoint, args: VisualGenArgs, shape: Shape, gpu: Gpu) -> None:
    config = find_fitting_config(checkpoint, args, shape, gpu)
    if config is None:
        section.notes.append(f"no config fits, even on {MOST_RANKS} such GPUs: try a smaller --size or --num_frames")
        return
    section.facts["config_that_fits"] = yaml.safe_dump(
        config, default_flow_style=True, sort_keys=False, width=10_000
    ).strip()
    fitting = VisualGenArgs.from_dict(config)
    need = estimate_memory(checkpoint, fitting, shape)
    ranks = fitting.parallel_config.ranks
    note = f"that config takes {amount(need.total if gpu.holds(need.total) else need.least)}"
    note += " on one GPU" if ranks == 1 else f" on each of {ranks} GPUs"
    if need.offloaded:
        note += f", and {amount(ranks * need.offloaded)} of the host's memory"
    section.notes.append(f"{note}. Save the line as a .yaml file")
    if dict(fitting.quant_config).get("quant_algo") == "INT8":
        section.notes.append("INT8 weights are for visualgen alone: trtllm-serve refuses them")
    if checkpoint.name in checkpoint.family.published and not args.revision:
        section.notes.append("NVIDIA's `revision: fp8` is half the download and half the weights: check it in a config")


def note_assumptions(section: Section, checkpoint: Checkpoint, args: VisualGenArgs, gpu: Gpu) -> None:
    if gpu.other_sizes:
        others = " or ".join(map(str, gpu.other_sizes))
        section.notes.append(
            f"{gpu.name} is taken to have {gpu.memory_gb} GB; if yours has {others}, pass --gpu_memory"
        )
    if gpu.shares_host_memory and args.cpu_offload_config.enable:
        section.notes.append(f"a {gpu.name} shares the host's memory, so offload takes more of it, not less")
    scheme = choose_scheme(args.quant_config, checkpoint.files.transformer)
    for algo in sorted(set(scheme.mixture or [scheme.algo])) if scheme and gpu.sm else ():
        if algo != "W8A16" and not has_fast_product(algo, gpu.sm):
            section.notes.append(f"visualgen emulates {algo} on sm_{gpu.sm}: it saves memory, but is slower")


def state_memory(section: Section, checkpoint: Checkpoint, args: VisualGenArgs, shape: Shape) -> Estimate:
    need = estimate_memory(checkpoint, args, shape)
    parts = f"weights {amount(need.weights)}, prompts {amount(need.prompts)}, activations {amount(need.activations)}"
    section.facts["estimated_memory"] = f"{amount(need.total)} on each GPU for {shape}: {parts}"
    if need.offloaded:
        section.facts["host_memory"] = f"{amount(args.parallel_config.ranks * need.offloaded)} for offloaded weights"
    return need


def check_memory(section: Section, checkpoint: Checkpoint, args: VisualGenArgs, shape: Shape, gpu: Gpu) -> None:
    """With no config, too little memory is only a note: the user has not chosen how to fit it yet."""
    if not checkpoint.is_cosmos3:
        section.notes.append(f"memory is estimated for Cosmos3 only, not for {checkpoint.family.name}")
        return
    need = state_memory(section, checkpoint, args, shape)
    if 0 < gpu.sm < LEAST_SM:
        section.unknown.append(f"whether it fits: {OLD_GPU}")
        return
    note_assumptions(section, checkpoint, args, gpu)
    if not gpu.memory_gb:
        section.notes.append(f"to know whether that fits, give the memory of this {gpu.name} as --gpu_memory")
        return

    size = f"{gpu.memory_gb:g} GB, of which CUDA needs about {RESERVE / 1e9:g}"
    object_to = section.fail if section.kind == "config" else section.notes.append
    if not fits(need, gpu):
        object_to(f"by our estimate that is more than one {gpu.name} holds ({size})")
        suggest_config(section, checkpoint, args, shape, gpu)
        return
    tiled = "" if gpu.holds(need.total) else f", as the decoder can run in tiles, more slowly, in {amount(need.least)}"
    section.notes.append(f"by our estimate that fits one {gpu.name} ({size}){tiled}")
    for warm_up in warm_up_shapes(args, checkpoint):
        need = estimate_memory(checkpoint, args, warm_up)
        if not fits(need, gpu):
            object_to(f"a server would first warm up {warm_up}, which takes {amount(need.least)}, and does not fit")
            suggest_config(section, checkpoint, args, shape, gpu)
            return
