"""Decoding: the recurrence itself, in float32."""

import triton
import triton.language as tl

from fusewright.ops.kda.kernels.gates import gate, inverse_length, load_bias, load_rate, strength
from fusewright.ops.kda.kernels.tokens import locate_sequence, state_offsets
from fusewright.runtime.launch import Kernel


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def delta_recurrence(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, G: tl.tensor, BETA: tl.tensor, A_LOG: tl.tensor, DT_BIAS: tl.tensor,
    INITIAL: tl.tensor, BOUNDS: tl.tensor, OUT: tl.tensor, FINAL: tl.tensor,
    tokens: tl.tensor, q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, g_stride: tl.tensor,
    scale: tl.float32, bound: tl.float32,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, KEYS: tl.constexpr, VALUE: tl.constexpr,
    GATE: tl.constexpr, SCALAR: tl.constexpr, BETA_SCALE: tl.constexpr, L2NORM: tl.constexpr, V_FIRST: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:  # fmt: skip
    """One sequence, head and slice of the values. The state is read once and written once, and dwarfs the rest."""
    SLICES: tl.constexpr = (VALUE + SLICE - 1) // SLICE
    GATES: tl.constexpr = 1 if SCALAR else KEY
    owner = tl.program_id(0) // SLICES
    head, values, keys = owner % HEADS, tl.program_id(0) % SLICES * SLICE + tl.arange(0, SLICE), tl.arange(0, KEYS)
    offsets, exist = state_offsets(values, keys, KEY, VALUE, V_FIRST)
    state = tl.zeros([SLICE, KEYS], tl.float32)
    if INITIAL is not None:
        state = tl.load(INITIAL + owner.to(tl.int64) * (KEY * VALUE) + offsets, exist, 0.0).to(tl.float32)
    start, length, _ = locate_sequence(BOUNDS, (owner // HEADS).to(tl.int64), tokens, 1)
    gates = keys * 0 if SCALAR else keys
    rate, bias = load_rate(A_LOG, head), load_bias(DT_BIAS, head, gates, GATES)

    for step in range(length.to(tl.int32)):
        token = start + step
        q = tl.load(Q + token * q_stride + head // GROUP * KEY + keys, keys < KEY, 0.0).to(tl.float32)
        k = tl.load(K + token * k_stride + head // GROUP * KEY + keys, keys < KEY, 0.0).to(tl.float32)
        z = tl.load(G + token * g_stride + head * GATES + gates, keys < KEY, 0.0).to(tl.float32)
        v = tl.load(V + token * v_stride + head * VALUE + values, values < VALUE, 0.0).to(tl.float32)
        beta = strength(tl.load(BETA + token * HEADS + head), BETA_SCALE)[0]
        if L2NORM:
            q, k = q * inverse_length(q), k * inverse_length(k)
        state *= tl.exp(gate(z + bias, rate, bound, GATE)[0])[None, :]
        state += (beta * (v - tl.sum(state * k[None, :], 1)))[:, None] * k[None, :]
        tl.store(OUT + (token * HEADS + head) * VALUE + values, scale * tl.sum(state * q[None, :], 1), values < VALUE)

    if FINAL is not None:
        tl.store(FINAL + owner.to(tl.int64) * (KEY * VALUE) + offsets, state, exist)
