"""Rotary embedding's triton backend. One kernel serves both passes, since the backward pass is the transpose."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.rope.reference import RopeOptions
from fusewright.runtime.autograd import Tensors, differentiable
from fusewright.runtime.launch import Kernel, Launch, ceil_div, next_power_of_2

_PAIRS_PER_TILE, _WARPS = 1024, 2


@triton.jit
def load_pairs(
    base: tl.tensor, mask: tl.tensor, PAIRS: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tensor:
    """The first and the second member of each pair, from pointers of shape [tokens, heads, 1]."""
    if INTERLEAVED:
        col = tl.arange(0, 2 * BLOCK)[None, None, :]
        both = tl.load(base + col, mask & (col < 2 * PAIRS))
        first, second = tl.split(tl.reshape(both, [both.shape[0], both.shape[1], BLOCK, 2]))
    else:
        col = tl.arange(0, BLOCK)[None, None, :]
        first = tl.load(base + col, mask & (col < PAIRS))
        second = tl.load(base + PAIRS + col, mask & (col < PAIRS))
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def store_pairs(
    base: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor,
    PAIRS: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    if INTERLEAVED:
        col = tl.arange(0, 2 * BLOCK)[None, None, :]
        both = tl.reshape(tl.join(first, second), [first.shape[0], first.shape[1], 2 * BLOCK])
        tl.store(base + col, both, mask & (col < 2 * PAIRS))
    else:
        col = tl.arange(0, BLOCK)[None, None, :]
        tl.store(base + col, first, mask & (col < PAIRS))
        tl.store(base + PAIRS + col, second, mask & (col < PAIRS))


@triton.jit
def load_table(
    base: tl.tensor, mask: tl.tensor,
    PAIRS: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr, HALF_TABLES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if HALF_TABLES:
        col = tl.arange(0, BLOCK)[None, None, :]
        first = tl.load(base + col, mask & (col < PAIRS)).to(tl.float32)
        second = first
    else:
        first, second = load_pairs(base, mask, PAIRS, BLOCK, INTERLEAVED)
    return first, second


@triton.jit
def _rotate_heads(
    source: tl.tensor, target: tl.tensor, source_stride: tl.tensor, target_stride: tl.tensor, head: tl.tensor,
    mask: tl.tensor, cos1: tl.tensor, cos2: tl.tensor, sin1: tl.tensor, sin2: tl.tensor,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr, REST: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    source += head * source_stride
    target += head * target_stride
    x1, x2 = load_pairs(source, mask, PAIRS, BLOCK, INTERLEAVED)
    y1 = x1 * cos1 - x2 * sin1
    y2 = x2 * cos2 + x1 * sin2
    store_pairs(target, y1, y2, mask, PAIRS, BLOCK, INTERLEAVED)
    if SIZE > 2 * PAIRS:
        rest = 2 * PAIRS + tl.arange(0, REST)[None, None, :]
        tl.store(target + rest, tl.load(source + rest, mask & (rest < SIZE)).to(tl.float32), mask & (rest < SIZE))


@Kernel
@triton.jit(do_not_specialize=["rows", "tokens"])
def rope_rotate(
    Q: tl.tensor, K: tl.tensor, Q_OUT: tl.tensor, K_OUT: tl.tensor, COS: tl.tensor, SIN: tl.tensor,
    rows: tl.tensor, tokens: tl.tensor,
    q_b: tl.tensor, q_h: tl.tensor, q_t: tl.tensor, q_out_b: tl.tensor, q_out_h: tl.tensor, q_out_t: tl.tensor,
    k_b: tl.tensor, k_h: tl.tensor, k_t: tl.tensor, k_out_b: tl.tensor, k_out_h: tl.tensor, k_out_t: tl.tensor,
    table_b: tl.tensor, table_t: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr, REST: tl.constexpr,
    INTERLEAVED: tl.constexpr, HALF_TABLES: tl.constexpr, TRANSPOSE: tl.constexpr,
) -> None:  # fmt: skip
    """y₁ = x₁·cos₁ - x₂·sin₁ and y₂ = x₂·cos₂ + x₁·sin₂, on TOKENS tokens of HEADS heads of q or of k.

    Reads and writes q and k, `[B, heads, T, SIZE]`, once. The programs of one token are neighbours, so all but the
    first find its table rows in the cache. `_b`, `_h` and `_t` are the batch, head and token strides.
    """
    Q_GROUPS: tl.constexpr = (Q_HEADS + HEADS - 1) // HEADS
    GROUPS: tl.constexpr = Q_GROUPS + (K_HEADS + HEADS - 1) // HEADS
    group = tl.program_id(0) % GROUPS
    row = (tl.program_id(0) // GROUPS).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    b = row // tokens
    t = row - b * tokens
    live = row < rows

    table = b * table_b + t * table_t
    cos1, cos2 = load_table(COS + table, live, PAIRS, BLOCK, INTERLEAVED, HALF_TABLES)
    sin1, sin2 = load_table(SIN + table, live, PAIRS, BLOCK, INTERLEAVED, HALF_TABLES)
    if TRANSPOSE:
        sin1, sin2 = -sin2, -sin1

    head = group.to(tl.int64) * HEADS + tl.arange(0, HEADS)[None, :, None]
    if group < Q_GROUPS:
        _rotate_heads(
            Q + b * q_b + t * q_t, Q_OUT + b * q_out_b + t * q_out_t, q_h, q_out_h, head,
            live & (head < Q_HEADS), cos1, cos2, sin1, sin2, SIZE, PAIRS, BLOCK, REST, INTERLEAVED,
        )  # fmt: skip
    elif K is not None:
        k_head = head - Q_GROUPS * HEADS
        _rotate_heads(
            K + b * k_b + t * k_t, K_OUT + b * k_out_b + t * k_out_t, k_h, k_out_h, k_head,
            live & (k_head < K_HEADS), cos1, cos2, sin1, sin2, SIZE, PAIRS, BLOCK, REST, INTERLEAVED,
        )  # fmt: skip


class _Options(NamedTuple):
    interleaved: bool
    half_tables: bool
    q_out_dtype: torch.dtype
    k_out_dtype: torch.dtype
    q_dtype: torch.dtype
    k_dtype: torch.dtype
    token_major: bool
    """q's memory is [B, T, heads, D]. Results and gradients follow it, so the projections around need no copy."""


@cache
def _plan(options: _Options, q_heads: int, k_heads: int, size: int, width: int, back: bool) -> tuple[Launch, int, int]:
    """The launch, the tokens in a tile, and the tiles across the heads."""
    pairs = width if options.half_tables else width // 2
    block, rest = next_power_of_2(pairs), next_power_of_2(size - 2 * pairs)
    vectors = max(1, _PAIRS_PER_TILE // max(block, rest // 2))
    both = q_heads | k_heads
    heads = min(vectors, both & -both)  # a power of two that divides both counts
    launch = rope_rotate.configure(
        _WARPS,
        Q_HEADS=q_heads,
        K_HEADS=k_heads,
        SIZE=size,
        PAIRS=pairs,
        TOKENS=vectors // heads,
        HEADS=heads,
        BLOCK=block,
        REST=rest,
        INTERLEAVED=options.interleaved,
        HALF_TABLES=options.half_tables,
        TRANSPOSE=back,
    )
    return launch, vectors // heads, (q_heads + k_heads) // heads


def _rotate(options: _Options, q: Any, k: Any, cos: Tensor, sin: Tensor, back: bool, dry: bool) -> list[Any]:
    """Rotates q and k, either of which may be None, into new tensors."""
    dtypes = (options.q_dtype, options.k_dtype) if back else (options.q_out_dtype, options.k_out_dtype)
    results: list[Tensor | None] = []
    operands = []
    for x, dtype in zip((q, k), dtypes, strict=True):
        if x is None:
            results.append(None)
            continue
        shape = batch, heads, tokens, size = x.shape
        row = heads * size
        strides = (tokens * row, size, row, 1) if options.token_major else (tokens * row, tokens * size, size, 1)
        y = x.new_empty_strided(shape, strides, dtype=dtype)
        results.append(y)
        if not dry and batch * tokens * row:
            x = x if x.stride(3) == 1 else x.contiguous()
            operands.append((x, y, heads, x.stride()[:3] + strides[:3]))
    if not operands:
        return results

    (q, q_out, q_heads, q_strides), (k, k_out, k_heads, k_strides) = (*operands, (None, None, 0, (0,) * 6))[:2]
    table_strides = cos.stride()
    if table_strides != sin.stride() or table_strides[-1] != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
        table_strides = cos.stride()
    table = cos.shape
    table_b = table_strides[0] if len(table) == 3 and table[0] > 1 else 0
    launch, tile_tokens, groups = _plan(options, q_heads, k_heads, size, table[-1], back)
    rows = batch * tokens
    programs = ceil_div(rows, tile_tokens) * groups
    launch(programs, q, k, q_out, k_out, cos, sin, rows, tokens, *q_strides, *k_strides, table_b, table_strides[-2])
    return results


def _forward(
    options: _Options, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, dry: bool
) -> tuple[list[Tensor], list[Tensor]]:
    return _rotate(options, q, k, cos, sin, False, dry)[: 1 if k is None else 2], []


def _backward(
    options: _Options, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    dq, dk = grads[0] if needs[0] else None, grads[1] if needs[1] else None
    return *_rotate(options, dq, dk, saved[0], saved[1], True, dry), None, None


def saved_tables(inputs: Sequence[Any], place: int) -> tuple[Any, ...]:
    """The inputs, with views of cos and sin, which are at `place`.

    Every layer gets the same tables, and assigning to their `.data` must not reach a layer that has already run.
    """
    cos, sin = inputs[place : place + 2]
    return *inputs[:place], cos.detach(), sin.detach(), *inputs[place + 2 :]


_rope = differentiable(
    "rope",
    inputs=4,
    options=_Options,
    forward=_forward,
    save=lambda inputs, *_: saved_tables(inputs[2:], 0),
    backward=_backward,
)


def rope(options: RopeOptions, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    token_major = bool(q.stride(1) < q.stride(2))
    return _rope(_Options(*options, q.dtype, q.dtype if k is None else k.dtype, token_major), q, k, cos, sin)
