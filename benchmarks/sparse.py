"""Sparse attention: `speed` times each method with its block selection; `quality` runs it on the pocket teacher.

python -m benchmarks.sparse speed|quality
"""

import logging
import statistics
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from visualgen.attention.select import select_kernel

import visualgen as vg
from visualgen.attention import attend
from visualgen.attention.sparse import Context, Tally
from visualgen.config import AttentionConfig
from visualgen.config.attention import HOPPER_RECIPE
from visualgen.kernels import measure as m
from visualgen.kernels.dense import dense_attention
from visualgen.media.compare import psnr
from visualgen.notebook.attention import use_small_blocks
from visualgen.pocket.evaluate import clip_request, looks, unseen_scenes
from visualgen.pocket.judge import judge

INT8 = {"backend": "TRTLLM", "quant_attention_config": HOPPER_RECIPE._asdict() | {"smooth_k": True}}
ON_POCKET = {
    "vsa": ("vsa_sparsity", (0.5, 0.75)),
    "sol_attn": ("tau", (0.1, 1)),
    "skip_softmax": ("threshold_scale_factor", (50, 400)),
}


def section(algorithm: str, **keys: Any) -> AttentionConfig:
    return AttentionConfig.model_validate(INT8 | {"sparse_attention_config": {"algorithm": algorithm, **keys}})


def skipped_share(tensors: list[Tensor], config: AttentionConfig, grid: tuple[int, int, int]) -> float:
    kernel, tally = select_kernel(config, "cpu", tensors[0].shape[3], False), Tally()
    assert config.sparse_attention_config
    kernel.sparsity(config.sparse_attention_config).attend(*tensors, kernel.run, Context(grid=grid), tally)
    return float(tally.skipped) / tally.pairs


def with_faint_keys(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Gaussian scores leave skip_softmax nothing to drop, so three key tiles in four point away from every query."""
    q, k = q.clone(), k.clone()
    q[..., :16] += 2
    k[:, :, torch.arange(k.shape[2]) // 128 % 4 > 0, :16] -= 5
    return [q, k, v]


def speed() -> None:
    print(f"{m.device_name('cpu')}, {torch.get_num_threads()} thread(s)")
    print("tokens  head size  method        skipped  against SDPA  against dense INT8")
    for grid, head_size in (((8, 32, 32), 64), ((8, 32, 32), 128), ((16, 32, 32), 128)):
        tokens = grid[0] * grid[1] * grid[2]
        plain = m.draw("gaussian", m.AttentionShape(tokens, tokens, head_size))
        cases = [(plain, section("vsa", vsa_sparsity=share)) for share in (0.5, 0.75)]
        cases += [(plain, section("sol_attn", tau=tau)) for tau in (0.03, 0.72)]
        cases += [(with_faint_keys(*plain), section("skip_softmax", threshold_scale_factor=0.1 * tokens))]
        calls = {"sdpa": partial(dense_attention, *plain), "int8": partial(attend, *plain, INT8)}
        calls |= {str(n): partial(attend, *x, config, context={"grid": grid}) for n, (x, config) in enumerate(cases)}
        sdpa, int8, *taken = m.time_in_turns(calls, 5).values()
        for (x, config), seconds in zip(cases, taken, strict=True):
            assert config.sparse_attention_config
            name, share = config.sparse_attention_config.algorithm, skipped_share(x, config, grid)
            gains = f"{m.speed_up(sdpa, seconds):11.1f}x  {m.speed_up(int8, seconds):17.2f}x"
            print(f"{tokens:6}  {head_size:9}  {name:12}  {share:7.1%}  {gains}")


def quality() -> None:
    logging.getLogger("visualgen").setLevel(logging.ERROR)
    scenes, dense = unseen_scenes(24), list[Tensor]()
    requests = [clip_request(s, seed, from_image=False, num_inference_steps=12) for seed, s in enumerate(scenes)]
    settings = [(name, {key: value}) for name, (key, values) in ON_POCKET.items() for value in values]
    print(f"{len(scenes)} clips from text, 12 steps, INT8 in blocks of 32 tokens")
    for name, keys in [("dense", {}), *settings]:
        config = {
            "attention_config": section(name, **keys) if keys else {},
            "compilation_config": {"skip_warmup": True},
        }
        with vg.VisualGen("pocket", config) as engine:
            use_small_blocks(engine)
            outputs = [engine.generate(*request) for request in requests]
        clips = [each.video[0] for each in outputs]
        dense = dense or clips
        skipped = statistics.mean(each.receipt["skipped"]["attention"] for each in outputs)
        right = sum(judge(x).matches(**looks(s), motion=s.motion) for x, s in zip(clips, scenes, strict=True))
        level = statistics.median(map(psnr, clips, dense))
        print(f"{name:12} {keys!s:32} skipped {skipped:4.0%}, median PSNR {level:4.1f} dB, {right} right", flush=True)


if __name__ == "__main__":
    {"speed": speed, "quality": quality}[sys.argv[1]]()
