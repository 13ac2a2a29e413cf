"""The forward pass's first kernel: all that a chunk can work out without the state."""

import triton
import triton.language as tl

from fusewright.ops.kda.kernels.gates import LOG2_E, gate, inverse_length, load_bias, load_rate, scalar_decays, strength
from fusewright.ops.kda.kernels.halving import (
    add_up,
    as_product,
    decay,
    is_late,
    only,
    partners,
    square_of_ones,
    summed,
)
from fusewright.ops.kda.kernels.tokens import load_tokens, locate_chunk
from fusewright.runtime.launch import Kernel


@triton.jit
def _solve(
    overlaps: tl.tensor, beta: tl.tensor, rows: tl.tensor, ones: tl.tensor, LEVELS: tl.constexpr,
    PTX: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Xᵀ from Lᵀ, by substitution in blocks that double: X₂₁ = -(I + X₂₂β) L₂₁ (I + βX₁₁).

    A series in L, or a product of L with the whole inverse, would lose runs of one key to cancellation. For unit keys
    every entry is at most 2, so float16 holds them, with three more bits than bfloat16.
    """
    WORK: tl.constexpr = ones.dtype
    step, eye = (-overlaps).to(WORK), only((rows, rows + 1), ones, PTX)
    solved = only(partners(rows, 0), step, PTX)
    for level in range(1, LEVELS):
        before, after = eye + (solved * beta[None, :]).to(WORK), eye + (solved * beta[:, None]).to(WORK)
        half = tl.dot(before, step, input_precision=PRECISION).to(WORK)
        solved += only(partners(rows, level), tl.dot(half, after, input_precision=PRECISION).to(WORK), PTX)
    return solved


@triton.jit
def _add_mild_pairs(
    pairs: tl.tensor, q: tl.tensor, k: tl.tensor, exponents: tl.tensor, ones: tl.tensor, DTYPE: tl.constexpr,
    PTX: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """All pairs within blocks of 16 at once. With g at least -5 a block decays by 2⁻¹⁰⁹ at most, which bfloat16 spans.

    Both factors start from the block's first token, so neither holds a later one's gate.
    """
    rows = tl.arange(0, q.shape[0])
    logs = add_up(((rows & -16) + 1, rows + 1), ones, exponents, tl.full(q.shape, 54, tl.float32), PTX, PRECISION)
    earlier, later = (k * tl.exp2(-logs)).to(DTYPE), tl.exp2(logs)
    below = tl.dot((q * later).to(DTYPE), tl.trans(earlier), input_precision=PRECISION)
    above = tl.dot(earlier, tl.trans((k * later).to(DTYPE)), input_precision=PRECISION)
    found = tl.where(rows[:, None] >= rows[None, :], below, above)
    return tl.where(rows[:, None] >> 4 == rows[None, :] >> 4, pairs + found, pairs)


@triton.jit
def _store_decayed(
    DECAYED: tl.tensor, q: tl.tensor, k: tl.tensor, from_entry: tl.tensor, to_exit: tl.tensor,
    rows: tl.tensor, channels: tl.tensor, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    tile = DECAYED + (rows[:, None] * KEYS + channels[None, :])
    tl.store(tile, q * from_entry)
    tl.store(tile + rows.shape[0] * KEYS, -k * from_entry)
    tl.store(tile + 2 * rows.shape[0] * KEYS, k * to_exit)


@Kernel
@triton.jit(do_not_specialize=["tokens", "sequences"])
def delta_prepare(
    Q: tl.tensor, K: tl.tensor, G: tl.tensor, A_LOG: tl.tensor, DT_BIAS: tl.tensor, BOUNDS: tl.tensor, BETA: tl.tensor,
    DECAYED: tl.tensor, MIXING: tl.tensor, VECTORS: tl.tensor,
    tokens: tl.tensor, sequences: tl.tensor, scale: tl.float32, bound: tl.float32,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, KEYS: tl.constexpr, CHUNK: tl.constexpr,
    LEVELS: tl.constexpr, PRECISION: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    G_STRIDE: tl.constexpr, GATE: tl.constexpr, SCALAR: tl.constexpr, BETA_SCALE: tl.constexpr, L2NORM: tl.constexpr,
    MILD: tl.constexpr, PTX: tl.constexpr, SLICE: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Fills one chunk's and head's work buffers. It reads q, k and g, and writes four times the size of k.

    A and L share one matrix, A below the diagonal and Lᵀ above it, so that each level takes one product.
    """
    DTYPE: tl.constexpr = DECAYED.dtype.element_ty
    FINE: tl.constexpr = tl.float32 if tl.float32 == DTYPE else tl.float16
    item = tl.program_id(0)
    head = item % HEADS
    start, count = locate_chunk(BOUNDS, item // HEADS, tokens, sequences, CHUNK)
    if count == 0:
        return
    Q += start * Q_STRIDE + head // GROUP * KEY
    K += start * K_STRIDE + head // GROUP * KEY
    G += start * G_STRIDE + head * (1 if SCALAR else KEY)
    DECAYED += item.to(tl.int64) * (3 * CHUNK * KEYS)
    MIXING += item.to(tl.int64) * (2 * CHUNK * CHUNK)
    VECTORS += item.to(tl.int64) * (3 * CHUNK + KEYS)
    rows, keys, rate = tl.arange(0, CHUNK), tl.arange(0, KEYS), load_rate(A_LOG, head)

    beta = strength(tl.load(BETA + start * HEADS + head + rows * HEADS, rows < count, 0.0), BETA_SCALE)[0]
    unit = inverse_length(load_tokens(K, count, rows, keys, K_STRIDE, KEY))
    q_norm, k_norm = tl.full([CHUNK], 1.0, tl.float32), tl.full([CHUNK], 1.0, tl.float32)
    if L2NORM:
        q_norm, k_norm = inverse_length(load_tokens(Q, count, rows, keys, Q_STRIDE, KEY)), unit
    tl.store(VECTORS + rows, beta)
    tl.store(VECTORS + CHUNK + rows, q_norm)
    tl.store(VECTORS + 2 * CHUNK + rows, k_norm)
    q_norm *= scale
    ones, gate_ones = square_of_ones(CHUNK, DTYPE, PTX), square_of_ones(CHUNK, FINE, PTX)

    if SCALAR:
        z = tl.load(G + rows * G_STRIDE, rows < count, 0.0).to(tl.float32)
        g = tl.where(rows < count, gate(z + load_bias(DT_BIAS, head, rows * 0, 1), rate, bound, GATE)[0], 0.0)
        from_entry, to_exit, between = scalar_decays(g, rows)
        tl.store(VECTORS + 3 * CHUNK + keys, tl.exp(tl.sum(g, 0)))
        q, k = load_tokens(Q, count, rows, keys, Q_STRIDE, KEY), load_tokens(K, count, rows, keys, K_STRIDE, KEY)
        _store_decayed(
            DECAYED, q * q_norm[:, None], k * k_norm[:, None], from_entry[:, None], to_exit[:, None], rows, keys, KEYS
        )
        q, k = q.to(DTYPE), k.to(DTYPE)
        below = tl.dot(q, tl.trans(k), input_precision=PRECISION) * q_norm[:, None]
        above = tl.dot(k, tl.trans(k), input_precision=PRECISION) * k_norm[:, None]
        pairs = tl.where(rows[:, None] >= rows[None, :], below, above) * k_norm[None, :] * between
    else:
        pairs = tl.zeros([CHUNK, CHUNK], tl.float32)
        for first in range(0, KEYS, SLICE):
            channels = first + tl.arange(0, SLICE)
            z = load_tokens(G, count, rows, channels, G_STRIDE, KEY).to(tl.float32)
            g = gate(z + load_bias(DT_BIAS, head, channels, KEY)[None, :], rate, bound, GATE)[0]
            g = tl.where(rows[:, None] < count, g, 0.0)
            tl.store(VECTORS + 3 * CHUNK + channels, tl.exp(tl.sum(g, 0)))
            exponents = (g * LOG2_E).to(FINE)
            q = as_product(load_tokens(Q, count, rows, channels, Q_STRIDE, KEY), ones, PTX) * q_norm[:, None]
            k = as_product(load_tokens(K, count, rows, channels, K_STRIDE, KEY), ones, PTX) * k_norm[:, None]
            from_entry = decay((rows * 0, rows + 1), gate_ones, exponents, PTX, PRECISION)
            to_exit = decay((rows + 1, rows * 0 + CHUNK), gate_ones, exponents, PTX, PRECISION)
            _store_decayed(DECAYED, q, k, from_entry, to_exit, rows, channels, KEYS)
            if MILD:
                pairs = _add_mild_pairs(pairs, q, k, exponents, gate_ones, DTYPE, PTX, PRECISION)
            else:
                pairs += tl.where(rows[:, None] == rows[None, :], tl.sum(q * k, 1)[:, None], 0.0)
            for level in range(4 if MILD else 0, LEVELS):
                factor = decay(summed(rows, level), gate_ones, exponents, PTX, PRECISION)
                left = (tl.where(is_late(rows, level)[:, None], q, k) * factor).to(DTYPE)
                product = tl.dot(left, tl.trans((k * factor).to(DTYPE)), input_precision=PRECISION)
                pairs = tl.where(rows[None, :] >> level == (rows[:, None] >> level) ^ 1, pairs + product, pairs)

    square = MIXING + (rows[:, None] * CHUNK + rows[None, :])
    tl.store(square, tl.where(rows[:, None] >= rows[None, :], pairs, 0.0))
    overlaps = tl.where(rows[:, None] < rows[None, :], pairs, 0.0)
    if L2NORM:
        solved = _solve(overlaps, beta, rows, gate_ones, LEVELS, PTX, PRECISION)
    else:  # beta takes over the keys' lengths
        units = unit[:, None] * unit[None, :]
        solved = _solve(overlaps * units, beta / (unit * unit), rows, gate_ones, LEVELS, PTX, PRECISION) / units
    tl.store(square + CHUNK * CHUNK, solved)
