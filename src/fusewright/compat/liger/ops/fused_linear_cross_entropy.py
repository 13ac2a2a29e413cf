"""The two passes of Liger's fused loss, for a caller's own autograd function.

Axolotl wraps them to keep them from the compiler. That has no effect on the loss itself, which compiles.
"""

from typing import Any

import torch
from torch import Tensor

from fusewright.compat.liger.transformers.functional import CrossEntropyOutput, liger_fused_linear_cross_entropy
from fusewright.ops.head.targets import Reduction

__all__ = ["fused_linear_cross_entropy_backward", "fused_linear_cross_entropy_forward"]


def fused_linear_cross_entropy_forward(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    ce_weight: Tensor | None = None,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None,
    use_token_scaling: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    ce_impl: Any = None,
    ce_mode: Any = None,
    token_grad_output: Tensor | None = None,
    compute_gradients: bool | None = None,
    weight_requires_grad: bool | None = None,
    chunk_mem_const: int = 1,
) -> tuple[Tensor | None, ...]:
    """The fields of `CrossEntropyOutput`, then the gradients of the input, the weight and the bias.

    If the input needs no gradient, they are zero, None and None.
    """
    if token_grad_output is not None and reduction != "none":
        raise ValueError(f"token_grad_output is given, and reduction is {reduction!r}; pass reduction='none' with it")
    trains = _input.requires_grad if compute_gradients is None else compute_gradients
    trains_weight = weight.requires_grad if weight_requires_grad is None else weight_requires_grad
    x, weight = _input.detach().requires_grad_(trains), weight.detach().requires_grad_(trains and trains_weight)
    bias = None if bias is None else bias.detach().requires_grad_(trains)
    with torch.enable_grad():
        found = liger_fused_linear_cross_entropy(
            x, weight, target, bias, ce_weight, ignore_index, lse_square_scale, label_smoothing, reduction, softcap,
            return_z_loss, accum_dtype, use_token_scaling, return_token_accuracy, return_predicted_tokens,
        )  # fmt: skip
    found = found if isinstance(found, CrossEntropyOutput) else CrossEntropyOutput(found)
    if trains:
        found.loss.backward(torch.ones_like(found.loss) if token_grad_output is None else token_grad_output)
    results = (None if field is None else field.detach() for field in vars(found).values())
    return *results, x.grad if trains else torch.zeros_like(x), weight.grad, None if bias is None else bias.grad


def fused_linear_cross_entropy_backward(
    grad_output: Tensor, grad_input: Tensor, grad_weight: Tensor | None, grad_bias: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Copies of the three gradients, times the loss's own, which is one number."""
    scale = grad_output.reshape(())
    return tuple(None if grad is None else grad * scale for grad in (grad_input, grad_weight, grad_bias))
