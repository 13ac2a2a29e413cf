"""The triton backend of `gated_mlp`: three products around the GLU kernel, as one autograd node.

Beside the separate ops it saves the pass that adds the two input gradients, and spares the host a dozen nodes.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.activation import kernels, product_kernel
from fusewright.ops.activation.reference import GluOptions
from fusewright.ops.common import add_product_
from fusewright.runtime.autograd import Tensors, differentiable


def _forward(
    options: GluOptions, x: Tensor, gate_weight: Tensor, up_weight: Tensor | None, down_weight: Tensor, dry: bool
) -> tuple[list[Tensor], list[Tensor]]:
    x = x.contiguous()
    gate, up = F.linear(x, gate_weight), None if up_weight is None else F.linear(x, up_weight)
    hidden = kernels.forward(options, gate, up, dry)[0][0]
    return [F.linear(hidden, down_weight)], [hidden, gate] if up is None else [hidden, gate, up]


def _save(inputs: Sequence[Any], outputs: list[Tensor], extras: list[Tensor]) -> Tensors:
    """Only what the wanted gradients read: with frozen weights, that is neither x nor the gated value."""
    x, gate_weight, up_weight, down_weight = inputs
    keep_x = gate_weight.requires_grad or (up_weight is not None and up_weight.requires_grad)
    hidden = extras[0] if down_weight.requires_grad else None
    return x if keep_x else None, gate_weight, up_weight, down_weight, hidden, extras[1], (*extras, None)[2]


def _backward(
    options: GluOptions, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    x, gate_weight, up_weight, down_weight, hidden, gate, up = saved
    dy = grads[0].reshape(-1, down_weight.shape[0])
    ddown = torch.mm(dy.t(), hidden.view(dy.shape[0], down_weight.shape[1])) if needs[3] else None
    wanted = needs[0] or needs[1], up is not None and (needs[0] or needs[2])
    if not any(wanted):
        return None, None, None, ddown

    rows = dy.shape[0]
    gate, up = gate.view(rows, gate.shape[-1]), None if up is None else up.view(rows, up.shape[-1])
    parts: Any
    if not dry and up is not None and all(wanted) and product_kernel.takes(dy, down_weight, gate, up):
        parts = product_kernel.run(options.activation, dy, down_weight, gate, up)
    else:
        parts = kernels.backward(options, [torch.mm(dy, down_weight)], (gate, up), wanted, dry)
    dx = None
    if needs[0]:
        dx = torch.mm(parts[0], gate_weight)
        if up is not None:
            add_product_(dx, parts[1], up_weight)
        dx = dx.view(*grads[0].shape[:-1], gate_weight.shape[1])
    if x is not None:
        x = x.reshape(rows, x.shape[-1])
    dgate = torch.mm(parts[0].t(), x) if needs[1] else None
    return dx, dgate, torch.mm(parts[1].t(), x) if needs[2] else None, ddown


_mlp = differentiable("gated_mlp", inputs=4, options=GluOptions, forward=_forward, save=_save, backward=_backward)


def gated_mlp(
    options: GluOptions, x: Tensor, gate_weight: Tensor, up_weight: Tensor | None, down_weight: Tensor
) -> Tensor:
    return _mlp(options, x, gate_weight, up_weight, down_weight)[0]
