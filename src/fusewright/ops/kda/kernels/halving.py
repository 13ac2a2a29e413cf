"""How a chunk's pairs of tokens are split up, so that the decay between them factors without overflow.

At level l the chunk is cut into blocks of `2 << l` tokens, and a pair belongs to the level at which it lies in opposite
halves of one block. Its decay splits at that block's middle, into a sum of g up to the middle and a sum on from it.
So one factor for each token serves all of a level's pairs, and they become one matrix product. No exponent is positive
or holds a later token. No sum is subtracted from another, so g may be rounded to float16 and summed by a product with
a matrix of ones, and the gate's gradient is never the difference of large terms.

Each row of such a matrix, and of a level's mask, is a run of columns `[first, past)`.
"""

import triton
import triton.language as tl


@triton.jit
def is_late(token: tl.tensor, level: tl.tensor) -> tl.tensor:
    return (token >> level) & 1 == 1


@triton.jit
def partners(token: tl.tensor, level: tl.tensor) -> tl.tensor:
    """The other half of the token's block."""
    first = ((token >> level) ^ 1) << level
    return first, first + (1 << level)


@triton.jit
def summed(token: tl.tensor, level: tl.tensor) -> tl.tensor:
    """The tokens whose g is in this one's exponent."""
    half, late = token >> level << level, is_late(token, level)
    return tl.where(late, half, token + 1), tl.where(late, token + 1, half + (1 << level))


@triton.jit
def summing(token: tl.tensor, level: tl.tensor) -> tl.tensor:
    """The tokens whose exponent holds this one's g."""
    half, late = token >> level << level, is_late(token, level)
    return tl.where(late, token, half), tl.where(late, half + (1 << level), token)


@triton.jit
def only(run: tl.tensor, square: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Zeros each row outside its run. Triton's own `where` takes four times the instructions of the PTX.

    The PTX is declared impure, or it would be hoisted out of the loops and hold on to registers that they need.
    """
    first, past = run
    columns = tl.arange(0, square.shape[1])[None, :]
    if PTX and square.dtype != tl.float32:
        middle, reach = (first + past - 1).to(tl.float16)[:, None], (past - first).to(tl.float16)[:, None]
        kept = tl.inline_asm_elementwise(
            "{ .reg .b32 t; sub.f16x2 t, $2, $3; abs.f16x2 t, t; set.lt.u32.f16x2 t, t, $4; and.b32 $0, $1, t; }",
            "=r,r,r,r,r", [square, (2 * columns).to(tl.float16), middle, reach], square.dtype, is_pure=False, pack=2,
        )  # fmt: skip
    else:
        kept = tl.where((columns >= first[:, None]) & (columns < past[:, None]), square, tl.zeros_like(square))
    return kept


@triton.jit
def square_of_ones(CHUNK: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Triton lays out a plain constant for memory, and then moves what is made from it through shared memory.

    So these ones are made from the result of an idle product, whose layout they keep.
    """
    if PTX and tl.float32 != DTYPE:
        idle = tl.dot(tl.zeros([CHUNK, 16], DTYPE), tl.zeros([16, CHUNK], DTYPE)).to(DTYPE)
        MOVE: tl.constexpr = "mov.b32 $0, 0x3c003c00;" if tl.float16 == DTYPE else "mov.b32 $0, 0x3f803f80;"
        ones = tl.inline_asm_elementwise(MOVE, "=r,r", [idle], idle.dtype, is_pure=True, pack=2)
    else:
        ones = tl.full([CHUNK, CHUNK], 1, DTYPE)
    return ones


@triton.jit
def laid_out_like(square: tl.tensor, ones: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The same values, converted once to the layout of `square_of_ones`."""
    if PTX and square.dtype != tl.float32:
        square = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [square, ones], square.dtype, False, 2)
    return square


@triton.jit
def as_product(x: tl.tensor, ones: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """x in float32, and in the layout of a product's result, which Triton would otherwise convert it to at each use."""
    if PTX and x.dtype == ones.dtype and x.dtype != tl.float32:
        rows = tl.arange(0, x.shape[0])
        x = tl.dot(only((rows, rows + 1), ones, PTX), x)
    return x.to(tl.float32)


@triton.jit
def add_up(
    run: tl.tensor, ones: tl.tensor, terms: tl.tensor, total: tl.tensor, PTX: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """Adds to each row of `total` its run of the rows of `terms`."""
    return tl.dot(only(run, ones, PTX), terms.to(ones.dtype), total, input_precision=PRECISION)


@triton.jit
def decay(
    run: tl.tensor, ones: tl.tensor, exponents: tl.tensor, PTX: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    return tl.exp2(add_up(run, ones, exponents, tl.zeros(exponents.shape, tl.float32), PTX, PRECISION))
