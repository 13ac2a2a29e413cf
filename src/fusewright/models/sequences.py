"""Which tokens of a batch belong together, worked out once for all layers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.hf.attention.long_mask import plan_of
from fusewright.hf.delta import documents
from fusewright.hf.packing.split_rows import whole_rows
from fusewright.ops.attention.choice import device_refusal
from fusewright.ops.attention.plan import AttentionPlan, prepare_attention
from fusewright.ops.common import autocast_operands
from fusewright.ops.packing import locate
from fusewright.ops.split import Pieces, Split


class Sequences(NamedTuple):
    real: Tensor | None
    """`[B, T]`, if there is padding that real tokens or a cache could see."""
    bounds: Tensor | None
    """If documents are packed: `cu_seqlens` of the rows laid end to end."""
    plan: AttentionPlan
    keys: int
    flat: bool = False
    """Whether the plan is for the rows laid end to end."""
    pieces: Pieces | None = None
    """If the rows are split over ranks. The plan is then for whole rows."""


def _bounds(found: documents.Documents | None) -> Tensor | None:
    """None if each row is one document, for which faster kernels exist."""
    if found is None:
        return None
    if found.starts is None:
        assert found.bounds is not None
        bounds = found.bounds.unique_consecutive()
    else:
        marks = torch.cat([found.starts.flatten(), found.starts.new_ones(1)])
        marks[:: found.tokens] = True
        bounds = marks.nonzero()[:, 0].int()
    return bounds if len(bounds) > found.rows + 1 else None


def _packed(x: Tensor, bounds: Tensor) -> Sequences:
    rows, tokens, _ = x.shape
    if rows == 1 or device_refusal(autocast_operands(x[:0])[0]) is None:
        plan = prepare_attention(1, rows * tokens, rows * tokens, x.device, causal=True, cu_seqlens=bounds)
        return Sequences(None, bounds, plan, tokens, flat=True)
    # With no kernel that skips other documents, a mask for each row at least skips the other rows.
    index = locate(bounds, rows * tokens).sequence.view(rows, 1, tokens, 1)
    plan = prepare_attention(rows, tokens, tokens, x.device, causal=True, mask=index == index.mT)
    return Sequences(None, bounds, plan, tokens)


def _share(x: Tensor, mask: Tensor | None, positions: Any, past: int | None, group: Any) -> Sequences:
    if past is not None:
        raise ValueError("a cache is given, but the rows are split over ranks; generate with whole rows")
    numbers, _, real = whole_rows(split := Split.of(group, x), positions, mask)
    if real is not None and (real[:, 1:] > real[:, :-1]).any():
        raise ValueError("the rows are split over ranks, and attention_mask has padding before tokens; pad at the end")
    starts = documents.starts_of(numbers)
    return Sequences(None, None, plan_of(split, starts), split.own, pieces=Pieces.of_starts(split, starts))


def find_sequences(
    x: Tensor, mask: Any, positions: Any, past: int | None, kwargs: dict[str, Any], group: Any
) -> Sequences:
    """`past` is the number of tokens in the caller's cache, if there is one."""
    rows, tokens, _ = x.shape
    keys = tokens + (past or 0)
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (rows, keys)):
        given = f"has shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else f"is a {type(mask).__name__}"
        raise ValueError(
            f"attention_mask {given}; it must be ({rows}, {keys}), covering a DynamicCache's tokens and the new ones"
        )
    real = None if mask is None else mask != 0
    if group is not None:
        return _share(x, real, positions, past, group)
    found = documents.from_keywords(kwargs, rows, tokens)
    if found is None and past is None:
        found = documents.from_positions(positions, real, rows, tokens)
    if (bounds := _bounds(found)) is not None:
        if past is not None:
            raise ValueError("documents are packed and a cache is given; a cache holds one sequence for each row")
        if real is not None and (real[:, 1:] > real[:, :-1]).any():
            raise ValueError("documents are packed, and attention_mask has padding before them; pad at a row's end")
        return _packed(x, bounds)
    plan = prepare_attention(rows, tokens, keys, x.device, causal=True, padding_mask=real)
    return Sequences(real if plan._pattern.is_ragged else None, None, plan, keys)
