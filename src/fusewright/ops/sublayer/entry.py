"""The norm that a sublayer starts with. Its result is not kept: the backward kernel writes it again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.norm import launchers
from fusewright.ops.sublayer.linears import Gradients, reads_input
from fusewright.ops.sublayer.reference import norm_options


def normalise(
    options: Any, x: Tensor, weight: Tensor, dtype: torch.dtype, copy: Tensor | None, dry: bool
) -> tuple[Tensor, Tensor]:
    """The result as a matrix, and its statistics. `copy` gets x, so that a product can add to it in place."""
    rows = x.flatten(0, -2)
    (normed,), (stats,) = launchers.forward(norm_options(options, dtype), rows, None, None, weight, None, dry, copy)
    return normed, stats


def gradients(
    options: Any,
    products: Gradients,
    saved: tuple[Tensor, Tensor, Tensor],
    residual_grad: Tensor | None,
    needs: Sequence[bool],
    dry: bool,
) -> list[Tensor | None]:
    """Of x, the norm's weight and the products' parameters. `saved` is x, that weight and the statistics."""
    x, weight, stats = saved
    dtype, wanted = products.grad.dtype, reads_input(products.needs)
    if not (needs[0] or needs[1]):
        normed = normalise(options, x, weight, dtype, None, dry)[0] if wanted else None
        return [None, None, *products.of_parameters(normed)]
    grads = [products.of_input()] if residual_grad is None else [products.of_input(), residual_grad]
    normed = torch.empty_like(grads[0]) if wanted else None
    dx, _, _, dweight, _ = launchers.backward(
        norm_options(options, dtype), grads, (x, None, weight, None, stats), (needs[0], False, False, needs[1], False),
        dry, normed,
    )  # fmt: skip
    del grads
    return [dx, dweight, *products.of_parameters(normed)]
