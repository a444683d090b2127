"""Rounding on the GPU. K and V are rounded once per call; Q's tile is rounded inside the attention kernel."""

import triton
import triton.language as tl

from visualgen.kernels import arithmetic

INT8_LARGEST = tl.constexpr(arithmetic.LARGEST_CODE["int8"])
FP8_LARGEST = tl.constexpr(arithmetic.LARGEST_CODE["fp8"])
LEAST_AMAX = tl.constexpr(arithmetic.LEAST_AMAX)
ROUNDER = tl.constexpr(12582912.0)  # adding 1.5 x 2^23 pushes the fraction out of a float32


@triton.jit
def span_of(tile: tl.tensor, starts: tl.tensor, tokens: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """A tile's first token, and the token from which its rows are padding."""
    if starts is None:
        first, end = tile * TILE, tokens
    else:
        first, end = tl.load(starts + tile).to(tl.int32), tl.load(starts + tile + 1).to(tl.int32)
    return first, end


@triton.jit
def load_tile(
    x: tl.tensor, strides: tl.tuple, b: tl.tensor, h: tl.tensor, rows: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Rows of one head as float32, and zero where not `inside`."""
    channels = tl.arange(0, inside.shape[1])
    head = x + b.to(tl.int64) * strides[0] + h.to(tl.int64) * strides[1]
    places = head + rows.to(tl.int64)[:, None] * strides[2] + channels.to(tl.int64)[None, :] * strides[3]
    return tl.load(places, inside, other=0.0).to(tl.float32)


@triton.jit
def group_amax(x: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """For each row, the largest magnitude in its group. `GROUPS` is an `arithmetic.Groups`."""
    REPEATS: tl.constexpr = GROUPS[0]
    COUNT: tl.constexpr = GROUPS[1]
    RUN: tl.constexpr = GROUPS[2]
    rows = tl.reshape(tl.max(tl.abs(x), 1), x.shape[0] // (REPEATS * COUNT * RUN), REPEATS, COUNT, RUN)
    shared = tl.max(tl.max(rows, 3, keep_dims=True), 1, keep_dims=True)
    return tl.reshape(tl.broadcast_to(shared, rows.shape), x.shape[0])


@triton.jit
def to_mxfp8(x: tl.tensor) -> tl.tuple:
    """e4m3 codes, and the biased exponent of each block's scale."""
    blocks = tl.reshape(x, x.shape[0], x.shape[1] // 32, 32)
    bits = tl.max(tl.abs(blocks), 2).to(tl.int32, bitcast=True)
    # ceil(log2(amax / 448)): 448 is 1.75 x 2^8, and the addition carries just when the mantissa is over 1.75.
    exponent = tl.maximum(((bits + 0x1FFFFF) >> 23) - 8, 1)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return tl.reshape(blocks * inverse[:, :, None], x.shape).to(tl.float8e4nv), exponent.to(tl.uint8)


@triton.jit
def to_nvfp4(x: tl.tensor, overall: tl.tensor) -> tl.tuple:
    """e2m1 codes, two to a byte, and each block's e4m3 scale."""
    blocks = tl.reshape(x, x.shape[0], x.shape[1] // 16, 16)
    scales = (tl.max(tl.abs(blocks), 2) / (6 * overall)).to(tl.float8e4nv)
    step = scales.to(tl.float32)[:, :, None] * overall
    size = tl.abs(blocks) / tl.where(step > 0, step, float("inf"))
    # The codes 0 to 7 stand for 0, .5, 1, 1.5, 2, 3, 4 and 6: three stretches of even spacing.
    code = tl.where(size < 2, 2 * size, tl.where(size < 4, size + 2, tl.minimum(size / 2 + 4, 7.0)))
    code = ((code + ROUNDER) - ROUNDER).to(tl.uint8) | tl.where(blocks < 0, 8, 0).to(tl.uint8)
    even, odd = tl.split(tl.reshape(code, x.shape[0], x.shape[1] // 2, 2))
    return even | (odd << 4), scales


@triton.jit
def tensor_scale(amax: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The float32 scale over a whole tensor. Formats that have none still pass on NaN and infinity."""
    if FORMAT == "fp8":
        scale = amax / FP8_LARGEST
    elif FORMAT == "nvfp4":
        scale = amax / (6 * FP8_LARGEST)
    else:
        scale = 1 + amax * 0
    return scale


@triton.jit
def quantize_qk(x: tl.tensor, amax: tl.tensor, FORMAT: tl.constexpr, GROUPS: tl.constexpr) -> tl.tuple:
    """A tile's codes, its scales within rows, and each row's float32 scale. `amax` is the whole tensor's."""
    if GROUPS is None:
        scales = tl.zeros([x.shape[0]], tl.float32) + tensor_scale(amax, FORMAT)
    else:
        poison = tl.sum(x * 0, 1)  # integer codes and tl.max both drop NaN, so the scale carries it
        largest = tl.maximum(group_amax(x, GROUPS), LEAST_AMAX)
        scales = largest / (INT8_LARGEST if FORMAT == "int8" else FP8_LARGEST) + poison
    block_scales = 0
    if FORMAT == "bf16":
        codes = x.to(tl.bfloat16)
    elif FORMAT == "int8":
        codes = ((x / scales[:, None] + ROUNDER) - ROUNDER).to(tl.int8)
    elif FORMAT == "fp8":
        codes = (x / scales[:, None]).to(tl.float8e4nv)
    elif FORMAT == "mxfp8":
        codes, block_scales = to_mxfp8(x)
    else:
        codes, block_scales = to_nvfp4(x, tensor_scale(amax, FORMAT))
    return codes, block_scales, scales


@triton.jit
def store_rows(target: tl.tensor, first_row: tl.tensor, tile: tl.tensor) -> None:
    rows = first_row + tl.arange(0, tile.shape[0])
    tl.store(target + rows[:, None] * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :], tile)


@triton.jit(do_not_specialize=["keys"])
def quantize_key_values(
    k: tl.tensor,
    k_strides: tl.tuple,
    v: tl.tensor,
    v_strides: tl.tuple,
    centre: tl.tensor,  # (batch, KV heads, DIM)
    balance: tl.tensor,  # (KV heads, DIM)
    k_amax: tl.tensor,
    v_scales: tl.tensor,  # (KV heads, DIM)
    k_codes: tl.tensor,
    k_block_scales: tl.tensor,
    k_scales: tl.tensor,
    v_codes: tl.tensor,
    key_starts: tl.tensor,  # of each tile, if they are not all full
    keys: tl.int32,
    dim: tl.constexpr,
    value_dim: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """One tile of one KV head. The codes are padded with zeros to whole tiles, so reading them needs no mask."""
    tile, h, b = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    head = b * tl.num_programs(1) + h
    place = head.to(tl.int64) * tl.num_programs(0) + tile
    first, end = span_of(tile, key_starts, keys, TILE)
    rows, channels = first + tl.arange(0, TILE), tl.arange(0, DIM)

    inside = (rows < end)[:, None] & (channels < dim)[None, :]
    x = load_tile(k, k_strides, b, h, rows, inside) - tl.load(centre + head * DIM + channels)[None, :]
    x = tl.where(inside, x * tl.load(balance + h * DIM + channels)[None, :], 0.0)
    codes, block_scales, scales = quantize_qk(x, tl.load(k_amax), FORMAT, GROUPS)
    store_rows(k_codes, place * TILE, codes)
    if k_scales is not None:
        tl.store(k_scales + place * TILE + tl.arange(0, TILE), scales)
    if k_block_scales is not None:
        store_rows(k_block_scales, place * TILE, block_scales)

    x = load_tile(v, v_strides, b, h, rows, (rows < end)[:, None] & (channels < value_dim)[None, :])
    x = x / tl.load(v_scales + h * DIM + channels)[None, :]
    # 8-bit tensor cores want the summed axis contiguous, so each tile of V is stored transposed.
    store_rows(v_codes, place * DIM, tl.trans(x.to(v_codes.dtype.element_ty)))
