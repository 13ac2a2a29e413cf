"""Where a program's tokens are. No value of `cu_seqlens` leads outside the tensors.

Each sequence starts a new chunk, and each chunk has a slot in the work buffers. Packed sequence n starts at slot
`bounds[n] // CHUNK + n`, which needs no running sum, and leaves at most one slot idle for each sequence.
"""

import triton
import triton.language as tl

from fusewright.runtime.launch import Kernel


@triton.jit
def _bound(BOUNDS: tl.tensor, index: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(BOUNDS + index).to(tl.int64), 0), tokens)


@triton.jit
def locate_sequence(BOUNDS: tl.tensor, sequence: tl.tensor, tokens: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Its first token, its length and its first slot."""
    if BOUNDS is None:
        start, length, slot = sequence * tokens, tokens, sequence * tl.cdiv(tokens, CHUNK)
    else:
        start = _bound(BOUNDS, sequence, tokens)
        length, slot = tl.maximum(_bound(BOUNDS, sequence + 1, tokens) - start, 0), start // CHUNK + sequence
    return start, length, slot


@triton.jit
def locate_chunk(
    BOUNDS: tl.tensor, slot: tl.tensor, tokens: tl.tensor, sequences: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """The first token of a slot's chunk, and its length, which is 0 if the slot is idle."""
    if BOUNDS is None:
        sequence = slot // tl.cdiv(tokens, CHUNK).to(tl.int32)
    else:
        sequence, past = slot * 0, sequences.to(tl.int32)
        while sequence + 1 < past:
            middle = sequence + (past - sequence) // 2
            reached = _bound(BOUNDS, middle, tokens) // CHUNK + middle <= slot
            sequence, past = tl.where(reached, middle, sequence), tl.where(reached, past, middle)
    start, length, first = locate_sequence(BOUNDS, sequence.to(tl.int64), tokens, CHUNK)
    done = (slot - first) * CHUNK
    return start + done, tl.where(done < 0, 0, tl.minimum(tl.maximum(length - done, 0), CHUNK)).to(tl.int32)


@triton.jit
def _inside(count: tl.tensor, rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    mask = rows[:, None] < count
    if WIDTH & (WIDTH - 1) != 0 or WIDTH < columns.shape[0]:
        mask = mask & (columns[None, :] < WIDTH)
    return mask


@triton.jit
def load_tokens(
    X: tl.tensor, count: tl.tensor, rows: tl.tensor, columns: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """A tile of one head, with zeros past `count` tokens and `WIDTH` channels."""
    return tl.load(X + (rows[:, None] * STRIDE + columns[None, :]), _inside(count, rows, columns, WIDTH), 0.0)


@triton.jit
def store_tokens(
    X: tl.tensor, tile: tl.tensor, count: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(X + (rows[:, None] * STRIDE + columns[None, :]), tile, _inside(count, rows, columns, WIDTH))


@triton.jit
def state_offsets(
    values: tl.tensor, keys: tl.tensor, KEY: tl.constexpr, VALUE: tl.constexpr, V_FIRST: tl.constexpr
) -> tl.tensor:
    """Of a `[values, keys]` tile within one of the caller's states, and which of them exist."""
    offsets = values[:, None] * KEY + keys[None, :] if V_FIRST else values[:, None] + keys[None, :] * VALUE
    return offsets, (values[:, None] < VALUE) & (keys[None, :] < KEY)


@Kernel
@triton.jit(do_not_specialize=["tokens", "sequences"])
def clear_padding(
    X: tl.tensor, BOUNDS: tl.tensor, tokens: tl.tensor, sequences: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Zeros the rows of `[tokens, width]` that belong to no sequence. Usually there are none."""
    lead, tail = _bound(BOUNDS, 0, tokens) * width, _bound(BOUNDS, sequences, tokens) * width
    first, step = tl.program_id(0).to(tl.int64) * BLOCK, tl.num_programs(0) * BLOCK
    for start in range(first, lead, step):
        tl.store(X + start + tl.arange(0, BLOCK), 0.0, start + tl.arange(0, BLOCK) < lead)
    for start in range(tail + first, tokens * width, step):
        tl.store(X + start + tl.arange(0, BLOCK), 0.0, start + tl.arange(0, BLOCK) < tokens * width)
