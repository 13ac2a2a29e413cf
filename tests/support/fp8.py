"""FP8's definition in float64, with no code of the product's: rounding is a search of E4M3's 127 magnitudes."""

import torch

_MAGNITUDES = torch.tensor([(8 * (code > 7) + code % 8) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)])


def rounded(x):
    """Each row, over the least power of two that brings it within 448. Ties go to the even code."""
    x, levels = x.detach().double(), _MAGNITUDES.double().to(x.device)
    peaks = x.abs().amax(-1, keepdim=True).cpu()  # a GPU's powers are inexact, which would break ties
    scales = (2 ** (peaks / 448).log2().ceil().clamp(min=-126)).to(x.device)
    size = (x.abs() / scales).contiguous()
    above = torch.searchsorted(levels, size).clamp(1, 126)
    middle = (levels[above] + levels[above - 1]) / 2
    code = above - ((size < middle) | ((size == middle) & (above % 2 == 1))).long()
    return levels[code] * x.sign() * scales


class Linear(torch.autograd.Function):
    """Exact products of the rounded operands."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.operands = rounded(x), rounded(weight)
        return (ctx.operands[0] @ ctx.operands[1].T).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (x, weight), rows = ctx.operands, rounded(grad)
        return (rows @ weight).to(grad.dtype), (rows.flatten(0, -2).T @ x.flatten(0, -2)).to(grad.dtype)


def linear(x, weight, bias=None):
    y = Linear.apply(x, weight)
    return y if bias is None else y + bias


class Sloped(torch.autograd.Function):
    """An elementwise function of one or two matrices, whose derivatives are rounded side by side."""

    @staticmethod
    def forward(ctx, function, *parts):
        with torch.enable_grad():
            y = function(*(parts := [part.detach().requires_grad_() for part in parts]))
            ctx.slopes = rounded(torch.cat(torch.autograd.grad(y.sum(), parts), -1)).chunk(len(parts), -1)
        return y.detach()

    @staticmethod
    def backward(ctx, grad):
        return None, *[(slope * grad).to(grad.dtype) for slope in ctx.slopes]
