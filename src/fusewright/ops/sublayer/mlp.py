"""The kernel backends of `gated_mlp`. Of the activations, the backward pass keeps only x, the gate and up."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from fusewright.ops.sublayer import entry, linears, products
from fusewright.ops.sublayer.linears import Gradients
from fusewright.ops.sublayer.reference import SLOTS, Linear, MlpOptions, linears_of
from fusewright.runtime.autograd import Tensors, differentiable

_INNER = slice(2, 2 + 2 * SLOTS)
_DOWN = slice(2 + 2 * SLOTS, 2 + 3 * SLOTS)


def _forward(
    native: bool, options: MlpOptions, x: Tensor, norm_weight: Tensor | None, *tensors: Any, dry: bool
) -> tuple[list[Tensor], list[Tensor], Callable[[], object]]:
    *inner, down = linears_of(tensors, options.scales)
    dtype, count = down.weight.dtype, math.prod(x.shape[:-1])  # `Size.numel` would fix a symbolic token count
    y = x.new_empty((*x.shape[:-1], down.weight.shape[0]), dtype=x.dtype if options.adds else dtype)
    rows, out, stats = x.reshape(count, x.shape[-1]), y.data.view(count, y.shape[-1]), []
    if norm_weight is not None:
        rows, found = entry.normalise(options, rows, norm_weight, dtype, out if options.adds else None, dry)
        stats.append(found)
    lows = linears.lower(rows, inner)
    parts, hidden = products.forward(options, rows, inner, lows, native, dry)
    last = linears.lower(hidden, [down])

    def finish() -> object:
        if out.dtype is dtype:
            return linears.project(hidden, [down], last, out, options.adds)
        return out.add_(linears.project(hidden, [down], last))

    return [y], [parts, *stats, *lows, *last] if options.learns else [], finish


def _save(inputs: Sequence[Any], outputs: list[Tensor], extras: list[Tensor]) -> Tensors:
    is_read = inputs[1] is not None or any(t is not None and t.requires_grad for t in inputs[_INNER][::2])
    return inputs[0] if is_read else None, *inputs[1:], *extras


def _through_down(
    native: bool, options: MlpOptions, dy: Tensor, down: Linear, parts: Tensor, lows: Any, needs: Any, dry: bool
) -> tuple[Tensor, list[Tensor | None]]:
    found = Gradients(dy.reshape(parts.shape[0], dy.shape[-1]).to(parts.dtype).contiguous(), [down], lows, needs)
    dparts, hidden = products.backward(options, found, parts, native, dry)
    return dparts, found.of_parameters(hidden)


def _backward(
    native: bool, options: MlpOptions, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    x, norm_weight, dy = saved[0], saved[1], grads[0]
    *inner, down = linears_of(saved[2:], options.scales)
    parts, *lows = saved[_DOWN.stop :]
    stats = None if norm_weight is None else lows.pop(0)
    last = [] if down.lora_a is None else [lows.pop()]
    dparts, ddown = _through_down(native, options, dy, down, parts, last, needs[_DOWN], dry)
    found = Gradients(dparts, inner, lows, needs[_INNER])
    if stats is not None:
        return *entry.gradients(
            options, found, (x, norm_weight, stats), dy if options.adds else None, needs, dry
        ), *ddown
    width = inner[0].weight.shape[1]
    dx = found.of_input().view(*dy.shape[:-1], width) if needs[0] else None
    return dx, None, *found.of_parameters(None if x is None else x.reshape(parts.shape[0], width)), *ddown


def _backend(name: str, native: bool) -> Callable[..., tuple[Tensor, ...]]:
    forward, backward = partial(_forward, native), partial(_backward, native)
    return differentiable(
        name, inputs=_DOWN.stop, options=MlpOptions, forward=forward, save=_save, backward=backward, late=True
    )


in_triton, in_native = _backend("gated_mlp", False), _backend("native_gated_mlp", True)
