"""Flash attention on quantized K and V, in two Triton kernels that share their rounding and their layout of tiles.

`quantize_key_values` rounds K and V, once for each call. In `attend_tile`, each program then rounds one tile of one
head's queries, and takes it through the keys. Throughout, `b` is an index into the batch, and `h` one into the heads.
"""

import triton
import triton.language as tl

from visualgen.kernels import arithmetic

INT8_LARGEST = tl.constexpr(arithmetic.LARGEST_CODE["int8"])
FP8_LARGEST = tl.constexpr(arithmetic.LARGEST_CODE["fp8"])
LEAST_AMAX = tl.constexpr(arithmetic.LEAST_AMAX)
ROUNDER = tl.constexpr(12582912.0)  # adding 1.5 x 2^23 pushes the fraction out of a float32
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3e38)
LEAST_UNIT = tl.constexpr(1e-30)


@triton.jit
def span_of(tile: tl.tensor, starts: tl.tensor, tokens: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Return a tile's first token, and the token from which its rows are padding."""
    if starts is None:
        first = tile * TILE
        end = tokens
    else:
        first = tl.load(starts + tile).to(tl.int32)
        end = tl.load(starts + tile + 1).to(tl.int32)
    return first, end


@triton.jit
def load_tile(
    x: tl.tensor, strides: tl.tuple, b: tl.tensor, h: tl.tensor, rows: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Load rows of one head as float32, with zeros where not `inside`."""
    channels = tl.arange(0, inside.shape[1])
    head = x + b.to(tl.int64) * strides[0] + h.to(tl.int64) * strides[1]
    places = head + rows.to(tl.int64)[:, None] * strides[2] + channels.to(tl.int64)[None, :] * strides[3]
    return tl.load(places, inside, other=0.0).to(tl.float32)


@triton.jit
def group_amax(x: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """Return, for each row, the largest magnitude in its group. `GROUPS` is an `arithmetic.Groups`."""
    REPEATS: tl.constexpr = GROUPS[0]
    COUNT: tl.constexpr = GROUPS[1]
    RUN: tl.constexpr = GROUPS[2]
    rows = tl.reshape(tl.max(tl.abs(x), 1), x.shape[0] // (REPEATS * COUNT * RUN), REPEATS, COUNT, RUN)
    shared = tl.max(tl.max(rows, 3, keep_dims=True), 1, keep_dims=True)
    return tl.reshape(tl.broadcast_to(shared, rows.shape), x.shape[0])


@triton.jit
def to_mxfp8(x: tl.tensor) -> tl.tuple:
    """Return e4m3 codes, and the biased exponent of each block's scale."""
    blocks = tl.reshape(x, x.shape[0], x.shape[1] // 32, 32)
    bits = tl.max(tl.abs(blocks), 2).to(tl.int32, bitcast=True)
    # ceil(log2(amax / 448)): 448 is 1.75 x 2^8, and the addition carries just when the mantissa is over 1.75.
    exponent = tl.maximum(((bits + 0x1FFFFF) >> 23) - 8, 1)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return tl.reshape(blocks * inverse[:, :, None], x.shape).to(tl.float8e4nv), exponent.to(tl.uint8)


@triton.jit
def to_nvfp4(x: tl.tensor, overall: tl.tensor) -> tl.tuple:
    """Return e2m1 codes, two to a byte, and each block's e4m3 scale."""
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
    """Return the float32 scale over a whole tensor. Formats that have none still pass on NaN and infinity."""
    if FORMAT == "fp8":
        scale = amax / FP8_LARGEST
    elif FORMAT == "nvfp4":
        scale = amax / (6 * FP8_LARGEST)
    else:
        scale = 1 + amax * 0
    return scale


@triton.jit
def quantize_qk(x: tl.tensor, amax: tl.tensor, FORMAT: tl.constexpr, GROUPS: tl.constexpr) -> tl.tuple:
    """Return a tile's codes, its block scales, and each row's float32 scale. `amax` is the whole tensor's."""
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


@triton.jit
def in_operand_order(x: tl.tensor) -> tl.tensor:
    """Reorder the columns, which are keys, within each 16. Doing so to both P and V leaves their product as it is.

    Of 16 scores, thread t holds 2t, 2t+1, 2t+8 and 2t+9, but must hand an 8-bit product the four from 4t. In this
    order those are the same four, so no thread has to fetch a weight from another.
    """
    split = tl.reshape(x, x.shape[0], x.shape[1] // 16, 2, 4, 2)
    return tl.reshape(tl.permute(split, 0, 1, 3, 2, 4), x.shape)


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
    REORDER: tl.constexpr,  # whether P and V have their keys `in_operand_order`; only if they are FP8
) -> None:
    """Round one tile of one KV head. The codes are padded with zeros to whole tiles, so reading them needs no mask."""
    tile = tl.program_id(0)
    h = tl.program_id(1)
    b = tl.program_id(2)
    head = b * tl.num_programs(1) + h
    place = head.to(tl.int64) * tl.num_programs(0) + tile
    first, end = span_of(tile, key_starts, keys, TILE)
    rows = first + tl.arange(0, TILE)
    channels = tl.arange(0, DIM)

    inside = (rows < end)[:, None] & (channels < dim)[None, :]
    x = load_tile(k, k_strides, b, h, rows, inside) - tl.load(centre + head * DIM + channels)[None, :]
    x = tl.where(inside, x * tl.load(balance + h * DIM + channels)[None, :], 0.0)
    codes, block_scales, scales = quantize_qk(x, tl.load(k_amax), FORMAT, GROUPS)
    store_rows(k_codes, place * TILE, codes)
    if k_scales is not None:
        scales += tl.sum(scales * 0, 0)  # one key's scale may be read for its whole group, so each carries any NaN
        tl.store(k_scales + place * TILE + tl.arange(0, TILE), scales)
    if k_block_scales is not None:
        store_rows(k_block_scales, place * TILE, block_scales)

    x = load_tile(v, v_strides, b, h, rows, (rows < end)[:, None] & (channels < value_dim)[None, :])
    x = x / tl.load(v_scales + h * DIM + channels)[None, :]
    # 8-bit tensor cores want the summed axis contiguous, so each tile of V is stored transposed.
    values = tl.trans(x.to(v_codes.dtype.element_ty))
    if REORDER:
        values = in_operand_order(values)
    store_rows(v_codes, place * DIM, values)


@triton.jit
def load_codes(source: tl.tensor, place: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Load the tile of this number. `source` is a pointer, or a descriptor for the GPU's copy engine."""
    if isinstance(source, tl.tensor_descriptor):
        tile = source.load([(place * ROWS).to(tl.int32), 0])
    else:
        corner = source + place * (ROWS * COLUMNS)
        tile = tl.load(corner + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])
    return tile


@triton.jit
def find_scores(
    query: tl.tuple, key: tl.tuple, place: tl.tensor, FORMAT: tl.constexpr, TILE: tl.constexpr, RAW: tl.constexpr
) -> tl.tensor:
    """Return the scores against one tile of keys. They are still to be multiplied by each query's scale.

    `RAW` ones are the tensor cores' own sums, which lack the keys' scales too.
    """
    q_codes, q_block_scales, q_scales = query
    k_codes, k_block_scales, k_scales = key
    WIDTH: tl.constexpr = q_codes.shape[1]
    codes = tl.trans(load_codes(k_codes, place, TILE, WIDTH))
    if FORMAT == "mxfp8" or FORMAT == "nvfp4":
        BLOCKS: tl.constexpr = q_block_scales.shape[1]
        ELEMENT: tl.constexpr = tl.constexpr("e4m3" if FORMAT == "mxfp8" else "e2m1")
        block_scales = load_codes(k_block_scales, place, TILE, BLOCKS)
        # Triton 3.7 fails on sm_100 if it can see that this product starts from zero.
        zeros = tl.broadcast_to(0 * q_scales[:, None], q_codes.shape[0], TILE)
        products = tl.dot_scaled(q_codes, q_block_scales, ELEMENT, codes, block_scales, ELEMENT, zeros)
    else:
        products = tl.dot(q_codes, codes)
    if not RAW:
        products = products.to(tl.float32)
        if k_scales is not None:
            products *= tl.load(k_scales + place * TILE + tl.arange(0, TILE))[None, :]
    return products


@triton.jit
def raise_peak(peak: tl.tensor, highest: tl.tensor, LAG: tl.constexpr) -> tl.tuple:
    """Return each row's new peak, and the factor by which that fades its sums so far."""
    new_peak = tl.where(highest > peak + LAG, highest, peak)
    return new_peak, tl.exp2(peak - new_peak)


@triton.jit
def weigh(scores: tl.tensor, unit: tl.tensor, peak: tl.tensor, LIFT: tl.constexpr, LAG: tl.constexpr) -> tl.tuple:
    """Return a tile's softmax weights, lifted by 2^LIFT, and then what `raise_peak` returns.

    Scores are in powers of two. If there is a `unit`, each row is still to be multiplied by its positive number.
    """
    if unit is None:  # a mask can make the peak so large that LIFT would be lost in its rounding
        peak, fade = raise_peak(peak, tl.max(scores, 1), LAG)
        exponents = (scores - peak[:, None]) + LIFT
    else:
        peak, fade = raise_peak(peak, tl.max(scores, 1) * unit, LAG)
        exponents = scores * unit[:, None] + (LIFT - peak)[:, None]  # one multiply-add for each score
    return tl.exp2(exponents), peak, fade


@triton.jit
def weigh_groups(
    raw: tl.tensor,
    unit: tl.tensor,
    k_scales: tl.tensor,
    peak: tl.tensor,
    LIFT: tl.constexpr,
    LAG: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tuple:
    """Do as `weigh` does for raw scores, where each of the keys' `GROUPS` lies within one thread.

    A group's largest is found before it is scaled, and its scale joins the query's in the one multiply-add.
    """
    REPEATS: tl.constexpr = GROUPS[0]
    COUNT: tl.constexpr = GROUPS[1]
    RUN: tl.constexpr = GROUPS[2]
    ROWS: tl.constexpr = raw.shape[0]
    SPANS: tl.constexpr = raw.shape[1] // (REPEATS * COUNT * RUN)
    by_group = tl.permute(tl.reshape(raw, ROWS, SPANS, REPEATS, COUNT, RUN), 0, 1, 3, 2, 4)
    grouped = tl.reshape(by_group, ROWS, SPANS * COUNT, REPEATS * RUN)
    groups = tl.arange(0, SPANS * COUNT)
    first_keys = groups // COUNT * (REPEATS * COUNT * RUN) + groups % COUNT * RUN
    factors = unit[:, None] * tl.load(k_scales + first_keys)[None, :]
    peak, fade = raise_peak(peak, tl.max(tl.max(grouped, 2).to(tl.float32) * factors, 1), LAG)
    weights = tl.exp2(grouped.to(tl.float32) * factors[:, :, None] + (LIFT - peak)[:, None, None])
    return tl.reshape(tl.permute(tl.reshape(weights, by_group.shape), 0, 1, 3, 2, 4), raw.shape), peak, fade


@triton.jit
def add_values(
    state: tl.tuple, weighed: tl.tuple, v_codes: tl.tensor, place: tl.tensor, REORDER: tl.constexpr
) -> tl.tuple:
    """Take one step of the online softmax, and return the new `state`.

    `out` and `total` both carry the weights' lift, so it cancels in the end.
    """
    out, _, total = state
    weights, peak, fade = weighed
    values = tl.trans(load_codes(v_codes, place, out.shape[1], weights.shape[1]))
    # On sm_90, a narrow head's product would still be running as the next tile begins, which ptxas serializes.
    if values.dtype == tl.float16 and out.shape[1] > 64:
        out = tl.dot(weights.to(tl.float16), values, out * fade[:, None])
    else:
        # FP8 tensor cores keep only some 22 bits of a running sum, which would drift over a long sequence. So each
        # tile's product starts from zero. It is added by fma, as the compiler would fold a plain sum back in.
        fades = tl.broadcast_to(fade[:, None], out.shape)
        codes = weights.to(values.dtype)
        if REORDER:
            codes = in_operand_order(codes)
        out = tl.fma(out, fades, tl.dot(codes, values))
    return out, peak, total * fade + tl.sum(weights, 1)


@triton.jit
def hide_scores(
    scores: tl.tensor, first: tl.tensor, end: tl.tensor, masks: tl.tuple, CAUSAL: tl.constexpr
) -> tl.tensor:
    """Apply the masks to a tile whose keys run from `first`, and are padding from `end`."""
    bias, bias_strides, b, h, rows, queries = masks
    columns = first + tl.arange(0, scores.shape[1])
    seen = (columns < end)[None, :]
    if CAUSAL:
        seen = seen & (columns[None, :] <= rows[:, None])
    if bias is not None:
        corner = bias + tl.cast(first, tl.int64) * bias_strides[3]
        added = load_tile(corner, bias_strides, b, h, rows, seen & (rows < queries)[:, None])
        # A finite bias must stay finite, so that a row of float32's lowest value is even, as in SDPA.
        scores += tl.where((added < LOWEST / 2) & (added > float("-inf")), LOWEST / 2, added) * LOG2_E
    return tl.where(seen, scores, float("-inf"))


@triton.jit(do_not_specialize=["tail_keys", "exempt", "tiles", "keys"])  # a new prompt must not compile it again
def attend_tile(
    q: tl.tensor,
    q_strides: tl.tuple,
    centre: tl.tensor,
    balance: tl.tensor,
    q_amax: tl.tensor,
    k_amax: tl.tensor,
    k_codes: tl.tensor,
    k_block_scales: tl.tensor,
    k_scales: tl.tensor,
    v_codes: tl.tensor,
    v_scales: tl.tensor,
    bias: tl.tensor,
    bias_strides: tl.tuple,
    result: tl.tensor,
    result_strides: tl.tuple,
    lse: tl.tensor,
    query_starts: tl.tensor,  # from here to `exempt`, a `Blocks`; for dense attention, None or zero
    key_starts: tl.tensor,
    chosen: tl.tensor,  # for each head and tile of queries: how many tiles of keys to visit, and then which
    computed: tl.tensor,
    tail_bias: tl.tensor,
    tail_keys: tl.int32,
    least_gap: tl.float32,
    exempt: tl.int32,
    tiles: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    scale: tl.float32,
    group: tl.constexpr,  # query heads to a KV head
    dim: tl.constexpr,
    value_dim: tl.constexpr,
    CAUSAL: tl.constexpr,
    VOTING: tl.constexpr,
    LIFT: tl.constexpr,
    LAG: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUPS: tl.constexpr,
    THREAD_GROUPS: tl.constexpr,  # the keys' groups, if each lies within one thread; otherwise None
    TILE: tl.constexpr,
    DIM: tl.constexpr,
    REORDER: tl.constexpr,  # whether P and V have their keys `in_operand_order`
) -> None:
    """Take one tile of one head's queries through all the keys, or through the `chosen` tiles of them.

    It is one long function because its registers were tuned as a whole: several variants only just avoid spilling.
    """
    h = tl.program_id(1).to(tl.int64)
    b = tl.program_id(2).to(tl.int64)
    first, end = span_of(tl.program_id(0), query_starts, queries, QUERY_TILE)
    head = b * tl.num_programs(1) + h
    rows = first + tl.arange(0, QUERY_TILE)
    channels = tl.arange(0, DIM)

    x = load_tile(q, q_strides, b, h, rows, (rows < end)[:, None] & (channels < dim)[None, :])
    # Centring K takes this from every score of a row, so the log-sum-exp gets it back.
    shift = scale * tl.sum(x * tl.load(centre + head // group * DIM + channels)[None, :], 1)
    x = tl.where(scale < 0, -x, x) / tl.load(balance + h // group * DIM + channels)[None, :]
    q_codes, q_block_scales, q_scales = quantize_qk(x, tl.load(q_amax), FORMAT, GROUPS)
    query = (q_codes, q_block_scales, q_scales)
    key = (k_codes, k_block_scales, k_scales)
    # What turns a row's products of codes into scores, in powers of two.
    unit = q_scales * (tl.abs(scale) * LOG2_E)
    if k_scales is None:
        unit *= tensor_scale(tl.load(k_amax), FORMAT)

    if chosen is None:  # the same count; told so, the compiler sees that the edge is short, and spills nothing
        tiles = tl.cdiv(keys, TILE)
    start = head // group * tiles
    masks = (bias, bias_strides, b, h, rows, end)
    zeros = tl.zeros([QUERY_TILE], tl.float32)
    state = (tl.zeros([QUERY_TILE, DIM], tl.float32), zeros + LOWEST, zeros)  # out, peak and total
    if chosen is None:
        # Leading tiles in which every query sees every key need no comparisons. The rest are the edge.
        plain = keys // TILE if bias is None else 0
        if CAUSAL:
            tiles = tl.minimum(tiles, tl.cdiv(first + QUERY_TILE, TILE))
            plain = tl.minimum(plain, first // TILE)
        # On sm_90, ptxas serializes 16-bit products in a loop that may not run. Other formats spill if they test that.
        # With REORDER, V is FP8, and may come as a descriptor, which has no `element_ty`.
        WIDE: tl.constexpr = FORMAT == "bf16" and not REORDER and v_codes.dtype.element_ty == tl.float16
        if not WIDE or plain > 0:
            for tile in range(plain):
                place = start + tile
                scores = find_scores(query, key, place, FORMAT, TILE, RAW=THREAD_GROUPS is not None)
                if THREAD_GROUPS is None:
                    weighed = weigh(scores, unit, state[1], LIFT, LAG)
                else:
                    weighed = weigh_groups(scores, unit, k_scales + place * TILE, state[1], LIFT, LAG, THREAD_GROUPS)
                state = add_values(state, weighed, v_codes, place, REORDER)
        for tile in tl.range(plain, tiles, num_stages=1, disable_licm=True):  # hoisting from here only costs registers
            scores = find_scores(query, key, start + tile, FORMAT, TILE, RAW=False) * unit[:, None]
            scores = hide_scores(scores, tile * TILE, keys, masks, CAUSAL)
            state = add_values(state, weigh(scores, None, state[1], LIFT, LAG), v_codes, start + tile, REORDER)
    else:
        row = head * tl.num_programs(0) + tl.program_id(0)
        chosen += row * (1 + tiles)
        # With these, every tile is masked. The vote's registers leave sm_120 none for a second path.
        MASKED: tl.constexpr = CAUSAL or VOTING or bias is not None
        RAW: tl.constexpr = THREAD_GROUPS is not None and not MASKED
        unit = tl.where(unit < LEAST_UNIT, LEAST_UNIT, unit)  # zero times a hidden score would be NaN
        for visit in tl.range(tl.load(chosen), disable_licm=True):
            tile = tl.load(chosen + 1 + visit)
            first_key, end_key = span_of(tile, key_starts, keys, TILE)
            place = start + tile
            scores = find_scores(query, key, place, FORMAT, TILE, RAW).to(tl.float32)
            if MASKED:
                scores *= unit[:, None]
            # Otherwise only a ragged tile or one of the tail is, and `unit` waits for the softmax's multiply-add.
            if MASKED or (end_key - first_key < TILE) | (end_key > keys - tail_keys):
                if tail_bias is not None:
                    places = first_key - (keys - tail_keys) + tl.arange(0, TILE)
                    inside = (places >= 0) & (places < tail_keys)
                    added = tl.load(tail_bias + row * tail_keys + places, inside, other=0.0)[None, :] * LOG2_E
                    if RAW:
                        added /= tl.load(k_scales + place * TILE + tl.arange(0, TILE))[None, :]
                    scores += added if MASKED else added * (1 / unit)[:, None]
                scores = hide_scores(scores, first_key, end_key, masks, CAUSAL)
            faint = False
            if VOTING:  # the tile is dropped if every query finds it faint beside its peak so far
                votes = (tl.max(scores, 1) - state[1] < least_gap) | (rows >= end)
                # As a column: on sm_100, Triton 3.7 fails to reduce the scores all the way to a scalar.
                faint = (tl.min(votes.to(tl.int32)[:, None], 0).item() == 1) & (tile >= exempt)
            if faint:
                tl.store(computed + row * tiles + tile, False)
            else:
                if RAW:
                    weighed = weigh_groups(scores, unit, k_scales + place * TILE, state[1], LIFT, LAG, THREAD_GROUPS)
                else:
                    weighed = weigh(scores, None if MASKED else unit, state[1], LIFT, LAG)
                state = add_values(state, weighed, v_codes, place, REORDER)

    out, peak, total = state
    out = out / tl.where(total == 0, 1.0, total)[:, None] * tl.load(v_scales + h // group * DIM + channels)[None, :]
    places = result + b * result_strides[0] + h * result_strides[1] + rows.to(tl.int64)[:, None] * result_strides[2]
    tl.store(places + channels[None, :], out, (rows < end)[:, None] & (channels < value_dim)[None, :])
    tl.store(lse + head * queries + rows, (peak + tl.log2(total) - LIFT) / LOG2_E + shift, rows < end)
