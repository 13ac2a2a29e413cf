"""The triton backend of `routed_experts`: the kernels between the grouped products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.clamped.gating import Gating
from fusewright.ops.clamped.kernel_math import gated, pairs
from fusewright.ops.moe.pipeline import Steps, experts_op
from fusewright.ops.moe.products import outer_product, product
from fusewright.ops.moe.routing import Routing
from fusewright.runtime.launch import Kernel, ceil_div, next_power_of_2

_ROWS, _COLS = 4, 256


@triton.jit
def _read(rows: tl.tensor, biases: tl.tensor, col: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = tl.load(rows + col, mask, 0.0).to(tl.float32)
    return values if biases is None else values + tl.load(biases + col, mask, 0.0).to(tl.float32)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def experts_activate(
    PROJECTED: tl.tensor, BIAS: tl.tensor, WEIGHTS: tl.tensor, CHOICE: tl.tensor, EXPERT: tl.tensor, HIDDEN: tl.tensor,
    DPROJECTED: tl.tensor, DWEIGHTS: tl.tensor, rows: tl.tensor,
    alpha: tl.float32, limit: tl.float32, offset: tl.float32,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr, LIMITED: tl.constexpr,
) -> None:  # fmt: skip
    """hidden = weight · gated(projected + bias) on `[rows, WIDTH]`: two reads and one write.

    With DPROJECTED, HIDDEN first holds its own gradient: three reads and three writes.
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
            grad, out = tl.load(HIDDEN + row * WIDTH + col, mask, 0.0).to(tl.float32), DPROJECTED + row * STRIDE
            dots += grad * y
            dgate, dup = grad * weight * by_gate, grad * weight * by_up
            if LAYOUT == "interleaved":
                tl.store(out + wide, tl.interleave(dgate, dup), live & (wide < STRIDE))
            else:
                tl.store(out + col, dgate, mask)
                if LAYOUT == "halves":
                    tl.store(out + WIDTH + col, dup, mask)
            tl.debug_barrier()  # every thread has read its gradient before any overwrites it
        tl.store(HIDDEN + row * WIDTH + col, y * weight, mask)
    if DPROJECTED is not None:
        tl.store(DWEIGHTS + choice, tl.sum(dots, 1, keep_dims=True), row < rows)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def experts_unsort(
    CHOICE: tl.tensor, EXPERT: tl.tensor, PLACES: tl.tensor, rows: tl.tensor, EXPERTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:  # fmt: skip
    """Each choice's sorted row, or -1 if it is dropped."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    place = tl.where(tl.load(EXPERT + row, row < rows) < EXPERTS, row, -1)
    tl.store(PLACES + tl.load(CHOICE + row, row < rows), place, row < rows)


@Kernel
@triton.jit
def experts_combine(
    RESULTS: tl.tensor, PLACES: tl.tensor, OUT: tl.tensor,
    WIDTH: tl.constexpr, CHOICES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Sums a token's rows in the order of its choices, so the bits repeat. It reads each row once."""
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token, col = (tl.program_id(0) // ACROSS).to(tl.int64), tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.range(CHOICES, loop_unroll_factor=min(CHOICES, 8)):
        place = tl.load(PLACES + token * CHOICES + choice)
        total += tl.load(RESULTS + place * WIDTH + col, col < tl.where(place >= 0, WIDTH, 0), 0.0).to(tl.float32)
    tl.store(OUT + token * WIDTH + col, total, col < WIDTH)


def _launch(
    gating: Gating, projected: Tensor, bias: Tensor | None, weights: Tensor, routing: Routing, hidden: Tensor,
    gradients: tuple[Tensor | None, Tensor | None],
) -> None:  # fmt: skip
    rows, width = hidden.shape
    launch = experts_activate.configure(
        4, EXPERTS=routing.ends.shape[0], WIDTH=width, ROWS=_ROWS, COLS=min(_COLS, next_power_of_2(width)),
        ACTIVATION=gating.activation, LAYOUT=gating.layout, LIMITED=gating.limit > 0,
    )  # fmt: skip
    pointers = projected, None if bias is None else bias.contiguous(), weights, routing.choice, routing.expert, hidden
    launch(ceil_div(rows, _ROWS), *pointers, *gradients, rows, gating.alpha, gating.limit, gating.offset)


def _activate(gating: Gating, projected: Tensor, bias: Tensor | None, weights: Tensor, routing: Routing) -> Tensor:
    hidden = projected.new_empty(projected.shape[0], projected.shape[1] // (1 if gating.layout == "ungated" else 2))
    _launch(gating, projected, bias, weights, routing, hidden, (None, None))
    return hidden


def _differentiate(
    gating: Gating, projected: Tensor, bias: Tensor | None, weights: Tensor, routing: Routing, upstream: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = torch.empty_like(projected), torch.empty_like(weights)
    _launch(gating, projected, bias, weights, routing, upstream, gradients)
    return upstream, *gradients


def _combine(results: Tensor, routing: Routing, choices: int) -> Tensor:
    (rows, width), places = results.shape, torch.empty_like(routing.choice)
    unsort = experts_unsort.configure(4, EXPERTS=routing.ends.shape[0], BLOCK=512)
    unsort(ceil_div(rows, 512), routing.choice, routing.expert, places, rows)
    out, block = results.new_empty(rows // choices, width), min(1024, next_power_of_2(width))
    launch = experts_combine.configure(4, WIDTH=width, CHOICES=choices, BLOCK=block)
    launch(out.shape[0] * ceil_div(width, block), results, places, out)
    return out


routed_experts = experts_op("routed_experts", Steps(product, outer_product, _activate, _differentiate, _combine))
