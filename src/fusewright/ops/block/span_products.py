"""FP8 products in the native extension, which take their operands as the kernels before them emit them.

An MLP's inner activations never exist in floats. The two products that make them round them in their epilogues, by
spans, and the other four read them as they lie. So do the weights' gradients of attention and experts.
"""

from typing import Any

import torch
from torch import Tensor

from fusewright.ops.block import extensions
from fusewright.ops.fp8 import spans
from fusewright.ops.fp8.kernels import turn
from fusewright.ops.fp8.products import E4M3, Scaled, padded
from fusewright.ops.projection.fp8_products import Fp8Products
from fusewright.ops.projection.tape import Tape


def _emit(x: Scaled, weights: tuple[Any, Any], scales: Tensor, result: Scaled, slopes: Any, activation: int) -> None:
    tensors = *x[:2], *weights, scales, *result[:2], *(slopes or (None, None))[:2]
    extensions.CUDA.load().fp8_product.default(*tensors, activation, extensions.BAND_ROWS)


def activate(activation: str, x: Scaled, weights: Scaled, with_slopes: bool) -> tuple[Scaled, Scaled | None]:
    """The gated value of `x @ [gate; up].T`, and its slopes."""
    tokens, inner = len(x.values), len(weights.values) // 2
    hidden = spans.empty(x.values, tokens, inner)
    slopes = spans.empty(x.values, tokens, 2 * inner, inner) if with_slopes else None
    gate, up = weights.values.chunk(2)
    _emit(x, (gate, up), weights.scales, hidden, slopes, extensions.ACTIVATIONS.index(activation))
    return hidden, slopes


def chain(grad: Scaled, turned: Scaled, slopes: Scaled) -> Scaled:
    """The gradient of `[gate | up]`, from that of the MLP's result and down's turned weight."""
    found = spans.empty(grad.values, *slopes.values.shape)
    _emit(grad, (turned.values, None), turned.scales, found, slopes, 0)
    return found


def product(a: Scaled, b: Scaled, unturned: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """`a @ b.T` in bfloat16, where a is in spans. Meanwhile it can turn FP8 values of the result's shape."""
    out = a.values.new_empty((len(a.values), len(b.values)), dtype=torch.bfloat16)
    turned = None if unturned is None else unturned.new_empty((len(b.values), padded(len(out))))
    tensors = a.values, *spans.level_rows(a), *b[:2], out, False, None, None, unturned, turned
    extensions.CUDA.load().span_product.default(*tensors, extensions.BAND_ROWS)
    return out, turned


def over_tokens(
    a: Tensor, levels: spans.Levels, turned: Tensor, dtype: torch.dtype, is_flipped: bool,
    powers: Tensor | None = None, experts: tuple[Tensor, Tensor] | None = None,
) -> Tensor:  # fmt: skip
    """`(turned @ a).T * powers`, or flipped `turned @ a * powers`. Given their starts and tiles, each expert's."""
    count, shape = len(experts[0]) - 1 if experts else 1, (a.shape[1], len(turned))
    written = torch.bfloat16 if dtype is torch.bfloat16 else torch.float32
    out = a.new_empty((count, *(shape[::-1] if is_flipped else shape)), dtype=written)
    tensors = a, *levels[:2], turned, powers, out, is_flipped, *(experts or (None, None)), None, None
    extensions.CUDA.load().span_product.default(*tensors, extensions.BAND_ROWS)
    return (out if experts else out.resize_(out.shape[1:])).to(dtype)


def grad_weight(grad: Scaled, x: Scaled, dtype: torch.dtype, turned: Tensor | None = None) -> Tensor:
    """As in fp8/products.py, but one operand is read as it lies: one in spans, or else x if it is in FP8.

    The other is turned, unless it comes `turned`.
    """
    is_flipped = grad.scales.dim() == 1 and x.values.dtype is E4M3
    a, b = (x, grad) if is_flipped else (grad, x)
    levels = spans.level_tokens(a.scales, b.scales, b.values.dtype is not E4M3)
    if turned is None:
        turned = a.values.new_empty((b.values.shape[1], padded(len(b.values))))
        turn(b.values, levels.others, turned)
    return over_tokens(a.values, levels, turned, dtype, is_flipped, x.powers)


class NativeGradients(Fp8Products):
    def _grad_weight(self, grad: Scaled, x: Scaled, dtype: torch.dtype, tape: Tape) -> Tensor:
        return grad_weight(grad, x, dtype, tape.entries.pop((self.name, "turned"), None))


class SpanProducts(NativeGradients):
    """An MLP's, without adapters and biases. Gate and up `activate` for `forward`; down `chain`s for `grad_input`."""

    def activate(self, activation: str, x: Tensor | Scaled, tape: Tape) -> tuple[Scaled, Scaled | None]:
        return activate(activation, *self.forward_operands(x, tape), tape.keeps)

    def chain(self, grad: Tensor | Scaled, slopes: Scaled, tape: Tape) -> Scaled:
        return chain(*self.backward_operands(grad, tape), slopes)

    def forward(self, x: Any, tape: Tape, onto: Tensor | None = None) -> Tensor:
        return product(*self.forward_operands(x, tape))[0]

    def grad_input(self, grad: Any, tape: Tape) -> Tensor:
        kept = tape.entries.get((self.name, "values")) if any([one.is_trained for one in self.projections]) else None
        dx, turned = product(*self.backward_operands(grad, tape), kept)
        if turned is not None:
            tape.entries[self.name, "turned"] = turned
        return dx
