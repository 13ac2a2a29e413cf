"""The delta rule on sequences that are split over ranks. No rank waits for another's tokens to be worked through.

The rule is linear in the state S that enters a rank's tokens, and in v:

    S' = M S + B        o = P S + (o for S = 0)

So each rank finds B from S = 0, and M and P from S = I and v = 0. One gather of M and B then gives every rank its S,
and one of Mᵀ and Pᵀ do gives the gradient of its S'. That costs two more forward passes, and keeps P, the size of k.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.common import compute_dtype, without_autocast
from fusewright.ops.kda.options import DeltaOptions
from fusewright.ops.packing import end_to_end
from fusewright.ops.split import Pieces, Split
from fusewright.runtime.autograd import forbid_second_derivative


def _arriving(split: Split, passed: Tensor, added: Tensor, is_forward: bool) -> Tensor:
    """What the ranks before this one leave, or those after it. Each multiplies by `passed`, and adds."""
    size, state = passed.shape[-1], torch.zeros_like(added)
    everyone = split.gathered(torch.cat([passed, added], -1))
    with without_autocast(added):
        for rank in range(split.rank) if is_forward else range(split.ranks - 1, split.rank, -1):
            matrix, term = everyone[rank, ..., :size], everyone[rank, ..., size:]
            state = term + torch.where(matrix.any((-2, -1), keepdim=True), matrix @ state, 0)  # NaN stops there too
    return state


class _Leaving(torch.autograd.Function):
    """Gives the state that leaves this rank the gradient that later ranks find for it."""

    @staticmethod
    def forward(ctx: Any, o: Tensor, leaving: Tensor, reads: Tensor, passed: Tensor, split: Split) -> Tensor:
        ctx.split = split
        ctx.save_for_backward(reads, passed)
        return o.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        forbid_second_derivative("the delta rule with a group", "")
        reads, passed = ctx.saved_tensors
        dtype = grad.dtype if grad.dtype is torch.bfloat16 else passed.dtype  # float16 would overflow
        with without_autocast(grad):
            own = torch.einsum("bthk,bthv->bhkv", reads.to(dtype), grad.to(dtype))
        return grad, _arriving(ctx.split, passed.mT, own.to(passed.dtype), False), None, None, None


@torch._disable_dynamo
def across_ranks(op: Callable[..., Any], pieces: Pieces, options: DeltaOptions, *tensors: Any) -> Tensor:
    """`tensors` are a backend's, from q to dt_bias."""
    (q, k, v, g, beta), gate = map(end_to_end, tensors[:5]), tensors[5:]
    split, bounds, first, last, _, (last_first, first_last) = pieces
    options, shape = options._replace(v_first=False, final_state=True), tensors[2].shape
    heads, size = shape[2], k.shape[3]
    with torch.no_grad():
        added = op(options, q, k, v, g, beta, *gate, None, bounds[first_last:])[1][last - first_last]
        identity = torch.eye(size, dtype=compute_dtype(q.dtype, v.dtype), device=q.device)
        initial = pieces.initial(identity.expand(split.rows, heads, -1, -1))[: last_first + 1]
        nothing = v.new_zeros((*v.shape[:3], size))
        reads, passed, _ = op(options, q, k, nothing, g, beta, *gate, initial, bounds[: last_first + 2])
        del nothing, initial
        passed = torch.where((first == last).view(-1, 1, 1, 1), passed[first], 0)
        initial = pieces.initial(_arriving(split, passed, added, True))
    o, final, _ = op(options, q, k, v, g, beta, *gate, initial, bounds)
    return _Leaving.apply(o.view(shape), final[last], reads.view(*shape[:3], size), passed, split)  # type: ignore[no-any-return]
