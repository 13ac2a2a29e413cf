"""The products of linear layers that read one matrix. Their results lie side by side in another."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.sublayer.reference import SLOTS, Linear
from fusewright.runtime import carried, late_products

_LEAST_ROWS, _MOST_BYTES = 1024, 2**24
"""Where copying the weights together costs less than the launches and the part-filled waves that it saves."""


def _stacked(x: Tensor, linears: Sequence[Linear], made: Callable[..., Tensor]) -> Tensor | None:
    if len(linears) == 1:
        return linears[0].weight
    weights = [linear.weight for linear in linears]
    size = sum([weight.numel() for weight in weights]) * x.itemsize
    return made(torch.cat, weights) if x.shape[0] >= _LEAST_ROWS and size <= _MOST_BYTES else None


def _columns(joined: Tensor, linears: Sequence[Linear]) -> Sequence[Tensor]:
    return [joined] if len(linears) == 1 else joined.split_with_sizes([one.weight.shape[0] for one in linears], 1)


def has_additions(linears: Sequence[Linear]) -> bool:
    return any(linear.bias is not None or linear.lora_a is not None for linear in linears)


def lower(x: Tensor, linears: Sequence[Linear]) -> list[Tensor]:
    """`x @ lora_a.T` for each adapter. An empty list has no adapter."""
    return [torch.mm(x, linear.lora_a.t()) for linear in linears if linear.lora_a is not None]


def project(x: Tensor, linears: Sequence[Linear], lows: Sequence[Tensor], out: Any = None, adds: bool = False) -> Any:
    """The results, which a given `out` gets or `adds`. The large product comes last, which hides its read of `out`."""
    if not has_additions(linears) and (weight := _stacked(x, linears, carried.keep)) is not None:
        return torch.mm(x, weight.t()) if out is None else out.addmm_(x, weight.t(), beta=adds)
    if out is None:
        out = x.new_empty((x.shape[0], sum([linear.weight.shape[0] for linear in linears])))
    remaining = iter(lows)
    for linear, part in zip(linears, _columns(out, linears), strict=True):
        begun = adds
        if linear.lora_a is not None:
            part.addmm_(next(remaining), linear.lora_b.t(), beta=begun, alpha=linear.scale)
            begun = True
        if linear.bias is not None and not begun:
            torch.addmm(linear.bias, x, linear.weight.t(), out=part)
        else:
            (part if linear.bias is None else part.add_(linear.bias)).addmm_(x, linear.weight.t(), beta=begun)
    return out


def _product(a: Tensor, b: Tensor, scale: float) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1])).addmm_(a, b, beta=0, alpha=scale)


class Gradients:
    """Of a group's input and parameters, from `grad`, that of its results. `needs` has an entry for each slot."""

    def __init__(self, grad: Tensor, linears: Sequence[Linear], lows: Sequence[Tensor], needs: Sequence[bool]) -> None:
        self.grad, self.linears, self.lows, self.needs = grad, linears, lows, needs
        self.dlows = [
            _product(part, linear.lora_b, linear.scale)
            for linear, part in (zip(linears, _columns(grad, linears), strict=True) if lows else ())
            if linear.lora_a is not None
        ]

    def of_input(self) -> Any:
        grad, linears, dx = self.grad, self.linears, None
        if self.lows:
            adapters = [linear.lora_a for linear in linears if linear.lora_a is not None]
            dx = torch.mm(torch.cat(self.dlows, 1), torch.cat(adapters))
        if (weight := _stacked(grad, linears, carried.reuse)) is not None:
            return torch.mm(grad, weight) if dx is None else dx.addmm_(grad, weight)
        for linear, part in zip(linears, _columns(grad, linears), strict=True):
            dx = torch.mm(part, linear.weight) if dx is None else dx.addmm_(part, linear.weight)
        return dx

    def of_parameters(self, x: Any) -> list[Tensor | None]:
        """`x` may be None unless `reads_input(needs)`."""
        linears, needs = self.linears, self.needs
        results: list[Tensor | None] = [None] * len(needs)
        together = all(needs[: SLOTS * len(linears) : SLOTS])
        if together and not late_products.put_off([linear.weight for linear in linears], self.grad.t(), x):
            joined = torch.mm(self.grad.t(), x)
            rows = [joined] if len(linears) == 1 else joined.split_with_sizes([one.weight.shape[0] for one in linears])
            results[: SLOTS * len(linears) : SLOTS] = rows
        if together and not has_additions(linears):
            return results
        adapters = zip(self.lows, self.dlows, strict=True)
        for index, (linear, part) in enumerate(zip(linears, _columns(self.grad, linears), strict=True)):
            at = SLOTS * index
            if needs[at] and not together:
                results[at] = torch.mm(part.t(), x)
            if needs[at + 1]:
                results[at + 1] = part.sum(0)
            if linear.lora_a is not None:
                low, dlow = next(adapters)
                results[at + 2] = torch.mm(dlow.t(), x) if needs[at + 2] else None
                results[at + 3] = _product(part.t(), low, linear.scale) if needs[at + 3] else None
        return results


def reads_input(needs: Sequence[bool]) -> bool:
    """Whether a weight or a `lora_a` needs its gradient."""
    return any(needs[::2])
