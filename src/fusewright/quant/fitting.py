"""Fits each channel's scale to a model of the rounding noise, which one alpha for all channels can only approximate.

Rounding a row adds noise in proportion to its largest entry. So with `x / s` and `W * s`, a layer's squared error is

    mean_t max_j(x_tj / s_j)² * sum_oj (W_oj s_j)²  +  sum_o max_j(W_oj s_j)² * mean_t sum_j (x_tj / s_j)²

The first maximum becomes a 4-norm of the channels' fourth moments, and the second an 8-norm. Moments take in every
calibration token and need no memory, where a fit to sampled rows does far worse on new text.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_STEPS = 30
_TINY = 1e-30


class Statistics(NamedTuple):
    """Of one layer that reads the scaled channels."""

    channels: Tensor
    moments: Tensor
    """`[2, in]`: the mean second and fourth powers of its input, relative to its output."""
    column_squares: Tensor
    weight: Tensor
    """Some of its rows."""
    height: int


def _terms(reader: Statistics) -> tuple[Tensor, ...]:
    """Apple's GPUs lack float64. Relative to its row's largest entry, an eighth power stays in float32's range."""
    channels, moments, columns, weight, height = reader
    moments, columns, weight = (x.to(channels.device, torch.float32) for x in (moments, columns, weight))
    tops = weight.abs().amax(1).clamp(min=_TINY)
    return channels, *moments, columns, (weight / tops[:, None]) ** 8, tops**2 * (height / len(weight))


def fit(readers: Sequence[Statistics], width: int) -> Tensor:
    """A channel without input or weights gets 1, the median."""
    device, layers = readers[0].channels.device, list(map(_terms, readers))
    scales = torch.ones(width, dtype=torch.float32, device=device)
    for _ in range(_STEPS):
        falling, rising = scales.new_zeros(2, width)
        for channels, second, fourth, columns, eighth, squared_tops in layers:
            s = scales[channels]
            peaks, weights, inputs = fourth / s**4, columns * s**2, second / s**2
            peak, rows = peaks.sum().sqrt() + _TINY, eighth @ s**8 + _TINY
            row_peaks, shares = squared_tops @ rows**0.25, (squared_tops * rows**-0.75) @ eighth * s**8
            falling.index_add_(0, channels, peaks / peak * weights.sum() + inputs * row_peaks)
            rising.index_add_(0, channels, peak * weights + shares * inputs.sum())
        # The two sides of the gradient by log s. Their ratio falls at most as s**-12, so these steps are stable.
        steps = falling**0.1 / rising**0.1
        live = (steps > 0) & steps.isfinite()
        if not live.any():
            break
        scales = scales * steps
        scales = torch.where(live, scales / scales[live].median(), 1).clamp_(1e-3, 1e3)
    return scales
