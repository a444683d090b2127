"""Sparse attention: `speed` times each method with its block selection, and `quality` runs it on `pocket`.

python -m benchmarks.sparse speed|quality
"""

import argparse
import logging
import math
import statistics
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import visualgen as vg
from visualgen.attention import attend
from visualgen.attention.dispatch import Attention
from visualgen.attention.sparse import AttentionContext, Grid
from visualgen.config import AttentionConfig
from visualgen.config.attention import HOPPER_RECIPE
from visualgen.execution.devices import this_cpu
from visualgen.execution.kernels import choose_attention
from visualgen.execution.plan import plan_sparsity
from visualgen.kernels.dense import dense_attention
from visualgen.kernels.measure import AttentionShape, device_name, draw, speed_up, time_in_turns
from visualgen.media.compare import psnr
from visualgen.notebook.attention import use_small_blocks
from visualgen.pocket.evaluate import clip_request, looks, unseen_scenes
from visualgen.pocket.judge import judge

INT8 = {"backend": "TRTLLM", "quant_attention_config": HOPPER_RECIPE._asdict() | {"smooth_k": True}}
# For `speed`: the tokens' frames, rows and columns, and the head size.
SIZES = (((8, 32, 32), 64), ((8, 32, 32), 128), ((16, 32, 32), 128))
ROUNDS = 5
# For `quality`.
CLIPS = 24
STEPS = 12
POCKET_SETTINGS: list[dict[str, Any]] = [
    {"algorithm": "vsa", "vsa_sparsity": 0.5},
    {"algorithm": "vsa", "vsa_sparsity": 0.75},
    {"algorithm": "sol_attn", "tau": 0.1},
    {"algorithm": "sol_attn", "tau": 1},
    {"algorithm": "skip_softmax", "threshold_scale_factor": 50},
    {"algorithm": "skip_softmax", "threshold_scale_factor": 400},
]


class Case(NamedTuple):
    inputs: list[Tensor]  # q, k and v
    config: AttentionConfig


def sparse_int8(**keys: Any) -> AttentionConfig:
    """Make an `attention_config` of the INT8 recipe, with these keys as its `sparse_attention_config`."""
    return AttentionConfig.model_validate(INT8 | {"sparse_attention_config": keys})


def skipped_share(case: Case, grid: Grid) -> float:
    """Run a case once, and return the share of pairs of a query and a key that it left out."""
    q, k, v = case.inputs
    sparse = case.config.sparse_attention_config
    assert sparse
    kernel = choose_attention(case.config, this_cpu(), head_size=q.shape[3])
    attention = Attention(kernel, plan_sparsity(sparse, kernel, dense_layers=frozenset()))
    attention.attend(AttentionContext(grid=grid), q, k, v)
    return float(attention.skipped_pairs) / attention.pairs


def with_faint_keys(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Point three key tiles in four away from every query. Gaussian scores leave skip_softmax nothing to drop."""
    q = q.clone()
    k = k.clone()
    q[..., :16] += 2
    k[:, :, torch.arange(k.shape[2]) // 128 % 4 > 0, :16] -= 5
    return [q, k, v]


def time_methods(grid: Grid, head_size: int) -> None:
    """Print a row for each sparse setting at one size, timed in turns with SDPA and with dense INT8."""
    tokens = math.prod(grid)
    gaussian = draw("gaussian", AttentionShape(tokens, tokens, head_size))
    cases = [
        Case(gaussian, sparse_int8(algorithm="vsa", vsa_sparsity=0.5)),
        Case(gaussian, sparse_int8(algorithm="vsa", vsa_sparsity=0.75)),
        Case(gaussian, sparse_int8(algorithm="sol_attn", tau=0.03)),
        Case(gaussian, sparse_int8(algorithm="sol_attn", tau=0.72)),
        Case(with_faint_keys(*gaussian), sparse_int8(algorithm="skip_softmax", threshold_scale_factor=0.1 * tokens)),
    ]
    calls = {"sdpa": partial(dense_attention, *gaussian), "int8": partial(attend, *gaussian, INT8)}
    for number, case in enumerate(cases):
        calls[f"case {number}"] = partial(attend, *case.inputs, case.config, context={"grid": grid})
    seconds = time_in_turns(calls, ROUNDS)

    for number, case in enumerate(cases):
        assert case.config.sparse_attention_config
        method = case.config.sparse_attention_config.algorithm
        against_sdpa = speed_up(seconds["sdpa"], seconds[f"case {number}"])
        against_int8 = speed_up(seconds["int8"], seconds[f"case {number}"])
        skipped = skipped_share(case, grid)
        print(f"{tokens:6}  {head_size:9}  {method:12}  {skipped:7.1%}  {against_sdpa:11.1f}x  {against_int8:17.2f}x")


def speed() -> None:
    print(f"{device_name('cpu')}, {torch.get_num_threads()} thread(s)")
    print("tokens  head size  method        skipped  against SDPA  against dense INT8")
    for grid, head_size in SIZES:
        time_methods(grid, head_size)


def quality() -> None:
    """Print, for dense attention and each sparse setting, what it skips, its PSNR, and how many clips are right."""
    logging.getLogger("visualgen").setLevel(logging.ERROR)
    scenes = unseen_scenes(CLIPS)
    requests = [
        clip_request(scene, seed, from_image=False, num_inference_steps=STEPS) for seed, scene in enumerate(scenes)
    ]
    print(f"{CLIPS} clips from text, {STEPS} steps, INT8 in blocks of 32 tokens")
    dense_clips: list[Tensor] = []
    for keys in [{}, *POCKET_SETTINGS]:
        attention = sparse_int8(**keys) if keys else {}
        config = {"attention_config": attention, "compilation_config": {"skip_warmup": True}}
        with vg.VisualGen("pocket", config) as engine:
            use_small_blocks(engine)
            outputs = [engine.generate(*request) for request in requests]
        clips = [output.video[0] for output in outputs]
        if not keys:
            dense_clips = clips
        skipped = statistics.mean(output.receipt["skipped"]["attention"] for output in outputs)
        decibels = statistics.median(map(psnr, clips, dense_clips))
        right = 0
        for clip, scene in zip(clips, scenes, strict=True):
            if judge(clip).matches(**looks(scene), motion=scene.motion):
                right += 1
        name = str(keys) if keys else "dense"
        print(f"{name:62} skipped {skipped:4.0%}, median PSNR {decibels:4.1f} dB, {right} right", flush=True)


def main() -> None:
    measures = {"speed": speed, "quality": quality}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    measures[parser.parse_args().measure]()


if __name__ == "__main__":
    main()
