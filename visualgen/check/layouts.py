"""Every valid `parallel_config` for a number of ranks, with what rank 0 holds and sends."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from visualgen.check.report import CheckResult, Facts, format_bytes
from visualgen.checkpoint.families.cosmos3 import DEFAULTS
from visualgen.checkpoint.profile import Shape
from visualgen.checkpoint.reader import Checkpoint
from visualgen.config import ParallelConfig, VisualGenArgs
from visualgen.config.args import changed_keys
from visualgen.config.sections import share_out
from visualgen.errors import ConfigError
from visualgen.execution.devices import Gpu
from visualgen.execution.memory import FLOAT32, PLAIN, Workload, count_tokens, estimate_memory
from visualgen.execution.plan import plan_for_memory
from visualgen.request.demand import Demand
from visualgen.request.refusals import split_problems
from visualgen.request.resolve import defaults_for


class Layout(NamedTuple):
    keys: dict[str, Any]  # of parallel_config
    memory: float  # bytes on each rank
    traffic: int  # bytes that rank 0 sends in one step
    least_memory: float  # if the decoder runs in tiles

    def __str__(self) -> str:
        return "{" + ", ".join(f"{key}: {value}" for key, value in self.keys.items()) + "}"


def block_traffic(transformer: dict[str, Any], config: ParallelConfig, tokens: int, itemsize: int) -> Counter[str]:
    """Count the bytes that rank 0 sends in one block. No rank has a larger share of the tokens or of the heads."""
    tp = config.tp_size
    ulysses = config.ulysses_size
    rows, columns = config.attn2d_size
    shares = share_out(tokens, config.sequence_ranks)
    # Ulysses swaps tokens for heads, so each of its ranks then has the tokens of its whole group.
    pooled_shares = [sum(shares[start : start + ulysses]) for start in range(0, len(shares), ulysses)]
    own = shares[0]
    pooled = pooled_shares[0]

    # The bytes of one token, in the heads that rank 0 has after that swap.
    kv_heads = share_out(transformer["num_key_value_heads"], tp, ulysses)[0] // ulysses
    heads = kv_heads * transformer["num_attention_heads"] // transformer["num_key_value_heads"]
    query = itemsize * heads * transformer["head_dim"]
    key_value = itemsize * 2 * kv_heads * transformer["head_dim"]
    stream = itemsize * transformer["hidden_size"]

    sent = Counter[str]()
    sent["ulysses"] = (ulysses - 1) * own * (query + key_value) + (pooled - own) * query
    if config.ring_size > 1:  # a ring passes on every piece but the one that comes last
        sent["keys"] = key_value * (tokens - pooled_shares[1])
    else:
        sent["keys"] = key_value * (rows - 1) * pooled
    result_and_lse = query + FLOAT32 * heads
    sent["queries"] = (columns - 1) * pooled * query + sum(pooled_shares[1:columns]) * result_and_lse
    # Attention and the MLP each end in a sum over the ranks.
    if config.tp_layout == "token_sharded":
        shard = share_out(tokens, tp)[0]
        sent["tp"] = 2 * stream * ((tp - 1) * shard + tokens - shard)
    else:
        sent["tp"] = 2 * (2 * (tp - 1) * own * stream // tp)
    return sent


def pass_traffic(transformer: dict[str, Any], config: ParallelConfig, tokens: int, itemsize: int) -> Counter[str]:
    """Count the bytes that rank 0 sends in one forward pass."""
    in_block = block_traffic(transformer, config, tokens, itemsize)
    in_pass = Counter({group: transformer["num_hidden_layers"] * size for group, size in in_block.items()})
    # After the last block, the ranks that split the tokens gather their patches.
    patch = FLOAT32 * transformer["patch_latent_dim"]
    if config.tp_layout == "token_sharded":
        in_pass["tp"] += (config.tp_size - 1) * share_out(tokens, config.tp_size)[0] * patch
    in_pass["tokens"] = (config.sequence_ranks - 1) * share_out(tokens, config.sequence_ranks)[0] * patch
    return in_pass


def step_traffic(
    checkpoint: Checkpoint,
    config: ParallelConfig,
    shape: Shape,
    guided: bool,
    itemsize: int,
    *,
    workload: Workload = PLAIN,
) -> Counter[str]:
    """Count the bytes that rank 0 sends in one step, by group, as a receipt does."""
    transformer = DEFAULTS | checkpoint.files.transformer
    latents = math.prod(checkpoint.latent_grid(shape.num_frames, shape.height, shape.width))
    branches = [workload]
    if workload.control_branch:
        branches.append(workload._replace(hints=0))
    if guided:
        branches.append(workload)

    in_step = Counter[str]()
    for branch in branches[:: config.cfg_size]:  # the ranks of that group take them in turn
        in_step += pass_traffic(transformer, config, count_tokens(checkpoint, shape, branch), itemsize)
    in_step["cfg"] = (config.cfg_size - 1) * FLOAT32 * transformer["latent_channel"] * latents
    return Counter({group: size for group, size in in_step.items() if size})


def list_layouts(ranks: int) -> Iterator[dict[str, Any]]:
    """List every `parallel_config` that takes just so many ranks, without the keys that are 1."""
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    for cfg, tp, ulysses in itertools.product((1, 2), divisors, divisors):
        rest, left_over = divmod(ranks, cfg * tp * ulysses)
        if left_over:
            continue
        splits: list[dict[str, Any]] = [{"ring_size": rest}]
        if tp == 1 and rest > 1:
            splits += [{"attn2d_size": [rows, rest // rows]} for rows in divisors if rest % rows == 0]
        if tp > 1 and ulysses == 1 and rest == 1:
            splits.append({"tp_layout": "token_sharded"})
        for split in splits:
            sizes = {"cfg_size": cfg, "tp_size": tp, "ulysses_size": ulysses, **split}
            yield {key: size for key, size in sizes.items() if size != 1}


def plan_layouts(
    checkpoint: Checkpoint,
    ranks: int,
    shape: Shape,
    itemsize: int = 2,
    args: VisualGenArgs | None = None,
    *,
    workload: Workload = PLAIN,
) -> list[Layout]:
    """List the layouts that this model and the rest of `args` can run in, the least traffic first."""
    args = args or VisualGenArgs()
    guided = defaults_for(checkpoint, "video").guidance_scale != 1
    layouts = []
    for keys in list_layouts(ranks):
        parallel = ParallelConfig.model_validate(keys)
        if any(split_problems(shape, checkpoint, parallel)):
            continue
        try:
            candidate = VisualGenArgs.from_dict(changed_keys(args) | {"parallel_config": keys})
            need = estimate_memory(checkpoint, candidate, shape, itemsize, workload=workload)
        except ConfigError:  # the engine would refuse it
            continue
        traffic = step_traffic(checkpoint, parallel, shape, guided, itemsize, workload=workload).total()
        layouts.append(Layout(keys, need.total, traffic, need.least))
    return sorted(layouts, key=lambda layout: layout.traffic)


def check_layouts(
    name: str,
    checkpoint: Checkpoint,
    args: VisualGenArgs,
    ranks: int,
    demand: Demand,
    gpu: Gpu | None,
    dtype: str | None,
) -> CheckResult:
    """Report the layouts for so many ranks. Raises if the config is refused even on one."""
    result = CheckResult(name=name, kind="layouts")
    if not checkpoint.is_cosmos3:
        result.unknown.append(f"layouts are planned for Cosmos3 only; {checkpoint.family.name} takes ulysses_size")
        return result
    one_rank = args.model_copy(update={"parallel_config": ParallelConfig()})
    on_one_rank = plan_for_memory(one_rank, checkpoint, dtype=dtype)
    lines = {}
    for layout in plan_layouts(checkpoint, ranks, demand.shape, on_one_rank.itemsize, args, workload=demand.workload):
        line = f"holds {format_bytes(layout.memory)}, sends {format_bytes(layout.traffic)} a step"
        if gpu and gpu.memory_gb and not gpu.holds(layout.least_memory):
            line += f"; too much for one {gpu.name}"
        lines[str(layout)] = line
    if not lines:
        result.fail(f"no layout of {ranks} ranks fits this model's heads and {demand}")
        return result
    result.facts = Facts.model_validate(lines)
    scheme = on_one_rank.denoisers["transformer"].weights
    weights = scheme.algo if scheme else on_one_rank.dtype
    result.notes.append(f"these are estimates for each GPU, in {weights}, for {demand}: none was measured on one")
    return result
