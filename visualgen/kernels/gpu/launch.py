"""Gathers the few statistics that span a whole tensor, then launches the two Triton kernels."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from visualgen.kernels.arithmetic import (
    KEY_TILE,
    LEAST_AMAX,
    LEAST_TENSOR_AMAX,
    LONG_KEY_TILE,
    MAX_HEAD_SIZE,
    THREAD_KEYS,
    Arithmetic,
)
from visualgen.kernels.formats import E4M3_MAX, MX_BLOCK, NV_BLOCK
from visualgen.kernels.gpu.flash import attend_tile, quantize_key_values
from visualgen.kernels.inputs import Blocks, as_bias, check_inputs, empty_results, refuse_gradients, starts_of
from visualgen.kernels.reference import balance_for

FP8 = torch.float8_e4m3fn
# The dtype in which each format is stored.
CODES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.int8,
    "fp8": FP8,
    "mxfp8": FP8,
    "nvfp4": torch.uint8,
}
# For the formats that have them: how many values share a scale, and its dtype.
BLOCK_SCALES = {"mxfp8": (MX_BLOCK, torch.uint8), "nvfp4": (NV_BLOCK, FP8)}


class Statistics(NamedTuple):
    centre: Tensor  # (batch, KV heads, channels)
    balance: Tensor  # (KV heads, channels)
    q_amax: Tensor  # of the whole tensor, after centring and balancing
    k_amax: Tensor
    v_scales: Tensor  # (KV heads, channels)


class Tiling(NamedTuple):
    """The shape of one program's work."""

    queries: int
    keys: int
    warps: int  # each takes 16 queries. Warps beyond that repeat the others' scores, and share only P times V
    stages: int = 3  # tiles of keys in flight


def amax(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    return torch.linalg.vector_norm(x, math.inf, dims).float()  # unlike abs().amax(), it makes no copy


def find_statistics(q: Tensor, k: Tensor, v: Tensor, how: Arithmetic, width: int) -> Statistics:
    """Measure what a kernel cannot see from one tile. Channels are padded to `width`."""
    batch, heads, _, dim = k.shape
    centre = k.mean(2, dtype=torch.float32) if how.smooth_k else k.new_zeros(batch, heads, dim, dtype=torch.float32)
    balance = torch.ones_like(centre[0])
    # These two are unused where groups of tokens have scales of their own.
    q_amax = balance[0, 0]
    k_amax = q_amax
    if not how.q_block and how.qk != "bf16":
        q_channels = amax(q.unflatten(1, (heads, -1)), (0, 2, 3))
        low, high = k.aminmax(dim=2)
        if how.balance:
            balance = balance_for(q_channels, high.maximum(-low).amax(0).float())
        q_amax = (q_channels / balance).amax().clamp(min=LEAST_TENSOR_AMAX)
        k_amax = ((high - centre).maximum(centre - low) * balance).amax().clamp(min=LEAST_TENSOR_AMAX)
    v_amax = amax(v, (0, 2)).clamp(min=LEAST_AMAX)
    if not how.v_block:
        v_amax = v_amax.amax().expand_as(v_amax)
    v_scales = v_amax / E4M3_MAX

    def padded(x: Tensor) -> Tensor:
        return F.pad(x, (0, width - x.shape[-1]), value=1).contiguous()

    return Statistics(padded(centre), padded(balance), q_amax, k_amax, padded(v_scales))


def sparse_arguments(blocks: Blocks | None, device: torch.device) -> dict[str, Any]:
    """Turn `blocks` into the attention kernel's arguments."""
    if blocks is None:
        tensors = dict.fromkeys(("query_starts", "key_starts", "chosen", "computed", "tail_bias"))
        return tensors | {"tail_keys": 0, "least_gap": 0.0, "exempt": 0, "VOTING": False}
    # A list without gaps lets the kernel fetch the next tile while it works on this one.
    order = (~blocks.computed).to(torch.uint8).argsort(dim=3, stable=True)
    tail = blocks.tail_bias
    return {
        "query_starts": starts_of(blocks.query_sizes, device),
        "key_starts": starts_of(blocks.key_sizes, device),
        "chosen": torch.cat([blocks.computed.sum(3, keepdim=True), order], dim=3).int(),
        "computed": blocks.computed,
        "tail_bias": None if tail is None else tail.contiguous(),
        "tail_keys": 0 if tail is None else tail.shape[3],
        "least_gap": math.log2(blocks.skip_below) if blocks.skip_below else 0.0,
        "VOTING": blocks.skip_below > 0,
        "exempt": blocks.exempt,
    }


def choose_tiling(how: Arithmetic, biased: bool, is_causal: bool, blocks: Blocks | None) -> Tiling:
    """Choose the shape of a program's work. In sparse attention, each block takes one tile."""
    if blocks is None:
        if how.key_tile == LONG_KEY_TILE and not (biased or is_causal):
            # With two stages, a tile is awaited as soon as it is asked for. But three of bf16 keys would fill the SM.
            return Tiling(64, how.key_tile, warps=4, stages=2 if how.qk == "bf16" else 3)
        _, k_groups = how.token_groups
        if biased and k_groups:  # at 128 queries, a bias beside the keys' scales would spill registers
            return Tiling(64, how.short_key_tile, warps=8)
        return Tiling(128, how.short_key_tile, warps=8)
    queries = max(blocks.query_sizes)
    keys = max(blocks.key_sizes)
    if keys > KEY_TILE:
        raise ValueError(f"this kernel takes blocks of up to {KEY_TILE} keys (got {keys})")
    key_tile = how.short_key_tile if keys <= how.short_key_tile else KEY_TILE
    # Of the GPUs with block scales, sm_100 is the one with 64 keys to a tile. Its product needs 128 rows.
    if queries > 64 or (how.qk in BLOCK_SCALES and how.key_tile == KEY_TILE):
        return Tiling(128, key_tile, warps=8)
    return Tiling(64, key_tile, warps=4)


def register_limit(how: Arithmetic, tiling: Tiling) -> int | None:
    """Return a limit for the two variants in which ptxas, left to itself, overreaches and spills."""
    wide_values = how.v == "fp16" and tiling.warps == 8  # on sm_80
    block_scales = how.qk == "mxfp8" and tiling.warps == 4  # on sm_120
    return 232 if wide_values or block_scales else None


def empty_key_values(k: Tensor, how: Arithmetic, padded_keys: int, width: int) -> dict[str, Tensor | None]:
    """Allocate what the first kernel writes and the second reads, by the names of their arguments."""
    batch, kv_heads, _, _ = k.shape

    def per_key(count: int, dtype: torch.dtype) -> Tensor:
        return k.new_empty(batch * kv_heads * padded_keys * count, dtype=dtype)

    _, k_groups = how.token_groups
    block_scales = None
    if how.qk in BLOCK_SCALES:
        block, dtype = BLOCK_SCALES[how.qk]
        block_scales = per_key(width // block, dtype)
    return {
        "k_codes": per_key(width // 2 if how.qk == "nvfp4" else width, CODES[how.qk]),
        "k_block_scales": block_scales,
        "k_scales": per_key(1, torch.float32) if k_groups else None,
        "v_codes": per_key(width, CODES[how.v]),
    }


def describe_tiles(codes: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """Describe codes to sm_90's copy engine (TMA), which then fetches whole tiles with no work for the threads."""
    return TensorDescriptor.from_tensor(codes.view(-1, columns), [rows, columns])


def launch_kernels(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    how: Arithmetic,
    bias: Tensor | None,
    is_causal: bool,
    scale: float,
    blocks: Blocks | None,
) -> tuple[Tensor, Tensor]:
    """Round K and V with one kernel, and attend with the other. Return the output and the log-sum-exp."""
    out, lse = empty_results(q, v)
    batch, heads, queries, dim = q.shape
    _, kv_heads, keys, value_dim = v.shape
    width = 64 if max(dim, value_dim) <= 64 else 128
    q_groups, k_groups = how.token_groups
    tiling = choose_tiling(how, bias is not None, is_causal, blocks)
    query_tiles = len(blocks.query_sizes) if blocks else triton.cdiv(queries, tiling.queries)
    key_tiles = len(blocks.key_sizes) if blocks else triton.cdiv(keys, tiling.keys)
    stats = find_statistics(q, k, v, how, width)
    sparse = sparse_arguments(blocks, q.device)
    shared: dict[str, Any] = {  # the arguments that both kernels take
        "centre": stats.centre,
        "balance": stats.balance,
        "k_amax": stats.k_amax,
        "v_scales": stats.v_scales,
        "key_starts": sparse.pop("key_starts"),
        "keys": keys,
        "dim": dim,
        "value_dim": value_dim,
        "FORMAT": how.qk,
        "TILE": tiling.keys,
        "DIM": width,
        "REORDER": how.hopper_layout,
        "enable_fp_fusion": True,
        **empty_key_values(k, how, key_tiles * tiling.keys, width),
    }
    quantize_key_values[key_tiles, kv_heads, batch](
        k, k.stride(), v, v.stride(), GROUPS=tuple(k_groups) if k_groups else None, num_warps=8, **shared
    )
    if how.hopper_layout and tiling.keys == LONG_KEY_TILE:  # on an H100, shorter tiles gained nothing by it
        shared["k_codes"] = describe_tiles(shared["k_codes"], tiling.keys, width)
        shared["v_codes"] = describe_tiles(shared["v_codes"], width, tiling.keys)
    attend_tile[query_tiles, heads, batch](
        q,
        q.stride(),
        q_amax=stats.q_amax,
        bias=bias,
        bias_strides=None if bias is None else bias.stride(),
        result=out,
        result_strides=out.stride(),
        lse=lse,
        tiles=key_tiles,
        queries=queries,
        scale=scale,
        group=heads // kv_heads,
        CAUSAL=is_causal,
        LIFT=math.log2(how.p_gain),
        LAG=how.peak_lag,
        QUERY_TILE=tiling.queries,
        GROUPS=tuple(q_groups) if q_groups else None,
        THREAD_GROUPS=tuple(THREAD_KEYS) if how.hopper_layout and k_groups == THREAD_KEYS else None,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=register_limit(how, tiling),
        **sparse,
        **shared,
    )
    return out, lse


def triton_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    how: Arithmetic,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    blocks: Blocks | None = None,
) -> Any:
    """Compute `reference.emulated_attention` on tensor cores. `arithmetic.native` says which `how` a GPU can run."""
    check_inputs(q, k, v, MAX_HEAD_SIZE)
    refuse_gradients(q, k, v)
    bias = as_bias(attn_mask, q, k)
    if not q.numel():
        out, lse = empty_results(q, v)
        return (out, lse) if return_lse else out
    if scale is None:
        scale = q.shape[3] ** -0.5
    with torch.cuda.device_of(q):
        out, lse = launch_kernels(q, k, v, how, bias, is_causal, float(scale), blocks)
    return (out, lse) if return_lse else out
