"""The triton backend of `routed_experts`: the kernels between the grouped products."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.clamped.gating import Gating
from fusewright.ops.clamped.kernel_math import gated, pairs
from fusewright.ops.fp8.kernel_math import scales_of, split_power, store_scales
from fusewright.ops.fp8.products import Scaled
from fusewright.ops.kernel_math import peak_bits
from fusewright.ops.moe.pipeline import Steps, experts_op
from fusewright.ops.moe.products import outer_product, product
from fusewright.ops.moe.routing import Routing
from fusewright.runtime.launch import Kernel, as_rows, ceil_div, next_power_of_2

_ROWS, _COLS = 4, 256


@triton.jit
def _read(rows: tl.tensor, biases: tl.tensor, col: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = tl.load(rows + col, mask, 0.0).to(tl.float32)
    return values if biases is None else values + tl.load(biases + col, mask, 0.0).to(tl.float32)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def experts_activate(
    PROJECTED: tl.tensor, BIAS: tl.tensor, WEIGHTS: tl.tensor, CHOICE: tl.tensor, EXPERT: tl.tensor, HIDDEN: tl.tensor,
    UPSTREAM: tl.tensor, DPROJECTED: tl.tensor, DWEIGHTS: tl.tensor, SCALES: tl.tensor, UNWEIGHTED: tl.tensor,
    SLOPES: tl.tensor, SLOPE_SCALES: tl.tensor, rows: tl.tensor,
    alpha: tl.float32, limit: tl.float32, offset: tl.float32,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr, LIMITED: tl.constexpr,
) -> None:  # fmt: skip
    """hidden = weight · gated(projected + bias) on `[rows, WIDTH]`: two reads and one write.

    With UPSTREAM, which is its gradient and may be HIDDEN itself: three reads and three writes.

    With SCALES, a tile holds whole rows, and it writes in FP8 what ops/fp8/gated.py reads. Under the scales in
    UNWEIGHTED, hidden is without the weight, even one of zero.
    """
    STRIDE: tl.constexpr = WIDTH if LAYOUT == "ungated" else 2 * WIDTH
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert, choice = tl.load(EXPERT + row, row < rows, EXPERTS), tl.load(CHOICE + row, row < rows, 0)
    live = expert < EXPERTS
    weight, dots = tl.load(WEIGHTS + choice, live, 0.0), tl.zeros([ROWS, COLS], tl.float32)
    inputs, biases = PROJECTED + row * STRIDE, None if BIAS is None else BIAS + expert * STRIDE
    for left in range(0, WIDTH, COLS):
        col, wide = left + tl.arange(0, COLS)[None, :], 2 * left + tl.arange(0, 2 * COLS)[None, :]
        mask = live & (col < WIDTH)
        if LAYOUT == "interleaved":
            gate, up = pairs(_read(inputs, biases, wide, live & (wide < STRIDE)))
        else:
            gate = _read(inputs, biases, col, mask)
            up = tl.zeros_like(gate) if LAYOUT == "ungated" else _read(inputs, biases, WIDTH + col, mask)
        y, by_gate, by_up = gated(gate, up, alpha, limit, 1.0 if LAYOUT == "ungated" else offset, ACTIVATION, LIMITED)
        if DPROJECTED is not None:
            grad, out = tl.load(UPSTREAM + row * WIDTH + col, mask, 0.0).to(tl.float32), DPROJECTED + row * STRIDE
            dots += grad * y
            dgate, dup = grad * weight * by_gate, grad * weight * by_up
            if LAYOUT == "interleaved":
                tl.store(out + wide, tl.interleave(dgate, dup), live & (wide < STRIDE))
            else:
                tl.store(out + col, dgate, mask)
                if LAYOUT == "halves":
                    tl.store(out + WIDTH + col, dup, mask)
            tl.debug_barrier()  # every thread has read its gradient before any overwrites it
        if SCALES is None:
            y *= weight
        else:
            by_gate, by_up = weight * by_gate, weight * (by_gate if LAYOUT == "ungated" else by_up)
            factor = store_scales(SLOPE_SCALES + row, peak_bits(by_gate, by_up), row < rows)
            tl.store(SLOPES + row * STRIDE + col, by_gate * factor, mask)
            if LAYOUT != "ungated":
                tl.store(SLOPES + row * STRIDE + WIDTH + col, by_up * factor, mask)
            significand, power = split_power(weight)
            y *= significand
            scale, factor = scales_of(peak_bits(y))
            y *= factor
            tl.store(SCALES + row, scale * power, row < rows)
            tl.store(UNWEIGHTED + row, scale / significand, row < rows)
            mask = (row < rows) & (col < WIDTH)  # a product over tokens reads past the last expert's end
        tl.store(HIDDEN + row * WIDTH + col, y, mask)
    if DPROJECTED is not None:
        tl.store(DWEIGHTS + choice, tl.sum(dots, 1, keep_dims=True), row < rows)


@Kernel
@triton.jit
def experts_move(
    TOKENS: tl.tensor, SORTED: tl.tensor, PLACE: tl.tensor, ENDS: tl.tensor, stride: tl.tensor,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, CHOICES: tl.constexpr, BLOCK: tl.constexpr, SPREAD: tl.constexpr,
) -> None:  # fmt: skip
    """Copies a token to its choices' rows, or else sums those into it in a fixed order. Each row moves once."""
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token, col = (tl.program_id(0) // ACROSS).to(tl.int64), tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)
    own, live = TOKENS + token * stride + col, tl.load(ENDS + EXPERTS - 1)
    values = tl.load(own, col < WIDTH) if SPREAD else tl.zeros([BLOCK], tl.float32)
    for choice in tl.range(CHOICES, loop_unroll_factor=min(CHOICES, 8)):
        place = tl.load(PLACE + token * CHOICES + choice)
        row, mask = SORTED + place * WIDTH + col, col < tl.where(place < live, WIDTH, 0)
        if SPREAD:
            tl.store(row, values, mask)
        else:
            values += tl.load(row, mask, 0.0).to(tl.float32)
    if not SPREAD:
        tl.store(own, values, col < WIDTH)


def _launch(
    gating: Gating, projected: Tensor, bias: Tensor | None, weights: Tensor, routing: Routing, hidden: Tensor,
    gradients: Sequence[Tensor | None] = (None, None, None), rounded: Sequence[Tensor | None] = (None,) * 4,
) -> None:  # fmt: skip
    (rows, width), (tall, wide, warps) = hidden.shape, (_ROWS, min(_COLS, next_power_of_2(hidden.shape[1])), 4)
    if rounded[0] is not None:
        wide = next_power_of_2(width)
        tall, warps = max(1, 2048 // wide), max(4, wide // 1024)
    launch = experts_activate.configure(
        warps, EXPERTS=routing.ends.shape[0], WIDTH=width, ROWS=tall, COLS=wide,
        ACTIVATION=gating.activation, LAYOUT=gating.layout, LIMITED=gating.limit > 0,
    )  # fmt: skip
    pointers = projected, None if bias is None else bias.contiguous(), weights, routing.choice, routing.expert, hidden
    launch(ceil_div(rows, tall), *pointers, *gradients, *rounded, rows, gating.alpha, gating.limit, gating.offset)


def _hidden_shape(gating: Gating, projected: Tensor) -> tuple[int, int]:
    return projected.shape[0], projected.shape[1] // (1 if gating.layout == "ungated" else 2)


def _activate(gating: Gating, projected: Tensor, bias: Tensor | None, weights: Tensor, routing: Routing) -> Tensor:
    hidden = projected.new_empty(_hidden_shape(gating, projected))
    _launch(gating, projected, bias, weights, routing, hidden)
    return hidden


def _differentiate(
    gating: Gating, projected: Tensor, bias: Tensor | None, weights: Tensor, routing: Routing, upstream: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = torch.empty_like(projected), torch.empty_like(weights)
    _launch(gating, projected, bias, weights, routing, upstream, (upstream, *gradients))
    return upstream, *gradients


def in_fp8(gating: Gating, projected: Tensor, bias: Tensor | None, weights: Tensor, routing: Routing) -> list[Tensor]:
    """The weighted activation's values and scales, its scales without the weights, and its slopes with theirs."""
    hidden, slopes = Scaled.empty(projected, _hidden_shape(gating, projected)), Scaled.empty(projected, projected.shape)
    others = [hidden.scales, torch.empty_like(hidden.scales), slopes.values, slopes.scales]
    _launch(gating, projected, bias, weights, routing, hidden.values, rounded=others)
    return [hidden.values, *others]


def _move(tokens: Tensor, stride: int, rows: Tensor, routing: Routing, spread: bool) -> None:
    (count, choices), width = routing.place.shape, rows.shape[1]
    block = min(1024, next_power_of_2(width))
    launch = experts_move.configure(
        4, EXPERTS=len(routing.ends), WIDTH=width, CHOICES=choices, BLOCK=block, SPREAD=spread
    )
    launch(count * ceil_div(width, block), tokens, rows, routing.place, routing.ends, stride)


def _spread(tokens: Tensor, routing: Routing) -> Tensor:
    rows = tokens.new_empty(routing.place.numel(), tokens.shape[1])
    _move(*as_rows(tokens), rows, routing, spread=True)
    return rows


def _combine(rows: Tensor, routing: Routing) -> Tensor:
    tokens = rows.new_empty(routing.place.shape[0], rows.shape[1])
    _move(tokens, rows.shape[1], rows, routing, spread=False)
    return tokens


STEPS = Steps(product, outer_product, _activate, _differentiate, _spread, _combine)
routed_experts = experts_op("routed_experts", STEPS)
