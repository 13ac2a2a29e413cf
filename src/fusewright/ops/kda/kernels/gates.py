"""What happens to the raw inputs inside the kernels. Forward and backward passes share it, so they round alike."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
STRONGEST = tl.constexpr(-128.0)
"""A log-decay below this is as good as -inf, which a sum by matrix product could not take."""


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """A fit on [0, 1], to float32's relative precision. `log(1 + x)` would lose a weak decay to rounding."""
    p = 0.191114311 + x * (-0.136747697 + x * (0.078361668 + x * (-0.0295885074 + x * 0.0052534578)))
    return x * (0.999999971 + x * (-0.499995015 + x * (0.333192713 + x * (-0.248443699 + x * p))))


@triton.jit
def load_rate(A_LOG: tl.tensor, head: tl.tensor) -> tl.tensor:
    return 1.0 if A_LOG is None else tl.exp(tl.load(A_LOG + head).to(tl.float32))


@triton.jit
def load_bias(DT_BIAS: tl.tensor, head: tl.tensor, channels: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if DT_BIAS is None:
        bias = tl.zeros(channels.shape, tl.float32)
    else:
        bias = tl.load(DT_BIAS + head * WIDTH + channels, channels < WIDTH, 0.0).to(tl.float32)
    return bias


@triton.jit
def gate(z: tl.tensor, rate: tl.tensor, bound: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """The log-decay, and its derivatives by z and by `A_log`. The compiler drops whichever are not used."""
    if GATE == "given":
        g, by_z, by_rate = tl.maximum(z, STRONGEST, propagate_nan=tl.PropagateNan.ALL), 1.0, 0.0
    elif GATE == "softplus":
        small = tl.exp2(tl.abs(z) * -LOG2_E)
        g = tl.maximum(-rate * (tl.maximum(z, 0.0) + _log1p(small)), STRONGEST, propagate_nan=tl.PropagateNan.ALL)
        by_z, by_rate = tl.where(z > 0, -rate, -rate * small) / (1 + small), g
    else:
        small = tl.exp2(tl.abs(z) * (rate * -LOG2_E))
        larger = 1 / (1 + small)
        g = tl.where(z > 0, bound, bound * small) * larger
        by_z = (bound * rate) * small * larger * larger
        by_rate = z * by_z
    return g, by_z, by_rate


@triton.jit
def strength(raw: tl.tensor, BETA_SCALE: tl.constexpr) -> tl.tensor:
    """Beta and its derivative."""
    beta, slope = raw.to(tl.float32), 1.0
    if BETA_SCALE != 0:
        slope = tl.sigmoid(-beta)
        beta = BETA_SCALE * tl.sigmoid(beta)
        slope *= beta
    return beta, slope


@triton.jit
def inverse_length(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, -1) + 1e-6)


@triton.jit
def scalar_decays(g: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """With one gate for each head: from the chunk's entry to each token, on to its exit, and between each pair.

    Running sums of multiples of 1/256 are exact, so a strong decay costs the later tokens' differences no precision.
    """
    coarse = tl.floor(g * 256 + 0.5) * (1 / 256)
    fine = tl.cumsum(g - coarse, 0)
    coarse = tl.cumsum(coarse, 0)
    last = rows == rows.shape[0] - 1
    to_exit = (tl.sum(tl.where(last, coarse, 0.0), 0) - coarse) + (tl.sum(tl.where(last, fine, 0.0), 0) - fine)
    apart = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
    return tl.exp(coarse + fine), tl.exp(to_exit), tl.exp(tl.where(rows[:, None] > rows[None, :], apart, -apart))
