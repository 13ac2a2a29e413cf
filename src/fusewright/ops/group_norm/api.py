"""`group_norm`: validation, then dispatch."""

import math

from torch import Tensor

from fusewright.ops.common import check_companion, check_float
from fusewright.ops.group_norm.reference import GroupOptions
from fusewright.runtime.dispatch import Backend, Op
from fusewright.runtime.triton_support import tensors_refusal

GROUP_NORM = Op(
    "group_norm",
    Backend("triton", 20, "fusewright.ops.group_norm.kernels:group_norm", tensors_refusal),
    Backend("torch", 0, "fusewright.ops.group_norm.reference:group_norm"),
)


def group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5
) -> Tensor:
    """PyTorch's `group_norm` of `[batch, channels, ...]`. The result has x's dtype, under autocast too.

    The kernel makes a channels-last input contiguous. One program takes one group of one sample, so it needs a few
    hundred of those to reach the memory's speed, each of up to about 128 KiB. The number of positions falls into one
    of four classes, each compiled once.
    """
    check_float("x", x, 2)
    if not isinstance(num_groups, int) or num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"num_groups is {num_groups}; it must be a whole divisor of x's {x.shape[1]} channels")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps is {eps}; it must be finite, and zero or positive")
    check_companion("weight", weight, x.shape[1:2], "x", x)
    check_companion("bias", bias, x.shape[1:2], "x", x)
    args = (GroupOptions(num_groups, float(eps)), x.reshape(*x.shape[:2], math.prod(x.shape[2:])), weight, bias)
    if GROUP_NORM.registered and (result := GROUP_NORM.offer((x, num_groups, weight, bias, eps), *args)) is not None:
        return result  # type: ignore[no-any-return]
    return GROUP_NORM(*args)[0].reshape(x.shape)  # type: ignore[no-any-return]
