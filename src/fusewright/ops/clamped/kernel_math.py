"""`gating.py`'s formula for Triton kernels."""

import triton
import triton.language as tl

from fusewright.ops.kernel_math import glu


@triton.jit
def pairs(both: tl.tensor) -> tl.tensor:
    """The even columns, and the odd ones."""
    return tl.split(tl.reshape(both, [both.shape[0], both.shape[1] // 2, 2]))


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, alpha: tl.tensor, limit: tl.tensor, offset: tl.tensor,
    ACTIVATION: tl.constexpr, LIMITED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The result, and its derivatives by gate and by up. The compiler drops whichever is not used."""
    g, u = gate, up
    if LIMITED:
        g = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
        u = tl.clamp(up, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
    u += offset
    if ACTIVATION == "silu":
        root = tl.rsqrt(1 + tl.exp2(-1.4426950408889634 * alpha * g))  # a division takes three times the instructions
        s = root * root
        value = g * s
        y, by_gate, by_up = value * u, (s + alpha * value * (1 - s)) * u, value
    elif ACTIVATION == "relu2":
        positive = tl.where(g < 0, 0.0, g)
        y, by_gate, by_up = positive * positive * u, 2 * positive * u, positive * positive
    else:
        y, by_gate, by_up = glu(g, u, ACTIVATION)
    if LIMITED:
        by_gate, by_up = tl.where(gate > limit, 0.0, by_gate), tl.where(tl.abs(up) > limit, 0.0, by_up)
    return y, by_gate, by_up
