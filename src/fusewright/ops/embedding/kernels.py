"""The triton backend of `embedding`. PyTorch's gather is already at the memory's speed, so only the backward is here.

With the tokens sorted by id, each row of the gradient is the sum of one run. One program writes that row, zeros
included, so there is no fill and no atomic. A frequent id's whole blocks of tokens are summed beforehand, side by side.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.embedding.reference import EmbeddingOptions
from fusewright.runtime.autograd import Tensors, differentiable
from fusewright.runtime.launch import Kernel, as_rows, ceil_div, next_power_of_2

_RUN, _COLS, _WARPS = 64, 4096, 4


@triton.jit
def _add_tokens(
    total: tl.tensor, grads: tl.tensor, mask: tl.tensor, ORDER: tl.tensor, start: tl.tensor, end: tl.tensor,
    stride: tl.tensor,
) -> tl.tensor:  # fmt: skip
    for at in range(start, end):
        total += tl.load(grads + tl.load(ORDER + at) * stride, mask, 0.0).to(tl.float32)
    return total


@Kernel
@triton.jit(do_not_specialize=["padding"])
def embedding_blocks(
    GRAD: tl.tensor, SORTED: tl.tensor, ORDER: tl.tensor, PARTS: tl.tensor, stride: tl.tensor, padding: tl.tensor,
    WIDTH: tl.constexpr, COLS: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """The sum of a block of RUN sorted tokens, if they all have one id."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    block, col = (tl.program_id(0) // ACROSS).to(tl.int64), tl.program_id(0) % ACROSS * COLS + tl.arange(0, COLS)
    first = tl.load(SORTED + block * RUN)
    if (first == tl.load(SORTED + block * RUN + RUN - 1)) & (first != padding):
        total = _add_tokens(
            tl.zeros([COLS], tl.float32), GRAD + col, col < WIDTH, ORDER, block * RUN, block * RUN + RUN, stride
        )
        tl.store(PARTS + block * WIDTH + col, total, col < WIDTH)


@Kernel
@triton.jit(do_not_specialize=["padding"])
def embedding_rows(
    GRAD: tl.tensor, STARTS: tl.tensor, ORDER: tl.tensor, PARTS: tl.tensor, OUT: tl.tensor,
    stride: tl.tensor, padding: tl.tensor, WIDTH: tl.constexpr, COLS: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradient once, and with `embedding_blocks` reads each token's once."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    row, col = (tl.program_id(0) // ACROSS).to(tl.int64), tl.program_id(0) % ACROSS * COLS + tl.arange(0, COLS)
    start = tl.load(STARTS + row)
    end = tl.where(row == padding, start, tl.load(STARTS + row + 1))
    head = tl.minimum(tl.cdiv(start, RUN) * RUN, end)
    tail = tl.maximum(end // RUN * RUN, head)
    total = _add_tokens(tl.zeros([COLS], tl.float32), GRAD + col, col < WIDTH, ORDER, start, head, stride)
    for block in range(head // RUN, tail // RUN):
        total += tl.load(PARTS + block * WIDTH + col, col < WIDTH, 0.0)
    total = _add_tokens(total, GRAD + col, col < WIDTH, ORDER, tail, end, stride)
    tl.store(OUT + row * WIDTH + col, total, col < WIDTH)


def _forward(options: EmbeddingOptions, ids: Tensor, weight: Tensor, dry: bool) -> tuple[list[Tensor], list[Tensor]]:
    return [weight.index_select(0, ids)], []


def row_sums(grad: Tensor, ids: Tensor, order: Tensor, starts: Tensor, padding: int) -> Tensor:
    """Row r sums the sorted tokens from `starts[r]` to `starts[r + 1]`, which have one id. Row `padding` is zeros."""
    (tokens, width), rows, (grad, stride) = grad.shape, starts.shape[0] - 1, as_rows(grad)
    out, parts = grad.new_empty(rows, width), grad.new_empty(tokens // _RUN + 1, width, dtype=torch.float32)
    narrow, wide = min(512, next_power_of_2(width)), min(_COLS, next_power_of_2(width))
    blocks = embedding_blocks.configure(2, WIDTH=width, COLS=narrow, RUN=_RUN)
    blocks(tokens // _RUN * ceil_div(width, narrow), grad, ids, order, parts, stride, padding)
    launch = embedding_rows.configure(_WARPS if wide > 1024 else 2, WIDTH=width, COLS=wide, RUN=_RUN)
    launch(rows * ceil_div(width, wide), grad, starts, order, parts, out, stride, padding)
    return out


def table_gradient(options: EmbeddingOptions, grad: Tensor, ids: Tensor) -> Tensor:
    ids, order = (ids.int() if options.rows < 2**31 else ids).sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(options.rows + 1, dtype=ids.dtype, device=ids.device))
    return row_sums(grad, ids, order, starts, options.padding)


def _backward(
    options: EmbeddingOptions, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    if dry or not grads[0].numel():
        return None, grads[0].new_zeros(options.rows, grads[0].shape[1])
    return None, table_gradient(options, grads[0], saved[0])


embedding = differentiable(
    "embedding",
    inputs=2,
    options=EmbeddingOptions,
    forward=_forward,
    save=lambda inputs, *_: inputs[:1],
    backward=_backward,
)
