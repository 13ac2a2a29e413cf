"""Scales a stored gradient by the upstream one, for the row loop's triton backends."""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.launch import Kernel, ceil_div


@Kernel
@triton.jit(do_not_specialize=["rows"])
def rescale(
    SOURCE: tl.tensor, FACTOR: tl.tensor, OUT: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, IN_PLACE: tl.constexpr,
) -> None:  # fmt: skip
    """out = source · factor on `[rows, WIDTH]`. In place with a factor of 1, the usual case, it moves no data."""
    factor = tl.load(FACTOR)
    if IN_PLACE:
        if factor == 1:
            return
    for part in tl.static_range(PARTS):
        at = (tl.program_id(0).to(tl.int64) * PARTS + part) * BLOCK + tl.arange(0, BLOCK)
        mask = at < rows * WIDTH
        tl.store(OUT + at, tl.load(SOURCE + at, mask).to(tl.float32) * factor, mask)


def rescale_in_triton(source: Tensor, factor: Tensor, out: Tensor) -> None:
    width, parts = source.shape[1] if source.dim() == 2 else 1, 8 if out is source else 1  # idle programs take time too
    launch = rescale.configure(8, WIDTH=width, BLOCK=4096, PARTS=parts, IN_PLACE=out is source)
    launch(ceil_div(source.numel(), 4096 * parts), source, factor, out, source.shape[0])
