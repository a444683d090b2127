"""The planner: every valid `parallel_config` for a number of ranks, with what rank 0 holds and sends."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from visualgen.check.report import Section, amount
from visualgen.checkpoint.families.cosmos3 import DEFAULTS
from visualgen.checkpoint.profile import Shape
from visualgen.checkpoint.reader import Checkpoint
from visualgen.config import ParallelConfig, VisualGenArgs
from visualgen.config.quantization import choose_scheme
from visualgen.config.sections import share_out
from visualgen.execution.devices import Gpu
from visualgen.execution.memory import estimate_memory
from visualgen.execution.rules import layout_problems
from visualgen.request.resolve import defaults_for, split_problems


class Layout(NamedTuple):
    keys: dict[str, Any]  # of parallel_config
    memory: float  # bytes on each rank
    traffic: int  # bytes that rank 0 sends in one step
    least_memory: float  # if the decoder runs in tiles

    def __str__(self) -> str:
        return "{" + ", ".join(f"{key}: {value}" for key, value in self.keys.items()) + "}"


def step_traffic(
    checkpoint: Checkpoint, config: ParallelConfig, shape: Shape, guided: bool, itemsize: int
) -> Counter[str]:
    """By group, as a receipt counts them. No rank has a larger share of the tokens or of the heads than rank 0."""
    c, sides = DEFAULTS | checkpoint.files.transformer, (shape.num_frames, shape.height, shape.width)
    tp, ulysses, (rows, columns), tokens = (
        config.tp_size,
        config.ulysses_size,
        config.attn2d_size,
        math.prod(checkpoint.token_grid(*sides)),
    )
    sizes = share_out(tokens, config.sequence_ranks)
    pooled = [sum(sizes[start : start + ulysses]) for start in range(0, len(sizes), ulysses)]  # after Ulysses' swap
    kv_heads = share_out(c["num_key_value_heads"], tp, ulysses)[0] // ulysses
    heads = kv_heads * c["num_attention_heads"] // c["num_key_value_heads"]
    q, kv, stream = (
        itemsize * width for width in (heads * c["head_dim"], 2 * kv_heads * c["head_dim"], c["hidden_size"])
    )

    layer, call = Counter[str](), Counter[str]()
    layer["ulysses"] = (ulysses - 1) * sizes[0] * (q + kv) + (pooled[0] - sizes[0]) * q
    # A ring passes on every piece but the one that comes last.
    layer["keys"] = kv * (tokens - pooled[1] if config.ring_size > 1 else (rows - 1) * pooled[0])
    layer["queries"] = (columns - 1) * pooled[0] * q + sum(pooled[1:columns]) * (q + 4 * heads)
    if config.tp_layout == "token_sharded":
        own = share_out(tokens, tp)[0]
        layer["tp"] = 2 * stream * ((tp - 1) * own + tokens - own)
        call["tp"] = (tp - 1) * own * 4 * c["patch_latent_dim"]
    else:
        layer["tp"] = 2 * (2 * (tp - 1) * sizes[0] * stream // tp)
    call["tokens"] = (len(sizes) - 1) * sizes[0] * 4 * c["patch_latent_dim"]

    calls = 2 if guided and config.cfg_size == 1 else 1
    step = Counter({name: calls * (c["num_hidden_layers"] * layer[name] + call[name]) for name in (*layer, *call)})
    step["cfg"] = (config.cfg_size - 1) * 4 * c["latent_channel"] * math.prod(checkpoint.latent_grid(*sides))
    return +step


def valid_layouts(checkpoint: Checkpoint, ranks: int, shape: Shape) -> Iterator[dict[str, Any]]:
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    for cfg, tp, ulysses in itertools.product((1, 2), divisors, divisors):
        rest, over = divmod(ranks, cfg * tp * ulysses)
        splits: list[dict[str, Any]] = [{"ring_size": rest}]
        splits += [{"attn2d_size": [n, rest // n]} for n in divisors if tp == 1 < rest and rest % n == 0]
        splits += [{"tp_layout": "token_sharded"}] * (tp > 1 == ulysses == rest)
        for split in () if over else splits:
            sizes = {"cfg_size": cfg, "tp_size": tp, "ulysses_size": ulysses, **split}
            config = ParallelConfig.model_validate(keys := {key: size for key, size in sizes.items() if size != 1})
            if not (*layout_problems(config, checkpoint), *split_problems(shape, checkpoint, config)):
                yield keys


def plan_layouts(
    checkpoint: Checkpoint, ranks: int, shape: Shape, itemsize: int = 2, args: VisualGenArgs | None = None
) -> list[Layout]:
    """The least traffic first. Memory is counted with the weight format, the offload and the caches of `args`."""
    args = args or VisualGenArgs()
    guided = defaults_for(checkpoint, "video").guidance_scale != 1
    layouts = []
    for keys in valid_layouts(checkpoint, ranks, shape):
        parallel = ParallelConfig.model_validate(keys)
        traffic = step_traffic(checkpoint, parallel, shape, guided, itemsize).total()
        need = estimate_memory(checkpoint, args.model_copy(update={"parallel_config": parallel}), shape, itemsize)
        layouts.append(Layout(keys, need.total, traffic, need.least))
    return sorted(layouts, key=lambda layout: layout.traffic)


def check_layouts(
    name: str, checkpoint: Checkpoint, args: VisualGenArgs, ranks: int, shape: Shape, gpu: Gpu | None
) -> Section:
    section = Section(name, "layouts")
    if not checkpoint.is_cosmos3:
        section.unknown.append(f"layouts are planned for Cosmos3 only; {checkpoint.family.name} takes ulysses_size")
        return section
    for layout in plan_layouts(checkpoint, ranks, shape, args=args):
        line = f"holds {amount(layout.memory)}, sends {amount(layout.traffic)} a step"
        if gpu and gpu.memory_gb and not gpu.holds(layout.least_memory):
            line += f"; too much for one {gpu.name}"
        section.facts[str(layout)] = line
    if not section.facts:
        section.fail(f"no layout of {ranks} ranks fits this model's heads and {shape}")
        return section
    scheme = choose_scheme(args.quant_config, checkpoint.files.transformer)
    weights = scheme.algo if scheme else "bfloat16"
    section.notes.append(f"these are estimates for each GPU, in {weights}, for {shape}: none was measured on one")
    return section
