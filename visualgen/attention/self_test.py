"""Before a kernel makes any clip, it must agree with dense attention on this device and in the model's layout."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from visualgen.attention.dispatch import run_kernel
from visualgen.checkpoint.family import Heads
from visualgen.errors import ConfigError
from visualgen.execution.kernels import AttentionKernel, sdpa_in_place_of
from visualgen.kernels.dense import dense_attention
from visualgen.kernels.inputs import Blocks, cut
from visualgen.kernels.measure import AttentionShape, Error, draw, exact_attention, find_error, most_error
from visualgen.kernels.vendors import unsupported_feature

log = logging.getLogger(__name__)

# Neither length fills its last tile, and as in Cosmos3, the keys are the queries and a prompt.
QUERIES = 333
KEYS = 359
MOST_LSE_ERROR = 0.02  # the rows' own log-sum-exps differ by about 0.1


def error_on_ragged_blocks(kernel: AttentionKernel, q: Tensor, k: Tensor, v: Tensor, method: str) -> Error:
    """Compute two pairs of blocks in every three, as that sparse method would, and compare with float64."""
    tile = kernel.recipe.short_key_tile if kernel.recipe and method == "skip_softmax" else 64
    rows = cut(QUERIES, 50)
    columns = [30, *cut(KEYS - 30, tile)]  # a GPU takes full tiles by another path than the first and the last
    pattern = (torch.arange(len(rows))[:, None] + torch.arange(len(columns))) % 3 > 0
    blocks = Blocks(rows, columns, pattern.to(q.device).expand(*q.shape[:2], -1, -1).contiguous())
    if method == "sol_attn":
        bias = torch.linspace(-2, 2, columns[-1], device=q.device).expand(*blocks.computed.shape[:3], -1)
        blocks = replace(blocks, tail_bias=bias.contiguous())
    if method == "skip_softmax":
        blocks = replace(blocks, skip_below=1e-6)
    got = run_kernel(kernel, q, k, v, blocks=blocks)
    return find_error(got, dense_attention(q.double(), k.double(), v.double(), blocks=blocks))


def check_lse(kernel: AttentionKernel, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Raise if the log-sum-exp, by which ring and 2D attention merge their parts, is not float64's."""
    _, got = run_kernel(kernel, q, k, v, return_lse=True)
    _, wanted = dense_attention(q.double(), k.double(), v.double(), return_lse=True)
    distance = float((got - wanted).abs().max())
    if not distance <= MOST_LSE_ERROR:
        raise ValueError(f"its log-sum-exp is out by {distance:.3f}, and the limit is {MOST_LSE_ERROR}")


def check_vendor(kernel: AttentionKernel, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Raise if a package would leave the test to SDPA, or changes its inputs: a prompt's K and V serve every step."""
    if feature := unsupported_feature(kernel.name, q, k, v):
        raise ValueError(f"it cannot take {feature}")
    copies = [x.clone() for x in (q, k, v)]
    run_kernel(kernel, *copies)
    if not all(map(torch.equal, copies, (q, k, v))):
        raise ValueError("it changes its inputs")


def self_test(
    kernel: AttentionKernel, heads: Heads, device: str, dtype: torch.dtype, sparse_method: str | None = None
) -> Error:
    """Measure a kernel's error on random tensors, and raise ConfigError if it is more than its recipe explains."""
    q, k, v = draw("gaussian", AttentionShape(QUERIES, KEYS, *heads), device, dtype)
    k = k.contiguous()  # as the model leaves them, when it puts the prompt in front
    v = v.contiguous()
    limit = most_error(kernel.recipe)
    is_vendors = kernel.implementation == "vendor"
    where = f"{heads.queries} heads and {heads.key_values} KV heads of size {heads.size}, {dtype} on {device}"
    failed = f"the attention kernel {kernel.name} failed its self-test ({where})"
    try:
        with torch.no_grad():
            if is_vendors:
                check_vendor(kernel, q, k, v)
            error = find_error(run_kernel(kernel, q, k, v), exact_attention(q, k, v))
            if kernel.recipe is None or is_vendors:  # theirs comes by another path than the plain result
                check_lse(kernel, q, k, v)
            if sparse_method and error.relative_l1 <= limit:
                error = error_on_ragged_blocks(kernel, q, k, v, sparse_method)
    except Exception as cause:  # Triton's compiler and the vendors' packages have errors of their own
        raise ConfigError(f"{failed}: {str(cause) or type(cause).__name__}") from cause
    if not error.relative_l1 <= limit:
        advice = "" if is_vendors else ". Remove attention_config to run dense"
        raise ConfigError(f"{failed}: against dense attention it has {error}, and the limit is {limit:.0%}{advice}")
    log.info("Self-test of %s against dense attention: %s", kernel.name, error)
    return error


def verified_kernel(
    kernel: AttentionKernel, heads: Heads, device: str, dtype: torch.dtype, sparse_method: str | None = None
) -> AttentionKernel:
    """Return a kernel that has passed `self_test`. SDPA replaces a vendor's that fails; any other failure raises."""
    try:
        self_test(kernel, heads, device, dtype, sparse_method)
    except ConfigError as error:
        if kernel.implementation != "vendor":
            raise
        return sdpa_in_place_of(kernel.name, str(error).replace(f"the attention kernel {kernel.name}", "it", 1))
    return kernel
