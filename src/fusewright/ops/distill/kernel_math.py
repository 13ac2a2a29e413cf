"""The reference's formula for Triton kernels."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from fusewright.ops.kernel_math import exp
from fusewright.ops.log_probs.tile_math import floored
from fusewright.runtime import settings
from fusewright.runtime.device import read_facts


@triton.jit
def log(x: tl.tensor, NVIDIA: tl.constexpr) -> tl.tensor:
    """NVIDIA's own instruction is within 2e-7 of it, and `tl.log` takes twenty."""
    return libdevice.fast_log2f(x) * 0.6931471805599453 if NVIDIA else tl.log(x)


@triton.jit
def terms(
    log_q: tl.tensor, log_p: tl.tensor, beta: tl.tensor, rest: tl.tensor, KIND: tl.constexpr, NVIDIA: tl.constexpr
) -> tl.tensor:
    """Each class's term, its derivative by log q, and q. `rest` is 1 - β. KL(q‖p)'s derivative lacks its `+ q`."""
    q = exp(log_q)
    if KIND == "forward":
        p = exp(log_p)
        term, slope = tl.where(p == 0, 0.0, p * (log_p - log_q)), -p
    elif KIND == "reverse":
        term = tl.where(q == 0, 0.0, q * (log_q - log_p))
        slope = term
    else:
        gap = floored(log_p) - floored(log_q)
        ratio, ahead = exp(-tl.abs(gap)), gap > 0
        # log(m / max(p, q)), whose argument is between min(β, 1 - β) and 1
        shortfall = log(tl.where(ahead, beta + rest * ratio, rest + beta * ratio), NVIDIA)
        slope = -rest * q * (tl.maximum(gap, 0.0) + shortfall)
        term = slope - beta * exp(log_p) * (tl.maximum(-gap, 0.0) + shortfall)
    return term, slope, q


def switches(beta: float, x: Tensor) -> dict[str, Any]:
    nvidia = read_facts(x.device).vendor == "nvidia" and not settings.current.interpret
    return {"KIND": "forward" if beta == 0 else "reverse" if beta == 1 else "mixture", "NVIDIA": nvidia}
