"""Operands with a scale for each span of a row, as a product's epilogue emits them: no tile holds a whole row.

Their scales are bfloat16, `[spans, padded(tokens)]`. A product brings them to one scale along its sum as it reads them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.fp8.kernel_math import power_of_two
from fusewright.ops.fp8.products import E4M3, Scaled, padded
from fusewright.runtime.launch import Kernel

SPAN = 64


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def fp8_level(
    SCALES: tl.tensor, OTHERS: tl.tensor, STARTS: tl.tensor, FACTORS: tl.tensor, TOPS: tl.tensor, REST: tl.tensor,
    tokens: tl.tensor, spans: tl.tensor, pitch: tl.tensor,
    SPANS: tl.constexpr, TOKENS: tl.constexpr, FLOATS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes TOKENS tokens of all spans. With OTHERS it takes one span, or with STARTS too one expert."""
    BY_SPAN: tl.constexpr = OTHERS is not None
    own, bits = tl.program_id(0).to(tl.int64), tl.full([SPANS, TOKENS], 1 << 23, tl.int32)
    begin, end = 0, pitch if BY_SPAN else spans
    if STARTS is not None:
        begin, end = tl.load(STARTS + own) * 128, tl.load(STARTS + own + 1) * 128
    for writes in tl.static_range(2):
        if writes:
            tops = tl.max(bits, 1 if BY_SPAN else 0, keep_dims=True).to(tl.float32, bitcast=True)
        for start in range(begin, end, TOKENS if BY_SPAN else SPANS):
            span = (own * (STARTS is None) if BY_SPAN else start) + tl.arange(0, SPANS)[:, None]
            token = (start if BY_SPAN else own * TOKENS) + tl.arange(0, TOKENS)[None, :]
            mask = token < end if BY_SPAN else span < end
            exists = mask if SCALES.dtype.element_ty == tl.bfloat16 else mask & (token < tokens)
            scales = tl.where(token < tokens, tl.load(SCALES + span * pitch + token, exists, 0.0).to(tl.float32), 0.0)
            if BY_SPAN:
                others = tl.load(OTHERS + token, mask & (token < tokens), 0.0)
                scales *= others
            if writes:
                factors = scales * (1 / tops)
                if REST is not None:
                    gap = (factors.to(tl.int32, bitcast=True) >> 23 & 255) - 127
                    factors, rest = power_of_two(gap >> 1), power_of_two(gap - (gap >> 1))
                    tl.store(REST + token, rest / others if FLOATS else rest, mask & (token < tokens))
                tl.store(FACTORS + span * pitch + token, factors, mask)
            else:
                bits = tl.maximum(bits, scales.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    if BY_SPAN:
        tl.store(TOPS + own + tl.zeros([1, 1], tl.int32), tops)
    else:
        token = own * TOKENS + tl.arange(0, TOKENS)[None, :]
        tl.store(TOPS + token, tops, token < tokens)


def empty(like: Tensor, tokens: int, width: int, scaled_width: int | None = None) -> Scaled:
    """With `scaled_width`, later columns share the scales of the first so many."""
    scales = like.new_empty(((scaled_width or width) // SPAN, padded(tokens)), dtype=torch.bfloat16)
    return Scaled(like.new_empty((tokens, width), dtype=E4M3), scales)


def level_rows(x: Scaled) -> tuple[Tensor, Tensor]:
    """Factors of at most 1 in float16, and the one scale that each token is then left with."""
    (spans, pitch), tokens = x.scales.shape, len(x.values)
    factors, tops = torch.empty_like(x.scales, dtype=torch.float16), x.scales.new_empty(tokens, dtype=torch.float32)
    launch = fp8_level.configure(8, SPANS=128, TOKENS=64, FLOATS=False)
    launch(pitch // 64, x.scales, None, None, factors, tops, None, tokens, spans, pitch)
    return factors, tops


class Levels(NamedTuple):
    """For a sum over tokens."""

    factors: Tensor
    tops: Tensor
    """The one scale that is left: for each span, or each expert, or in all."""
    others: Tensor | None
    """The other operand's factors."""


def level_tokens(scales: Tensor, others: Tensor, is_floats: bool = False, starts: Tensor | None = None) -> Levels:
    """From both operands' scales, and whether the other is still floats. `starts` are the experts' first tiles.

    With a scale for each row, both give up range, as in products.py. Spans give up all of it, since the other operand
    serves them all: there a token's share loses bits below 2^-12 of the largest in its span, and is lost at 2^-18.
    """
    tokens, spans = len(others), len(scales) if scales.dim() == 2 else 1
    factors = scales.new_empty((spans, pitch := padded(tokens)), dtype=torch.float16)
    tops = others.new_empty(spans if starts is None else len(starts) - 1)
    rest = torch.empty_like(others) if spans == 1 else None
    launch = fp8_level.configure(16, SPANS=1, TOKENS=8192, FLOATS=is_floats)
    launch(len(tops), scales, others, starts, factors, tops, rest, tokens, spans, pitch)
    return Levels(factors, tops, others.reciprocal() if is_floats and rest is None else rest)
