"""The torch backend of FP8 products. It rounds as the kernels do, and multiplies in floats."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewright.ops.fp8.products import Steps, rounded


def _round(matrices: Sequence[Tensor], values: Tensor, scales: Tensor) -> None:
    wide = torch.cat([*matrices]).float()
    peak = wide.abs().amax(1)
    fraction, exponent = torch.frexp(peak.clamp(min=2**-118))
    scales.copy_(torch.exp2(exponent - 9.0 + (fraction > 448 / 512)).where(peak.isfinite(), torch.nan))
    values.copy_(wide / scales[:, None])


def _turn(source: Tensor, factors: Tensor, out: Tensor) -> None:
    out[:, : len(source)] = (source.float() * factors[:, None]).to(out.dtype).t()
    out[:, len(source) :] = 0


def _turn_weights(matrices: Sequence[Tensor], scales: Tensor, values: Tensor, largest: Tensor) -> None:
    _turn(torch.cat([*matrices]), largest.fill_(scales.max())[:1].reciprocal(), values)


def _balance(first: Tensor, second: Tensor, is_floats: bool) -> list[Tensor]:
    exponents = first.log2().round() + second.log2().round()
    gap = (exponents - (top := exponents.max())).clamp(min=-120)
    left, right, *totals = [torch.exp2(part(whole / 2)) for whole in (gap, top) for part in (torch.floor, torch.ceil)]
    return [left, right / second if is_floats else right, *totals]


def multiply(a: Tensor, b: Tensor, first: Tensor, second: Tensor, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    out = torch.mm(a.float(), b.float().t()).mul_(first.reshape(-1, 1)).mul_(second)
    return (out if bias is None else out.add_(bias)).to(dtype)


STEPS = Steps(_round, _turn_weights, _turn, _balance, multiply, multiply)


def as_rounded(x: Tensor) -> Tensor:
    """In its own dtype, with a scale for each row as it is stored."""
    if x.dim() > 2 and x.stride(-1) != 1 and x.stride(-2) == 1:
        return as_rounded(x.mT).mT
    values, scales, *_ = rounded(STEPS, x.flatten(0, -2))
    return (values.float() * scales[:, None]).to(x.dtype).view(x.shape)
