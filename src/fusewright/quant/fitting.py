"""Fits each channel's scale to a model of the rounding noise, which one alpha for all channels can only approximate.

Rounding a row adds noise in proportion to its largest entry. So with `x / s` and `W * s`, a layer's squared error is

    mean_t max_j(x_tj / s_j)² * sum_oj (W_oj s_j)²  +  sum_o max_j(W_oj s_j)² * mean_t sum_j (x_tj / s_j)²

The first maximum becomes a 4-norm of the channels' fourth moments, and the second an 8-norm. Moments take in every
calibration token and need no memory, where a fit to sampled rows does far worse on new text.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_STEPS = 30


class Statistics(NamedTuple):
    """Of one layer that reads the scaled channels."""

    channels: Tensor
    moments: Tensor
    """`[2, in]`: the mean second and fourth powers of its input, relative to its output."""
    column_squares: Tensor
    weight: Tensor
    """Some of its rows."""
    height: int


def fit(readers: Sequence[Statistics], width: int) -> Tensor:
    """A channel without input or weights gets 1, the median."""
    device = readers[0].channels.device
    layers: list[Any] = [
        (channels, *(x.to(device).double() for x in (*moments, columns, weight.double() ** 8)), height / len(weight))
        for channels, moments, columns, weight, height in readers
    ]
    scales = torch.ones(width, dtype=torch.float64, device=device)
    for _ in range(_STEPS):
        falling, rising = torch.zeros(2, width, dtype=torch.float64, device=device)
        for channels, second, fourth, columns, eighth, repeats in layers:
            s = scales[channels]
            peaks, weights, inputs = fourth / s**4, columns * s**2, second / s**2
            peak, rows = peaks.sum().sqrt() + 1e-100, eighth @ s**8 + 1e-200
            row_peaks, shares = repeats * (rows**0.25).sum(), repeats * (rows**-0.75 @ eighth) * s**8
            falling.index_add_(0, channels, peaks / peak * weights.sum() + inputs * row_peaks)
            rising.index_add_(0, channels, peak * weights + shares * inputs.sum())
        # The two sides of the gradient by log s. Their ratio falls at most as s**-12, so these steps are stable.
        live = (falling > 0) & (rising > 0)
        if not live.any():
            break
        scales = scales * (falling / rising) ** 0.1
        scales = torch.where(live, scales / scales[live].median(), 1)
    return scales.float().clamp_(1e-3, 1e3)
