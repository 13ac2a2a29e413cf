"""Expands a 4-bit weight for one product."""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.projection.description import FourBit
from fusewright.runtime.launch import Kernel, ceil_div

_WORDS, _WARPS = 512, 4


@Kernel
@triton.jit(do_not_specialize=["words"])
def four_bit_expand(
    OUT: tl.tensor, PACKED: tl.tensor, CODE: tl.tensor, SCALES: tl.tensor,
    OUTER_CODE: tl.tensor, OUTER_SCALES: tl.tensor, OFFSET: tl.tensor, words: tl.tensor,
    BLOCK: tl.constexpr, OUTER_BLOCK: tl.constexpr, SWAP: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """Reads half a byte for each float that it writes. A word of 32 bits holds eight, which one thread stores."""
    word = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)[:, None]
    place, inside = tl.arange(0, 8)[None, :], word < words
    bits = tl.load(PACKED.to(tl.pointer_type(tl.int32)) + word, inside, other=0)
    block = word // (BLOCK // 8)
    scale = tl.load(SCALES + block, inside, other=0)
    if OUTER_CODE is not None:
        outer = tl.load(OUTER_SCALES + block // OUTER_BLOCK, inside, other=0.0)
        scale = tl.load(OUTER_CODE + scale.to(tl.int32)) * outer + tl.load(OFFSET)
    values = tl.load(CODE + ((bits >> ((place ^ SWAP) * 4)) & 15))
    tl.store(OUT + word * 8 + place, values.to(tl.float32) * scale, inside)


def expand(weight: FourBit, out: Tensor) -> None:
    blocks = {"BLOCK": weight.block, "OUTER_BLOCK": weight.outer_block}
    launch = four_bit_expand.configure(_WARPS, **blocks, SWAP=int(not weight.low_first), WORDS=_WORDS)
    words, outer = out.numel() // 8, (weight.outer_code, weight.outer_scales, weight.offset)
    launch(ceil_div(words, _WORDS), out, weight.packed, weight.code, weight.scales, *outer, words)
