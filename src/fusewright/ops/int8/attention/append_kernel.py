"""Writes new keys and values into a cache in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.int8.kernels.rounding import quantize, scale_of
from fusewright.ops.kernel_math import peak_bits
from fusewright.runtime.launch import Kernel, ceil_div, next_power_of_2


@triton.jit
def _write(
    source: tl.tensor, STORED: tl.tensor, SCALES: tl.tensor, slot: tl.tensor, live: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    col = tl.arange(0, BLOCK)[None, :]
    x = tl.load(source + col, live & (col < SIZE), 0.0)
    if SCALES is None:
        tl.store(STORED + slot * SIZE + col, x, live & (col < SIZE))
    else:
        scale = scale_of(peak_bits(x.to(tl.float32)))
        tl.store(SCALES + slot, scale, live)
        tl.store(STORED + slot * SIZE + col, quantize(x.to(tl.float32), scale, True), live & (col < SIZE))


@Kernel
@triton.jit(do_not_specialize=["rows", "tokens", "room", "capacity"])
def int8_append(
    K: tl.tensor, V: tl.tensor, KEYS: tl.tensor, VALUES: tl.tensor, KEY_SCALES: tl.tensor, VALUE_SCALES: tl.tensor,
    POSITION: tl.tensor, rows: tl.tensor, tokens: tl.tensor, room: tl.tensor, capacity: tl.tensor,
    k_b: tl.tensor, k_h: tl.tensor, k_t: tl.tensor, v_b: tl.tensor, v_h: tl.tensor, v_t: tl.tensor,
    HEADS: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The buffers are `room` tokens cut from contiguous ones of `capacity`. A slot past the room is not written."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    stream, t = row // tokens, row % tokens
    b, h = stream // HEADS, stream % HEADS
    at = t if POSITION is None else t + tl.load(POSITION)
    live, slot = (row < rows) & (at < room), stream * capacity + at
    _write(K + b * k_b + h * k_h + t * k_t, KEYS, KEY_SCALES, slot, live, K_SIZE, BLOCK)
    _write(V + b * v_b + h * v_h + t * v_t, VALUES, VALUE_SCALES, slot, live, V_SIZE, BLOCK)


def append(
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    key_scales: Tensor | None,
    value_scales: Tensor | None,
    position: Tensor | None,
) -> None:
    (batch, heads, tokens, k_size), v_size = k.shape, v.shape[3]
    k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (k, v))
    block = next_power_of_2(max(k_size, v_size))
    tile_rows, rows = max(1, 2048 // block), batch * heads * tokens
    launch = int8_append.configure(4, HEADS=heads, K_SIZE=k_size, V_SIZE=v_size, BLOCK=block, ROWS=tile_rows)
    scalars = rows, tokens, keys.shape[2], keys.stride(1) // k_size, *k.stride()[:3], *v.stride()[:3]
    launch(ceil_div(rows, tile_rows), k, v, keys, values, key_scales, value_scales, position, *scalars)
