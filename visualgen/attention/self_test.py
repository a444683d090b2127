"""Before a kernel makes any clip, it must agree with dense attention on this device and in the model's layout."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from visualgen.attention.select import Kernel
from visualgen.checkpoint.family import Heads
from visualgen.errors import ConfigError
from visualgen.kernels.dense import dense_attention
from visualgen.kernels.inputs import Blocks, cut
from visualgen.kernels.measure import AttentionShape, Error, draw, exact_attention, find_error, most_error

log = logging.getLogger(__name__)

# Neither length fills its last tile, and as in Cosmos3, the keys are the queries and a prompt.
QUERIES, KEYS = 333, 359
MOST_LSE_ERROR = 0.02  # of dense attention. The rows' own log-sum-exps differ by about 0.1


def on_ragged_blocks(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, algorithm: str) -> tuple[Tensor, Tensor]:
    """Two pairs of blocks in every three, by the algorithm's variant of the kernel and by the reference."""
    tile = kernel.how.key_tile if kernel.how and algorithm == "skip_softmax" else 64
    rows = cut(QUERIES, 50)
    columns = [30, *cut(KEYS - 30, tile)]  # a GPU takes full tiles by another path than the first and the last
    pattern = (torch.arange(len(rows))[:, None] + torch.arange(len(columns))) % 3 > 0
    blocks = Blocks(rows, columns, pattern.to(q.device).expand(*q.shape[:2], -1, -1).contiguous())
    if algorithm == "sol_attn":
        bias = torch.linspace(-2, 2, columns[-1], device=q.device).expand(*blocks.computed.shape[:3], -1)
        blocks = replace(blocks, tail_bias=bias.contiguous())
    if algorithm == "skip_softmax":
        blocks = replace(blocks, skip_below=1e-6)
    got = (kernel.in_blocks or kernel.run)(q, k, v, blocks=blocks)
    return got, dense_attention(q.double(), k.double(), v.double(), blocks=blocks)


def check_lse(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Raise if the log-sum-exp, by which ring and 2D attention merge their parts, is not float64's."""
    _, got = kernel.run(q, k, v, return_lse=True)
    _, wanted = dense_attention(q.double(), k.double(), v.double(), return_lse=True)
    distance = float((got - wanted).abs().max())
    if not distance <= MOST_LSE_ERROR:
        raise ValueError(f"its log-sum-exp is out by {distance:.3f}, and the limit is {MOST_LSE_ERROR}")


def self_test(kernel: Kernel, heads: Heads, device: str, dtype: torch.dtype, sparse: str | None = None) -> Error:
    q, k, v = draw("gaussian", AttentionShape(QUERIES, KEYS, *heads), device, dtype)
    k, v = k.contiguous(), v.contiguous()  # as the model leaves them, when it puts the prompt in front
    where = f"{heads.queries} heads and {heads.key_values} KV heads of size {heads.size}, {dtype} on {device}"
    try:
        with torch.no_grad():
            error = find_error(kernel.run(q, k, v), exact_attention(q, k, v))
            if kernel.how is None:  # cuDNN's comes from another entry point than its plain result
                check_lse(kernel, q, k, v)
            if sparse and error.relative_l1 <= most_error(kernel.how):
                error = find_error(*on_ragged_blocks(kernel, q, k, v, sparse))
    except Exception as cause:  # Triton's compiler has errors of its own
        raise ConfigError(f"the attention kernel {kernel.name} failed its self-test ({where}): {cause}") from cause
    if not error.relative_l1 <= most_error(kernel.how):
        raise ConfigError(
            f"the attention kernel {kernel.name} failed its self-test ({where}): against dense attention it has "
            f"{error}, and the limit is {most_error(kernel.how):.0%}. Remove attention_config to run dense"
        )
    log.info("Self-test of %s against dense attention: %s", kernel.name, error)
    return error
