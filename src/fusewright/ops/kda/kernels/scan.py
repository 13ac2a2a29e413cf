"""The two kernels that walk along a sequence, with the state or its gradient on chip.

Everything is transposed, values by keys or by tokens. Then each product's left operand is a result that is already in
registers, and its right one comes from memory ahead of time.
"""

import triton
import triton.language as tl

from fusewright.ops.kda.kernels.halving import as_product, square_of_ones
from fusewright.ops.kda.kernels.tokens import load_tokens, locate_sequence, state_offsets, store_tokens
from fusewright.runtime.launch import Kernel


@triton.jit
def _load_prepared(
    DECAYED: tl.tensor, MIXING: tl.tensor, VECTORS: tl.tensor, item: tl.tensor, CHUNK: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    rows, keys = tl.arange(0, CHUNK), tl.arange(0, KEYS)
    tile = DECAYED + item * (3 * CHUNK * KEYS) + (rows[:, None] * KEYS + keys[None, :])
    square = MIXING + item * (2 * CHUNK * CHUNK) + (rows[:, None] * CHUNK + rows[None, :])
    vectors = VECTORS + item * (3 * CHUNK + KEYS)
    return (
        tl.load(tile), tl.load(tile + CHUNK * KEYS), tl.load(tile + 2 * CHUNK * KEYS),
        tl.load(square), tl.load(square + CHUNK * CHUNK),
        tl.load(vectors + rows)[None, :], tl.load(vectors + 3 * CHUNK + keys)[None, :],
    )  # fmt: skip


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def delta_scan(
    V: tl.tensor, INITIAL: tl.tensor, BOUNDS: tl.tensor, DECAYED: tl.tensor, MIXING: tl.tensor, VECTORS: tl.tensor,
    OUT: tl.tensor, FINAL: tl.tensor, STATES: tl.tensor, ERRORS: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, KEY: tl.constexpr, KEYS: tl.constexpr, VALUE: tl.constexpr, VALUES: tl.constexpr,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr, V_FIRST: tl.constexpr, STRIDE: tl.constexpr, SLICE: tl.constexpr,
    PTX: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Z = V - K̄S, E = Z + XβZ, O = Q̃S + AβE, S' = DS + K̃ᵀβE, for one sequence, head and slice of the values.

    It reads the work buffers and v, and writes o. For a backward pass it also keeps each chunk's S and E.
    """
    DTYPE: tl.constexpr = DECAYED.dtype.element_ty
    owner = tl.program_id(0) // (VALUES // SLICE)
    head, values = owner % HEADS, tl.program_id(0) % (VALUES // SLICE) * SLICE + tl.arange(0, SLICE)
    start, length, slot = locate_sequence(BOUNDS, (owner // HEADS).to(tl.int64), tokens, CHUNK)
    rows, keys = tl.arange(0, CHUNK), tl.arange(0, KEYS)
    offsets, exist = state_offsets(values, keys, KEY, VALUE, V_FIRST)
    state = tl.zeros([SLICE, KEYS], tl.float32)
    if INITIAL is not None:
        state = tl.load(INITIAL + owner.to(tl.int64) * (KEY * VALUE) + offsets, exist, 0.0).to(tl.float32)
    # Only a product's operand is fetched ahead into shared memory. A single group of warps lacks the registers for v.
    THROUGH_PRODUCT: tl.constexpr = PTX and SLICE == 64
    ones = square_of_ones(SLICE, DTYPE, THROUGH_PRODUCT)

    for chunk in tl.range(tl.cdiv(length, CHUNK).to(tl.int32), num_stages=NUM_STAGES):
        item, done = (slot + chunk) * HEADS + head, tl.cast(chunk, tl.int64) * CHUNK
        count = tl.minimum(length - done, CHUNK).to(tl.int32)
        queries, reads, writes, scores, solved, beta, decay = _load_prepared(
            DECAYED, MIXING, VECTORS, item, CHUNK, KEYS
        )
        v = load_tokens(V + (start + done) * STRIDE + head * VALUE, count, rows, values, STRIDE, VALUE)
        entry = state.to(DTYPE)
        error = tl.dot(
            entry, tl.trans(reads), as_product(tl.trans(v), ones, THROUGH_PRODUCT), input_precision=PRECISION
        )
        o = tl.dot(entry, tl.trans(queries), input_precision=PRECISION)
        if STATES is not None:
            tl.store(STATES + item * (VALUES * KEYS) + (keys[:, None] * VALUES + values[None, :]), tl.trans(entry))
        error = tl.dot((error * beta).to(DTYPE), solved, error, input_precision=PRECISION)
        update = (error * beta).to(DTYPE)
        o = tl.dot(update, tl.trans(scores), o, input_precision=PRECISION)
        state = tl.dot(update, writes, state * decay, input_precision=PRECISION)
        if ERRORS is not None:
            tl.store(ERRORS + item * (VALUES * CHUNK) + (values[:, None] * CHUNK + rows[None, :]), error)
        o = tl.trans(o.to(OUT.dtype.element_ty))
        store_tokens(OUT + ((start + done) * HEADS + head) * VALUE, o, count, rows, values, HEADS * VALUE, VALUE)

    if FINAL is not None:
        tl.store(FINAL + owner.to(tl.int64) * (KEY * VALUE) + offsets, state, exist)


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def delta_scan_backward(
    DOUT: tl.tensor, DFINAL: tl.tensor, BOUNDS: tl.tensor, DECAYED: tl.tensor, MIXING: tl.tensor, VECTORS: tl.tensor,
    DINITIAL: tl.tensor, DSTATES: tl.tensor, DUPDATES: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, KEY: tl.constexpr, KEYS: tl.constexpr, VALUE: tl.constexpr, VALUES: tl.constexpr,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr, V_FIRST: tl.constexpr, STRIDE: tl.constexpr, SLICE: tl.constexpr,
    PTX: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Z = AᵀdO + K̃dS', Y = Z + XᵀβZ, dS = DdS' + Q̃ᵀdO - K̄ᵀβY, from the last chunk to the first.

    It reads the work buffers and dO, and writes each chunk's dS' and Y, which is the gradient of βE.
    """
    DTYPE: tl.constexpr = DECAYED.dtype.element_ty
    owner = tl.program_id(0) // (VALUES // SLICE)
    head, values = owner % HEADS, tl.program_id(0) % (VALUES // SLICE) * SLICE + tl.arange(0, SLICE)
    start, length, slot = locate_sequence(BOUNDS, (owner // HEADS).to(tl.int64), tokens, CHUNK)
    rows, keys, chunks = tl.arange(0, CHUNK), tl.arange(0, KEYS), tl.cdiv(length, CHUNK)
    offsets, exist = state_offsets(values, keys, KEY, VALUE, V_FIRST)
    dstate = tl.zeros([SLICE, KEYS], tl.float32)
    if DFINAL is not None:
        dstate = tl.load(DFINAL + owner.to(tl.int64) * (KEY * VALUE) + offsets, exist, 0.0).to(tl.float32)

    for step in tl.range(chunks.to(tl.int32), num_stages=NUM_STAGES):
        chunk = chunks - 1 - step
        item, done = (slot + chunk) * HEADS + head, chunk * CHUNK
        count = tl.minimum(length - done, CHUNK).to(tl.int32)
        queries, reads, writes, scores, solved, beta, decay = _load_prepared(
            DECAYED, MIXING, VECTORS, item, CHUNK, KEYS
        )
        do = load_tokens(DOUT + (start + done) * STRIDE + head * VALUE, count, rows, values, STRIDE, VALUE)
        do, dexit = tl.trans(do.to(DTYPE)), dstate.to(DTYPE)
        dupdate = tl.dot(do, scores, input_precision=PRECISION)
        dupdate = tl.dot(dexit, tl.trans(writes), dupdate, input_precision=PRECISION)
        tl.store(DSTATES + item * (VALUES * KEYS) + (keys[:, None] * VALUES + values[None, :]), tl.trans(dexit))
        dstate = tl.dot(do, queries, dstate * decay, input_precision=PRECISION)
        dupdate = tl.dot((dupdate * beta).to(DTYPE), tl.trans(solved), dupdate, input_precision=PRECISION)
        dstate = tl.dot((dupdate * beta).to(DTYPE), reads, dstate, input_precision=PRECISION)
        dupdate = tl.trans(dupdate.to(DTYPE))
        tl.store(DUPDATES + item * (CHUNK * VALUES) + (rows[:, None] * VALUES + values[None, :]), dupdate)

    if DINITIAL is not None:
        tl.store(DINITIAL + owner.to(tl.int64) * (KEY * VALUE) + offsets, dstate, exist)
