"""The gated activations' triton backend."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops import kernel_math
from fusewright.ops.activation.reference import GluOptions
from fusewright.runtime.autograd import Tensors, differentiable
from fusewright.runtime.launch import Kernel, Launch, as_rows, ceil_div, dense_like

_TILE, _WARPS = 1024, 4


@triton.jit
def _tile(rows: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    blocks = tl.cdiv(width, BLOCK).to(tl.int32)
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return row, col, (row < rows) & (col < width)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def glu_forward(
    GATE: tl.tensor, UP: tl.tensor, Y: tl.tensor,
    rows: tl.tensor, width: tl.tensor, gate_stride: tl.tensor, up_stride: tl.tensor,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """y = act(gate) · up on `[rows, width]`: two reads, one write."""
    row, col, mask = _tile(rows, width, BLOCK, ROWS)
    gate = tl.load(GATE + row * gate_stride + col, mask).to(tl.float32)
    up = tl.load(UP + row * up_stride + col, mask).to(tl.float32)
    tl.store(Y + row * width + col, kernel_math.glu(gate, up, ACTIVATION)[0], mask)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def glu_backward(
    GATE: tl.tensor, UP: tl.tensor, DY: tl.tensor, DGATE: tl.tensor, DUP: tl.tensor, Y: tl.tensor,
    rows: tl.tensor, width: tl.tensor, gate_stride: tl.tensor, up_stride: tl.tensor, dy_stride: tl.tensor,
    out_stride: tl.tensor,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """dgate = dy · up · act'(gate) and dup = dy · act(gate): three reads, two writes. With Y it writes y again."""
    row, col, mask = _tile(rows, width, BLOCK, ROWS)
    gate = tl.load(GATE + row * gate_stride + col, mask).to(tl.float32)
    dy = tl.load(DY + row * dy_stride + col, mask).to(tl.float32)
    up = tl.load(UP + row * up_stride + col, mask).to(tl.float32)
    y, by_gate, by_up = kernel_math.glu(gate, up, ACTIVATION)
    if Y is not None:
        tl.store(Y + row * width + col, y, mask)
    if DGATE is not None:
        tl.store(DGATE + row * out_stride + col, dy * by_gate, mask)
    if DUP is not None:
        tl.store(DUP + row * out_stride + col, dy * by_up, mask)


@lru_cache(maxsize=256)
def _plan(kernel: Kernel, activation: str, width: int) -> tuple[Launch, int, int]:
    """The launch, the rows in a tile, and the tiles across a row."""
    # The widest column block that leaves under a sixteenth of the lanes idle.
    block = next((block for block in (_TILE, 512, 256, 128, 64) if -width % block * 16 <= width), 32)
    rows = _TILE // block
    return kernel.configure(_WARPS, BLOCK=block, ROWS=rows, ACTIVATION=activation), rows, ceil_div(width, block)


def _operands(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor, int, int]:
    gate, gate_stride = as_rows(gate)
    if up is None:
        return gate, gate[..., gate.shape[-1] // 2 :], gate_stride, gate_stride
    up, up_stride = as_rows(up)
    return gate, up, gate_stride, up_stride


def forward(options: GluOptions, gate: Tensor, up: Tensor | None, dry: bool) -> tuple[list[Tensor], list[Tensor]]:
    if up is None:
        y = gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2))
    else:
        y = dense_like(gate, gate.dtype if gate.dtype is up.dtype else torch.float32)
    if not dry and (count := y.numel()):
        gate, up, gate_stride, up_stride = _operands(gate, up)
        width = y.shape[-1]
        launch, tile_rows, blocks = _plan(glu_forward, options.activation, width)
        rows = count // width
        launch(ceil_div(rows, tile_rows) * blocks, gate, up, y, rows, width, gate_stride, up_stride)
    return [y], []


def backward(
    options: GluOptions,
    grads: Sequence[Tensor],
    saved: Sequence[Any],
    needs: Sequence[bool],
    dry: bool,
    y: Tensor | None = None,
) -> Tensors:
    gate, up = saved
    dgate = dense_like(gate) if needs[0] else None
    dup = dense_like(up) if needs[1] else None
    if not dry and (count := grads[0].numel()):
        dy, dy_stride = as_rows(grads[0])
        width = dy.shape[-1]
        second, out_stride = (dgate[..., width:], 2 * width) if up is None and dgate is not None else (dup, width)
        gate, up, gate_stride, up_stride = _operands(gate, up)
        launch, tile_rows, blocks = _plan(glu_backward, options.activation, width)
        rows = count // width
        programs = ceil_div(rows, tile_rows) * blocks
        launch(programs, gate, up, dy, dgate, second, y, rows, width, gate_stride, up_stride, dy_stride, out_stride)
    return dgate, dup


_glu = differentiable(
    "glu", inputs=2, options=GluOptions, forward=forward, save=lambda inputs, *_: inputs, backward=backward
)


def glu(options: GluOptions, gate: Tensor, up: Tensor | None) -> Tensor:
    return _glu(options, gate, up)[0]
