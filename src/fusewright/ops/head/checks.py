"""The arguments that describe a head."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewright.ops.common import autocast_operands, check_companion, check_device, check_float, check_numbers
from fusewright.runtime.dispatch import under_transform

_NAMES = ("input", "linear_weight", "linear_bias")
SECOND_DERIVATIVE = " Compute the logits, and take their loss under fusewright.use_backend('torch'): patch(loss=False)."


def checked_head(
    input: Tensor, weight: Tensor, bias: Tensor | None, names: Sequence[str] = _NAMES, positions: bool = False
) -> Sequence[Any]:
    """The three in the dtype in which they are multiplied. `positions` allows a weight `[classes, d1, ..., hidden]`."""
    input_name, weight_name, bias_name = names
    check_float(input_name, input)
    check_float(weight_name, weight, 2)
    check_device(weight_name, weight, input_name, input)
    if weight.shape[-1] != input.shape[-1] or (weight.dim() > 2 and not (positions and input.dim() == 2)):
        raise ValueError(
            f"{weight_name} has shape {tuple(weight.shape)}; for {input_name} of shape {tuple(input.shape)} "
            f"it must be [classes, {input.shape[-1]}]"
        )
    if weight.shape[0] == 0:
        raise ValueError(f"{weight_name} has shape {tuple(weight.shape)}; there must be at least one class")
    check_companion(bias_name, bias, weight.shape[:-1], weight_name, weight)
    input, weight, bias = autocast_operands(input, weight, bias)
    for name, tensor in ((weight_name, weight), (bias_name, bias)):
        if tensor is not None and tensor.dtype is not input.dtype:
            raise TypeError(
                f"{name} is {tensor.dtype} but {input_name} is {input.dtype}; cast one of them, or use autocast"
            )
    return input, weight, bias


def checked_budget(memory_budget: int | None) -> int:
    """0 stands for the default."""
    if memory_budget is not None and not memory_budget > 0:
        raise ValueError(f"memory_budget is {memory_budget}; give a positive number of bytes, or None")
    return int(min(memory_budget or 0, 2**62))


def checked_transform(
    logit_scale: float, softcap: float | None, temperature: float = 1.0, prefix: str = ""
) -> tuple[float, float]:
    """The scale and the cap, or 0 for none, with the temperature folded into both."""
    check_numbers(logit_scale=logit_scale, softcap=softcap, temperature=temperature)
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"{prefix}softcap is {softcap}; it must be finite and positive, or None")
    if not -math.inf < logit_scale < math.inf:
        raise ValueError(f"{prefix}logit_scale is {logit_scale}; it must be finite")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature is {temperature}; it must be finite and positive")
    return float(logit_scale) / float(temperature), float(softcap or 0) / float(temperature)


def refuse_transforms(name: str) -> None:
    if under_transform():
        raise NotImplementedError(
            f"{name.removesuffix('_torch')} supports neither torch.func, forward mode nor torch.jit.trace; "
            "compute the logits, and take the loss of those"
        )
