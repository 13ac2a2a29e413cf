"""FLA's `_bwd` functions, from a differentiable op. Each runs the forward pass again."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def gradients(
    function: Callable[..., Sequence[Tensor | None]], inputs: Sequence[Tensor | None], upstream: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """One for each input, and None where that is None. It works inside a custom op too, where autograd is off."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
        loss = torch.zeros(())
        for result, grad in zip(function(*leaves), upstream, strict=True):
            if result is not None and grad is not None:
                loss = loss + (result * grad.detach()).sum()
        found = iter(torch.autograd.grad(loss, [x for x in leaves if x is not None], materialize_grads=True))
    return [None if x is None else next(found).clone(memory_format=torch.contiguous_format) for x in leaves]
