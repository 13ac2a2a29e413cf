"""`mrope`: the rotary embedding whose frequencies take their angles from different axes of a position."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewright.ops.common import check_companion, check_float
from fusewright.ops.rope.api import ROPE, checked_options
from fusewright.runtime.dispatch import Op

MROPE = Op("mrope", *ROPE.backends)


def mrope(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, sections: Sequence[int]
) -> tuple[Tensor, Tensor | None]:
    """Qwen2-VL's multimodal `rope`, half-split.

    transformers merges these tables itself, so a patched model uses `rope`.

    Args:
        cos, sin: `[axes, batch or 1, tokens, width]`, a table for each axis, such as time, height and width.
        sections: how many consecutive frequencies each axis gives. They sum to half the width.
    """
    check_float("cos", cos)
    check_float("sin", sin)
    check_companion("sin", sin, cos.shape, "cos", cos)
    if (
        cos.dim() != 4
        or len(sections) != cos.shape[0]
        or 2 * sum(sections) != cos.shape[3]
        or min(sections, default=-1) < 0
    ):
        raise ValueError(
            f"cos has shape {tuple(cos.shape)} and sections is {list(sections)}; cos must be "
            "[axes, batch or 1, tokens, width], with a section for each axis, and they must sum to half the width"
        )
    # The tables are smaller than q and k by the number of heads, so merging them first costs little.
    tables = [
        torch.cat([part[at % len(sections)] for at, part in enumerate(table.split([*sections, *sections], 3))], 2)
        for table in (cos, sin)
    ]
    args = (checked_options(q, k, tables[0], tables[1], False, False, None), q, k, *tables)
    if MROPE.registered and (result := MROPE.offer((q, k, cos, sin, sections), *args)) is not None:
        return result  # type: ignore[no-any-return]
    results = MROPE(*args)
    return results[0], None if k is None else results[1]
