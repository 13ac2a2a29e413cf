"""Operands with a scale for each span of a row, as a product's epilogue emits them: no tile holds a whole row.

Their scales are bfloat16, `[spans, padded(tokens)]`. A product brings them to one scale along its sum as it reads them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.fp8.products import E4M3, Scaled, padded
from fusewright.runtime.launch import Kernel

SPAN = 64


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def fp8_level(
    SCALES: tl.tensor, OTHERS: tl.tensor, STARTS: tl.tensor, FACTORS: tl.tensor, TOPS: tl.tensor,
    tokens: tl.tensor, spans: tl.tensor, pitch: tl.tensor, SPANS: tl.constexpr, TOKENS: tl.constexpr,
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
                scales *= tl.load(OTHERS + token, mask & (token < tokens), 0.0)
            if writes:
                tl.store(FACTORS + span * pitch + token, scales * (1 / tops), mask)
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


def along_rows(x: Scaled) -> tuple[Tensor, Tensor]:
    """Factors of at most 1 in float16, and the one scale that each token is then left with."""
    (spans, pitch), tokens = x.scales.shape, len(x.values)
    factors, tops = torch.empty_like(x.scales, dtype=torch.float16), x.scales.new_empty(tokens, dtype=torch.float32)
    fp8_level.configure(8, SPANS=128, TOKENS=64)(pitch // 64, x.scales, None, None, factors, tops, tokens, spans, pitch)
    return factors, tops


def over_tokens(scales: Tensor, others: Tensor, starts: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The same for its scales, by span or by row, times the other operand's. Each span is left with one.

    Given each expert's first tile of 128 tokens and then their end, each expert is.
    """
    tokens, spans = len(others), len(scales) if scales.dim() == 2 else 1
    factors = scales.new_empty((spans, pitch := padded(tokens)), dtype=torch.float16)
    tops = others.new_empty(spans if starts is None else len(starts) - 1)
    launch = fp8_level.configure(16, SPANS=1, TOKENS=8192)
    launch(len(tops), scales, others, starts, factors, tops, tokens, spans, pitch)
    return factors, tops
