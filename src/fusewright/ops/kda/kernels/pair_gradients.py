"""With a gate for each channel: the gradients that come through the pairs of different tokens in a chunk."""

import triton
import triton.language as tl

from fusewright.ops.kda.kernels.gates import LOG2_E, gate, load_bias, load_rate
from fusewright.ops.kda.kernels.halving import (
    add_up,
    as_product,
    decay,
    is_late,
    laid_out_like,
    only,
    partners,
    square_of_ones,
    summed,
    summing,
)
from fusewright.ops.kda.kernels.tokens import load_tokens, locate_chunk, store_tokens
from fusewright.runtime.launch import Kernel


@Kernel
@triton.jit(do_not_specialize=["tokens", "sequences"])
def delta_pair_gradients(
    Q: tl.tensor, K: tl.tensor, G: tl.tensor, A_LOG: tl.tensor, DT_BIAS: tl.tensor, BOUNDS: tl.tensor,
    VECTORS: tl.tensor, DPAIRS: tl.tensor, DLOGS: tl.tensor, DQ: tl.tensor, DK: tl.tensor, DG: tl.tensor,
    PARTIALS: tl.tensor, tokens: tl.tensor, sequences: tl.tensor, scale: tl.float32, bound: tl.float32,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, KEYS: tl.constexpr, CHUNK: tl.constexpr,
    LEVELS: tl.constexpr, PRECISION: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    G_STRIDE: tl.constexpr, GATE: tl.constexpr, SCALAR: tl.constexpr, L2NORM: tl.constexpr,
    PTX: tl.constexpr, SLICE: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Adds to one slice of a chunk's dq, dk and DLOGS, and takes that through the gate to DG, which may be DLOGS.

    It moves nine and a half times the size of k, but its arithmetic takes longer.
    """
    DTYPE: tl.constexpr = DPAIRS.dtype.element_ty
    FINE: tl.constexpr = tl.float32 if tl.float32 == DTYPE else tl.float16
    SLICES: tl.constexpr = (KEY + SLICE - 1) // SLICE
    head = tl.program_id(0) // SLICES % HEADS
    start, count = locate_chunk(BOUNDS, tl.program_id(0) // (SLICES * HEADS), tokens, sequences, CHUNK)
    if count == 0:
        return
    item, place = (tl.program_id(0) // SLICES).to(tl.int64), (start * HEADS + head) * KEY
    rows, channels = tl.arange(0, CHUNK), tl.program_id(0) % SLICES * SLICE + tl.arange(0, SLICE)
    norms, rate = VECTORS + item * (3 * CHUNK + KEYS) + CHUNK + rows, load_rate(A_LOG, head)
    q_norm, k_norm = tl.load(norms)[:, None] * scale, tl.load(norms + CHUNK)[:, None]
    G += start * G_STRIDE + head * KEY
    z = load_tokens(G, count, rows, channels, G_STRIDE, KEY) + load_bias(DT_BIAS, head, channels, KEY)[None, :]
    q = load_tokens(Q + start * Q_STRIDE + head // GROUP * KEY, count, rows, channels, Q_STRIDE, KEY)
    k = load_tokens(K + start * K_STRIDE + head // GROUP * KEY, count, rows, channels, K_STRIDE, KEY)
    dpairs = tl.load(DPAIRS + item * (CHUNK * CHUNK) + (rows[:, None] * CHUNK + rows[None, :]))

    ones, gate_ones = square_of_ones(CHUNK, DTYPE, PTX), square_of_ones(CHUNK, FINE, PTX)
    dpairs, flipped = laid_out_like(dpairs, ones, PTX), laid_out_like(tl.trans(dpairs), ones, PTX)
    exponents = (tl.where(rows[:, None] < count, gate(z, rate, bound, GATE)[0], 0.0) * LOG2_E).to(FINE)
    q, k = as_product(q, ones, PTX) * q_norm, as_product(k, ones, PTX) * k_norm
    dq, dk, dg = tl.zeros_like(q), tl.zeros_like(q), tl.zeros_like(q)
    for level in range(LEVELS):
        factor = decay(summed(rows, level), gate_ones, exponents, PTX, PRECISION)
        late, met = is_late(rows, level)[:, None], partners(rows, level)
        left, right = tl.where(late, q, k) * factor, k * factor
        dleft = tl.dot(only(met, dpairs, PTX), right.to(DTYPE), input_precision=PRECISION)
        dright = tl.dot(only(met, flipped, PTX), left.to(DTYPE), input_precision=PRECISION)
        dq = tl.where(late, dq + dleft * factor, dq)
        dk += tl.where(late, dright, dright + dleft) * factor
        dg = add_up(summing(rows, level), ones, left * dleft + right * dright, dg, PTX, PRECISION)

    tl.debug_barrier()  # so that g is loaded again, not kept in registers
    z = load_tokens(G, count, rows, channels, G_STRIDE, KEY) + load_bias(DT_BIAS, head, channels, KEY)[None, :]
    dq = dq * q_norm + load_tokens(DQ + place, count, rows, channels, HEADS * KEY, KEY)
    dk = dk * k_norm + load_tokens(DK + place, count, rows, channels, HEADS * KEY, KEY)
    dg += load_tokens(DLOGS + place, count, rows, channels, HEADS * KEY, KEY)
    _, by_z, by_rate = gate(z, rate, bound, GATE)
    store_tokens(DQ + place, dq, count, rows, channels, HEADS * KEY, KEY)
    store_tokens(DK + place, dk, count, rows, channels, HEADS * KEY, KEY)
    store_tokens(DG + place, dg * by_z, count, rows, channels, HEADS * KEY, KEY)
    if PARTIALS is not None:
        tl.store(PARTIALS + 2 * item * KEY + channels, tl.sum(dg * by_z, 0), channels < KEY)
        tl.store(PARTIALS + (2 * item + 1) * KEY + channels, tl.sum(dg * by_rate, 0), channels < KEY)
