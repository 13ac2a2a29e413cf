"""The gradients of one chunk's tokens, from the states on either side of it.

With R = βE and dV = βY: dA = dO Rᵀ, dL = -dV Rᵀ, dQ̃ = dO Sᵀ, dK̄ = -dV Sᵀ, dK̃ = R dS'ᵀ and dβ = Y · E.
"""

import triton
import triton.language as tl

from fusewright.ops.kda.kernels.gates import LOG2_E, gate, load_bias, load_rate, scalar_decays, strength
from fusewright.ops.kda.kernels.halving import add_up, as_product, decay, square_of_ones
from fusewright.ops.kda.kernels.tokens import load_tokens, locate_chunk, store_tokens
from fusewright.runtime.launch import Kernel


@triton.jit
def _diagonal(square: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(rows[:, None] == rows[None, :], square, 0.0), 1)


@Kernel
@triton.jit(do_not_specialize=["tokens", "sequences"])
def delta_gradients(
    Q: tl.tensor, K: tl.tensor, G: tl.tensor, A_LOG: tl.tensor, DT_BIAS: tl.tensor, BOUNDS: tl.tensor,
    V: tl.tensor, BETA: tl.tensor, OUT: tl.tensor, DOUT: tl.tensor, VECTORS: tl.tensor, STATES: tl.tensor,
    ERRORS: tl.tensor, DSTATES: tl.tensor, DUPDATES: tl.tensor,
    DQ: tl.tensor, DK: tl.tensor, DV: tl.tensor, DG: tl.tensor, DBETA: tl.tensor, PARTIALS: tl.tensor,
    DPAIRS: tl.tensor, tokens: tl.tensor, sequences: tl.tensor, scale: tl.float32, bound: tl.float32,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, KEYS: tl.constexpr, CHUNK: tl.constexpr,
    LEVELS: tl.constexpr, PRECISION: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    G_STRIDE: tl.constexpr, GATE: tl.constexpr, SCALAR: tl.constexpr, L2NORM: tl.constexpr, BETA_SCALE: tl.constexpr,
    VALUE: tl.constexpr, VALUES: tl.constexpr, V_STRIDE: tl.constexpr, DOUT_STRIDE: tl.constexpr,
    PTX: tl.constexpr, SLICE: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """It moves about sixteen times the size of k. dq and dk are for each value head.

    With one gate for each head that is all. Otherwise it leaves out the pairs of different tokens, and DG gets the
    log-decay's gradient. DPAIRS then gets dA below the diagonal and dLᵀ above it, for `delta_pair_gradients`.
    """
    DTYPE: tl.constexpr = STATES.dtype.element_ty
    FINE: tl.constexpr = tl.float32 if tl.float32 == DTYPE else tl.float16
    item = tl.program_id(0).to(tl.int64)
    head = tl.program_id(0) % HEADS
    start, count = locate_chunk(BOUNDS, tl.program_id(0) // HEADS, tokens, sequences, CHUNK)
    if count == 0:
        return
    place = start * HEADS + head
    Q += start * Q_STRIDE + head // GROUP * KEY
    K += start * K_STRIDE + head // GROUP * KEY
    G += start * G_STRIDE + head * (1 if SCALAR else KEY)
    VECTORS += item * (3 * CHUNK + KEYS)
    rows, values, rate = tl.arange(0, CHUNK), tl.arange(0, VALUES), load_rate(A_LOG, head)
    beta, q_norm, k_norm = tl.load(VECTORS + rows), tl.load(VECTORS + CHUNK + rows), tl.load(VECTORS + 2 * CHUNK + rows)

    do = load_tokens(DOUT + start * DOUT_STRIDE + head * VALUE, count, rows, values, DOUT_STRIDE, VALUE)
    dupdate = tl.load(DUPDATES + item * (CHUNK * VALUES) + (rows[:, None] * VALUES + values[None, :]))
    error = tl.load(ERRORS + item * (VALUES * CHUNK) + (values[:, None] * CHUNK + rows[None, :]))
    if L2NORM:
        # l2norm's gradient needs q · dq and k · dk over all channels before the first slice is stored. o is linear in
        # q, so the one is o · do. Scaling k and v by c and β by 1 / c² changes nothing, so the other is 2β dβ - v · dv.
        o = load_tokens(OUT + place * VALUE, count, rows, values, HEADS * VALUE, VALUE)
        v = load_tokens(V + start * V_STRIDE + head * VALUE, count, rows, values, V_STRIDE, VALUE)
        along_q = tl.sum(o.to(tl.float32) * do.to(tl.float32), 1) / tl.where(scale == 0, 1.0, scale)
        along_v = tl.sum(v.to(tl.float32) * dupdate.to(tl.float32), 1)
    store_tokens(DV + place * VALUE, dupdate * beta[:, None], count, rows, values, HEADS * VALUE, VALUE)
    do = do.to(DTYPE)
    below = tl.dot(do, error, input_precision=PRECISION)
    above = tl.dot(tl.trans(error), tl.trans(dupdate), input_precision=PRECISION)
    dpairs = tl.where(rows[:, None] >= rows[None, :], below, above * -beta[:, None]) * beta[None, :]
    dbeta = _diagonal(above, rows)
    slope = strength(tl.load(BETA + place + rows * HEADS, rows < count, 0.0), BETA_SCALE)[1]
    tl.store(DBETA + place + rows * HEADS, dbeta * slope, rows < count)
    if L2NORM:
        along_k = beta * (2 * dbeta - along_v)

    ones, gate_ones = square_of_ones(CHUNK, DTYPE, PTX), square_of_ones(CHUNK, FINE, PTX)
    if SCALAR:
        z = tl.load(G + rows * G_STRIDE, rows < count, 0.0).to(tl.float32) + load_bias(DT_BIAS, head, rows * 0, 1)
        g, by_z, by_rate = gate(z, rate, bound, GATE)
        from_entry, to_exit, between = scalar_decays(tl.where(rows < count, g, 0.0), rows)
        from_entry, to_exit, dpairs = from_entry[:, None], to_exit[:, None], dpairs * between
        below, above = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
        for first in range(0, KEY, SLICE):
            q = load_tokens(Q, count, rows, first + tl.arange(0, SLICE), Q_STRIDE, KEY).to(DTYPE)
            k = load_tokens(K, count, rows, first + tl.arange(0, SLICE), K_STRIDE, KEY).to(DTYPE)
            below = tl.dot(q, tl.trans(k), below, input_precision=PRECISION)
            above = tl.dot(k, tl.trans(k), above, input_precision=PRECISION)
        dscores = tl.where(rows[:, None] >= rows[None, :], dpairs, 0.0).to(DTYPE)
        doverlaps = tl.where(rows[:, None] < rows[None, :], dpairs, 0.0).to(DTYPE)
        doverlaps = (doverlaps + as_product(tl.trans(doverlaps), ones, PTX)).to(DTYPE)
        # Token t's gate is in the decay of each pair with j < t ≤ i. The entry and the exit count as tokens.
        terms = dscores * (below * (q_norm * scale)[:, None]) + doverlaps * (above * k_norm[:, None])
        terms = add_up((rows, rows * 0 + CHUNK), ones, terms * k_norm[None, :], tl.zeros_like(terms), PTX, PRECISION)
        dgate = tl.sum(tl.where(rows[:, None] > rows[None, :], terms, 0.0), 1)
        dentry, dexit, dwhole = tl.zeros_like(dgate), tl.zeros_like(dgate), tl.zeros([SLICE], tl.float32)
    else:
        tl.store(DPAIRS + item * (CHUNK * CHUNK) + (rows[:, None] * CHUNK + rows[None, :]), dpairs)
        own = _diagonal(dpairs, rows)[:, None]

    for first in range(0, KEY, SLICE):
        channels = first + tl.arange(0, SLICE)
        tile = item * (VALUES * KEYS) + (channels[:, None] * VALUES + values[None, :])
        state, dstate = tl.load(STATES + tile), tl.load(DSTATES + tile)
        whole = tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1) * tl.load(VECTORS + 3 * CHUNK + channels)
        if not SCALAR:
            z = load_tokens(G, count, rows, channels, G_STRIDE, KEY) + load_bias(DT_BIAS, head, channels, KEY)[None, :]
            exponents = (tl.where(rows[:, None] < count, gate(z, rate, bound, GATE)[0], 0.0) * LOG2_E).to(FINE)
            to_exit = decay((rows + 1, rows * 0 + CHUNK), gate_ones, exponents, PTX, PRECISION)
        k = load_tokens(K, count, rows, channels, K_STRIDE, KEY) * k_norm[:, None]
        dk = tl.dot(tl.trans(error), tl.trans(dstate), input_precision=PRECISION) * beta[:, None] * to_exit
        if SCALAR:
            dexit += tl.sum(k * dk, 1)
        else:
            exit_terms = (k * dk).to(DTYPE)
            from_entry = decay((rows * 0, rows + 1), gate_ones, exponents, PTX, PRECISION)
        dread = tl.dot(dupdate, tl.trans(state), input_precision=PRECISION) * -beta[:, None] * from_entry
        entry_terms, dk = k * dread, dk + dread
        dq = tl.dot(do, tl.trans(state), input_precision=PRECISION) * from_entry
        q = load_tokens(Q, count, rows, channels, Q_STRIDE, KEY) * (q_norm * scale)[:, None]
        entry_terms += q * dq

        if SCALAR:
            dentry += tl.sum(entry_terms, 1)
            dwhole += whole
            dq = tl.dot(dscores, k.to(DTYPE), dq, input_precision=PRECISION)
            dk = tl.dot(tl.trans(dscores), q.to(DTYPE), dk, input_precision=PRECISION)
            dk = tl.dot(doverlaps, k.to(DTYPE), dk, input_precision=PRECISION)
        else:
            dq, dk = dq + own * k, dk + own * q
        dq *= scale
        if L2NORM:
            dq, dk = (dq - q * along_q[:, None]) * q_norm[:, None], (dk - k * along_k[:, None]) * k_norm[:, None]
        store_tokens(DQ + place * KEY, dq, count, rows, channels, HEADS * KEY, KEY)
        store_tokens(DK + place * KEY, dk, count, rows, channels, HEADS * KEY, KEY)
        if not SCALAR:
            dg = tl.broadcast_to(whole[None, :], [CHUNK, SLICE])
            dg = add_up((rows, rows * 0 + CHUNK), ones, entry_terms, dg, PTX, PRECISION)
            dg = add_up((rows * 0, rows), ones, exit_terms, dg, PTX, PRECISION)
            store_tokens(DG + place * KEY, dg, count, rows, channels, HEADS * KEY, KEY)

    if SCALAR:
        dgate += tl.sum(tl.where(rows[:, None] > rows[None, :], dexit[None, :], dentry[None, :]), 1)
        dgate = tl.where(rows < count, dgate + tl.sum(dwhole, 0), 0.0)
        tl.store(DG + place + rows * HEADS, dgate * by_z, rows < count)
        if PARTIALS is not None:
            tl.store(PARTIALS + 2 * item, tl.sum(dgate * by_z, 0))
            tl.store(PARTIALS + 2 * item + 1, tl.sum(dgate * by_rate, 0))
