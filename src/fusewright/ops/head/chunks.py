"""How a head's logits are cut up to fit a budget, and how the pieces' gradients are summed."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fusewright.runtime.device import may_wait, read_facts

_MIB = 2**20
_ALIGNMENT = 16
_NEARLY_ALL = 0.97
_CPU_BUDGET, _GPU_TILE_BUDGET = 16 * _MIB, 272 * _MIB


def padded(classes: int) -> int:
    """The stride of a row of logits. Fast products and wide loads need aligned rows."""
    return classes + -classes % _ALIGNMENT


def even_parts(tokens: int, most: int) -> int:
    if most >= 256:
        most -= most % 128
    even = -(-tokens // max(1, -(-tokens // most)))
    return max(1, min(most, tokens, even + -even % 128))


def chunk_tokens(tokens: int, weight: Tensor, bytes_per_logit: int, budget: int) -> int:
    """The size of even chunks of whole rows that fit `budget` bytes; 0 picks the default budget."""
    classes, hidden = weight.shape
    row = padded(classes) * bytes_per_logit
    if budget:
        return even_parts(tokens, max(1, budget // row))
    if weight.device.type == "cpu":
        return even_parts(tokens, max(128, _CPU_BUDGET // row))
    # Each chunk reads and writes the weight's whole gradient, so few tokens would leave the products memory-bound.
    return even_parts(tokens, max(128, min(1024 * _MIB // row, max(256 * _MIB // row, 2 * hidden))))


def tile_shape(tokens: int, weight: Tensor, bytes_per_logit: int, budget: int) -> tuple[int, int]:
    """The tokens and classes of a tile. It is tall, since one row of tiles needs no sum for the weight's gradient."""
    classes = weight.shape[0]
    budget = budget or (_CPU_BUDGET if weight.device.type == "cpu" else _GPU_TILE_BUDGET)
    logits = max(budget // bytes_per_logit, padded(classes), _ALIGNMENT)
    rows = even_parts(tokens, min(logits // _ALIGNMENT, max(2 * math.isqrt(logits), logits // padded(max(classes, 1)))))
    columns = logits // rows
    if columns >= classes:
        return rows, max(classes, 1)
    waves = 64 * read_facts(weight.device).multiprocessors  # the products then give each multiprocessor equal work
    step = max(size for size in (_ALIGNMENT, 256, waves) if size <= columns)
    return rows, columns - columns % step


class _Local(threading.local):
    share: float | None = None


_local = _Local()


@contextmanager
def expecting(share: float | None) -> Iterator[None]:
    """Where the caller knows about what share of the rows count, a high one spares `rows_worth_gathering` a wait."""
    outer = _local.share
    try:
        _local.share = share
        yield
    finally:
        _local.share = outer


def counted_rows(counted: Tensor, below: float) -> Tensor | None:
    """The rows to compute if their share is `below` that, or None for all. A trace or a graph cannot wait to see."""
    return counted.nonzero()[:, 0] if may_wait(counted) and int(counted.sum()) < below * counted.shape[0] else None


def rows_worth_gathering(counted: Tensor) -> Tensor | None:
    """For a loop that masks the other rows in any case, so that a wrong expectation costs only time."""
    return None if (_local.share or 0) >= _NEARLY_ALL else counted_rows(counted, _NEARLY_ALL)


def project(x: Tensor, weight: Tensor, bias: Tensor | None, logits: Tensor) -> None:
    if bias is None:
        torch.mm(x, weight.t(), out=logits)
    else:
        torch.addmm(bias, x, weight.t(), out=logits)


def accumulate(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """`total = a @ b` if `first`, else `total += a @ b`. `total` may be wider than a and b."""
    if total.dtype is a.dtype:
        total.addmm_(a, b, beta=0 if first else 1)
    elif read_facts(total.device).vendor == "nvidia":
        if first:
            torch.mm(a, b, out_dtype=total.dtype, out=total)
        else:
            torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        # Each term is rounded by itself, so the sum's relative error does not grow with the number of chunks.
        for part, rows in zip(total.split(4096), a.split(4096), strict=True):
            term = torch.mm(rows, b, out=rows.new_empty(part.shape))
            part.copy_(term) if first else part.add_(term)
