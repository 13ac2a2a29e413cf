"""Rounds a matrix a column at a time, and lets the later columns make up for each error, as GPTQ does (Frantar et al.).

With H = XᵀX for the layer's inputs X, and E the weight's error, the output's squared error is tr(E H Eᵀ). Write
H = R Rᵀ with R upper triangular. Then it is the sum over the columns j of |Σ_{i ≤ j} E_i R_ij|², and rounding
`W_j + Σ_{i < j} E_i R_ij / R_jj` makes each term least in turn. The columns with the largest inputs go first.
"""

import torch
from torch import Tensor

from fusewright.quant import formats

_BLOCK = 128
_DAMPING, _FEW = 0.01, 0.5


def _factor(second: Tensor, tokens: Tensor) -> Tensor:
    """R. The fewer the tokens, the less their correlations are trusted. A dead channel is rounded to the nearest."""
    diagonal = second.diagonal(dim1=1, dim2=2).clone()
    typical = diagonal.median(1, keepdim=True).values
    floor = torch.where(typical > 0, typical, diagonal.mean(1, keepdim=True))
    damping = (diagonal + torch.where(floor > 0, floor, 1)) * (
        _DAMPING + _FEW * second.shape[1] / tokens.clamp(min=1)[:, None]
    )
    for growth in (1, 10, 100, 1e4):
        damped = second.flip(1, 2)
        damped.diagonal(dim1=1, dim2=2).add_(damping.flip(1), alpha=growth)
        lower, failures = torch.linalg.cholesky_ex(damped)
        if not failures.any():
            return lower.flip(1, 2)
    raise ValueError("a layer's inputs are too large to calibrate on; check the model's weights")


def _columns(x: Tensor, order: Tensor) -> Tensor:
    return x.gather(2, order[:, None].expand(-1, x.shape[1], -1))


def compensated(
    format: str, weight: Tensor, scales: Tensor | None, second: Tensor, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """The levels and the scales, for a stack of float32 `[out, in]` matrices.

    Args:
        scales: None for 4 bits, whose scales are searched here.
        second: XᵀX of each, over its `tokens`.
    """
    importance, width = second.diagonal(dim1=1, dim2=2), weight.shape[2]
    order = importance.argsort(dim=1, descending=True, stable=True)
    back, factor = order.argsort(1), _factor(_columns(_columns(second, order).mT, order), tokens)
    if scales is None:
        scales = formats.group_scales(format, weight, importance + importance.mean(1, keepdim=True) * _DAMPING + 1e-30)
    factor /= factor.diagonal(dim1=1, dim2=2)[:, None].clone()
    errors, steps = (
        _columns(x, order).mT.contiguous() for x in (weight, formats.spread(scales, width).expand_as(weight))
    )
    levels = torch.empty_like(errors)
    for start in range(0, width, _BLOCK):
        end = min(start + _BLOCK, width)
        wanted = errors[:, start:end].baddbmm(factor[:, :start, start:end].mT, errors[:, :start])
        for column in range(start, end):
            levels[:, column] = level = formats.nearest(format, wanted[:, column - start] / steps[:, column])
            error = errors[:, column].addcmul_(level, steps[:, column], value=-1)
            wanted[:, column - start + 1 :].addcmul_(factor[:, column, column + 1 : end, None], error[:, None])
    return _columns(levels.mT, back), scales
