"""The GLU's backward pass inside the product that makes its incoming gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops import hopper
from fusewright.ops.hopper import split_columns, tile_position
from fusewright.ops.kernel_math import glu
from fusewright.runtime.launch import Kernel


@triton.jit
def _store_gradients(
    dhidden: tl.tensor, gates: tl.tensor, ups: tl.tensor, dgates: tl.tensor, dups: tl.tensor, values: tl.tensor,
    top: tl.tensor, left: tl.tensor, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    gate, up = gates.load([top, left]), ups.load([top, left])
    hidden, by_gate, by_up = glu(gate.to(tl.float32), up.to(tl.float32), ACTIVATION)
    if values is not None:
        values.store([top, left], hidden.to(up.dtype))
    dups.store([top, left], (dhidden * by_up).to(up.dtype))
    dgates.store([top, left], (dhidden * by_gate).to(gate.dtype))


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def glu_backward_product(
    DY: tl.tensor, DOWN: tl.tensor, PARTS: tl.tensor, DPARTS: tl.tensor, HIDDEN: tl.tensor, tokens: tl.tensor,
    WIDTH: tl.constexpr, INNER: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, ACTIVATION: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of gate and up from dy @ down, `[tokens, WIDTH] @ [WIDTH, INNER]`, which is never stored.

    Two reads and two writes of `[tokens, INNER]`, where the separate product and kernel make three of each. With
    HIDDEN it writes the gated value again.
    """
    rows = tokens.to(tl.int32)
    PART: tl.constexpr = COLS // 4
    grads = tl.make_tensor_descriptor(DY, [rows, WIDTH], [WIDTH, 1], [ROWS, 64])
    weights = tl.make_tensor_descriptor(DOWN, [WIDTH, INNER], [INNER, 1], [64, COLS])
    gates = tl.make_tensor_descriptor(PARTS, [rows, INNER], [2 * INNER, 1], [ROWS, PART])
    ups = tl.make_tensor_descriptor(PARTS + INNER, [rows, INNER], [2 * INNER, 1], [ROWS, PART])
    dgates = tl.make_tensor_descriptor(DPARTS, [rows, INNER], [2 * INNER, 1], [ROWS, PART])
    dups = tl.make_tensor_descriptor(DPARTS + INNER, [rows, INNER], [2 * INNER, 1], [ROWS, PART])
    values = None if HIDDEN is None else tl.make_tensor_descriptor(HIDDEN, [rows, INNER], [INNER, 1], [ROWS, PART])
    ACROSS: tl.constexpr = (INNER + COLS - 1) // COLS
    down = tl.cdiv(rows, ROWS)

    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        top, left = tile_position(tile, down, ACROSS)
        top, left = top * ROWS, left * COLS
        dhidden = tl.zeros([ROWS, COLS], tl.float32)
        for start in range(0, WIDTH, 64):
            dhidden = tl.dot(grads.load([top, start]), weights.load([start, left]), dhidden)
        halves = split_columns(dhidden)
        for half in tl.static_range(2):
            first, second = split_columns(halves[half])
            _store_gradients(first, gates, ups, dgates, dups, values, top, left + 2 * half * PART, ACTIVATION)
            _store_gradients(second, gates, ups, dgates, dups, values, top, left + (2 * half + 1) * PART, ACTIVATION)


def _pays(dy: Tensor) -> bool:
    """The range in which it was measured on an H100. The gain shrinks as the product's share grows with the width."""
    return dy.shape[0] >= 8192 and 1024 <= dy.shape[1] <= 2048 and hopper.is_hopper_bf16(dy)


def takes(dy: Tensor, parts: Tensor) -> bool:
    return _pays(dy) and hopper.can_describe(dy, parts)


def run(activation: str, dy: Tensor, down_weight: Tensor, parts: Tensor, hidden: Tensor | None) -> Tensor:
    (width, inner), rows, dparts = down_weight.shape, dy.shape[0], torch.empty_like(parts)
    launch = glu_backward_product.configure(
        8, WIDTH=width, INNER=inner, ACTIVATION=activation, NUM_STAGES=4, **hopper.TILE
    )
    hopper.launch_persistent(launch, rows, inner, dy, down_weight, parts, dparts, hidden, rows)
    return dparts
