"""Which products run in FP8."""

import torch
from torch import Tensor

from fusewright.ops.fp8.products import ALIGNMENT
from fusewright.runtime.device import is_hopper, read_facts
from fusewright.runtime.dispatch import forced_backend, trace_constant, under_transform
from fusewright.runtime.triton_support import triton_refusal

PRECISIONS = (None, "bf16", "fp8")
IN_FP8, EMULATED, NOT_IN_FP8 = "products in FP8", "products with FP8's rounding, emulated", "products not in FP8"
EVALUATING = "evaluation without gradients uses the weights as they are stored"
_KERNELS = ("triton", "native")
_LEAST_WORK = 2**35
"""Tokens times weights. With less, the host could not launch the further kernels in the time that the product takes."""
_BY_WIDTH, _BY_TOKENS = 560, 1000
"""Rounding costs what the product gains where `_BY_WIDTH * (1/inputs + 1/outputs) + _BY_TOKENS / tokens` is 1."""
_LEAST_SHARE, _NARROWEST_EXPERT, _WIDEST_EXPERT = 768, 768, 16384
"""An expert's mean tokens, and its widths. Rounding its weights costs what about 600 tokens gain."""


@trace_constant
def device_lacks(device: torch.device) -> str | None:
    facts = read_facts(device)
    if facts.vendor == "cpu" or (facts.fp8 and facts.vendor == "nvidia"):
        return None
    return f"FP8 takes an NVIDIA GPU from sm_89, such as an H100 or an L40S, and {device} is {facts.name}"


def lacks(tokens: int, outputs: int, inputs: int) -> str | None:
    if not (tokens and outputs and inputs) or outputs % ALIGNMENT or inputs % ALIGNMENT:
        return f"FP8 takes one token or more, and widths that are multiples of {ALIGNMENT}"
    return "FP8 has no derivatives for torch.func or forward mode" if under_transform() else None


def refusal(x: Tensor, tokens: int, outputs: int, inputs: int) -> str | None:
    """Why the kernels do not take a product on x's device. Forcing kernels takes those that do not pay too."""
    if reason := lacks(tokens, outputs, inputs) or device_lacks(x.device) or triton_refusal(x):
        return reason
    if forced_backend() in _KERNELS:
        return None
    room = inputs * outputs - _BY_WIDTH * (inputs + outputs)
    if room <= 0:
        return "the weight is too small to gain by FP8"
    if tokens * room < _BY_TOKENS * inputs * outputs or tokens * inputs * outputs < _LEAST_WORK:
        return "the batch has too few tokens for a weight of this size to gain by FP8"
    return None


def experts_refusal(x: Tensor, rows: int, experts: int, outputs: int, inner: int) -> str | None:
    """`rows` counts each token's choices."""
    if reason := lacks(rows, outputs, inner) or lacks(rows, inner, x.shape[-1]) or triton_refusal(x):
        return reason
    if inner > _WIDEST_EXPERT or not (x.is_cpu or is_hopper(x.device)):
        return f"experts in FP8 take a Hopper GPU (sm_90), and an inner width of up to {_WIDEST_EXPERT}"
    if forced_backend() in _KERNELS:
        return None
    if min(outputs, inner, x.shape[-1]) < _NARROWEST_EXPERT:
        return "the experts are too small to gain by FP8"
    if rows < _LEAST_SHARE * experts or rows * outputs * inner < _LEAST_WORK:
        return f"experts gain by FP8 from {_LEAST_SHARE} tokens each, in a large batch"
    return None


def emulates(x: Tensor, outputs: int, inputs: int) -> bool:
    """Whether the torch backend rounds."""
    return (x.is_cpu or forced_backend() == "torch") and not lacks(x.shape[:-1].numel(), outputs, inputs)


def why_unrounded(x: Tensor, outputs: int, inputs: int) -> str | None:
    """None if `fp8_linear` rounds, on whichever backend."""
    return None if emulates(x, outputs, inputs) else refusal(x, x.shape[:-1].numel(), outputs, inputs)
