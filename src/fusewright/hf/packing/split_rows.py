"""Calls a stack of layers on one rank's share of each row, under `sequence_group=` or DeepSpeed's Ulysses."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import callers, rotary_tables
from fusewright.hf.attention.functions import is_context_parallel
from fusewright.hf.attention.takeover import ULYSSES
from fusewright.hf.callers import GROUP
from fusewright.hf.delta import documents
from fusewright.hf.packing import balance, marks, masks, trial
from fusewright.hf.packing.marks import MASK, POSITIONS
from fusewright.hf.packing.stack import Forward, Packing, as_the_user_gave, refuse
from fusewright.ops.split import Split
from fusewright.runtime.decisions import note
from fusewright.runtime.dispatch import trace_constant
from fusewright.runtime.errors import PatchError

SPLIT = "its layers, on this rank's share of each row"
_ENGINES = "its layers, with attention across ranks in the engine's own code"


@trace_constant
def has_engine() -> bool:
    """Whether PyTorch's context parallelism is on, or DeepSpeed has put its function in the place of an attention."""
    if is_context_parallel():
        return True
    if ULYSSES not in sys.modules:
        return False
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return any(getattr(function, "__module__", None) == ULYSSES for function in ALL_ATTENTION_FUNCTIONS.values())


def _ulysses_group(stack: nn.Module) -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    function = ALL_ATTENTION_FUNCTIONS.get(getattr(getattr(stack, "config", None), "_attn_implementation", None))
    if getattr(function, "__module__", None) != ULYSSES:
        return None
    values = inspect.getclosurevars(function).nonlocals.values()  # type: ignore[arg-type]
    attention = next(value for value in values if hasattr(value, "process_group"))
    return None if getattr(attention, "disable_in_eval", False) and not stack.training else attention.process_group


def _ring_group() -> Any:
    ring = torch.nn.functional.scaled_dot_product_attention
    values = inspect.getclosurevars(ring).nonlocals.values()
    return next((value.get_group() for value in values if hasattr(value, "get_group")), None)


def group_of(stack: nn.Module, given: dict[str, Any]) -> tuple[Any, bool]:
    """The group that the rows are split over, and whether the user named it. A wrapper may have dropped the keyword."""
    if not callers.has_ranks():
        return given.get(GROUP), True
    named = given.get(GROUP) or callers.outer_arguments().get(GROUP)
    return named or (_ulysses_group(stack) if has_engine() else None), named is not None


def whole_rows(split: Split, positions: Any, mask: Any) -> masks.Packed:
    """A rank without padding may have been given no mask."""
    if not isinstance(positions, Tensor) or positions.dim() != 2:
        raise ValueError("a share of a row needs its position_ids, as [rows, tokens]. They also mark packed documents")
    if marks.is_whole_mask(mask):
        raise ValueError("the rows are split over ranks, so attention_mask must be [rows, tokens], or None")
    real = split.joined(torch.ones_like(positions) if mask is None else (mask != 0).to(positions)) != 0
    padded, positions = None if real.all() else real, split.joined(positions)
    found = documents.from_positions(positions, padded, split.rows, split.total)
    return masks.Packed(torch.zeros_like(positions) if found is None else found.numbers(), positions, padded)


def _by_the_engine(
    packing: Packing, plain: Forward, stack: nn.Module, given: dict[str, Any], group: Any, why: str
) -> Any:
    """As without the patch, but for what is known to be wrong there."""
    if packing.has_delta_layers:
        raise PatchError(f"the states of the delta-rule layers would not pass between the ranks: {why}")
    x, config = marks.tokens_of(given), getattr(stack, "config", None)
    if x is not None and masks.takes_sdpa_masks(config) and (found := marks.read(given, *x.shape[:2])):
        refuse(stack, "the engine's attention takes no mask", marks.holds_several(found, given.get(POSITIONS)))
    note(_ENGINES, why)
    return balance.marked(plain(stack, **given), group, given if x is None else as_the_user_gave(given, x))


def run(packing: Packing, forward: Forward, stack: nn.Module, given: dict[str, Any]) -> Any:
    """The stack's result, or None if its rows are whole. `forward` is its own code."""
    (group, is_named), x = group_of(stack, given), marks.tokens_of(given)
    given.pop(GROUP, None)
    if is_context_parallel():
        if getattr(getattr(stack, "config", None), "_attn_implementation", "sdpa") != "sdpa":
            raise PatchError("PyTorch's context parallelism reaches only SDPA; load with attn_implementation='sdpa'")
        why = "PyTorch's context parallelism reorders the tokens"
        return _by_the_engine(packing, forward, stack, given, _ring_group(), why)
    if x is None or group is None:
        return None
    asked = as_the_user_gave(given, x)
    reason = packing.objection_to_splitting(stack) if forward is packing.forward else "its class has changed"
    if marks.is_whole_mask(given.get(MASK)) and asked.get("pixel_values") is not None:
        reason = "the model makes a mask of its own for images"
    if reason and (is_named or trial.OTHER_MIXING in reason):
        raise PatchError(f"{type(stack).__name__} cannot split a row over ranks: {reason}")
    if reason:
        return _by_the_engine(packing, forward, stack, given, group, reason)
    if any(asked.get(name) is not None for name in marks.CACHES):
        raise ValueError("a cache is given, but the rows are split over ranks; generate with whole rows")
    packed = whole_rows(split := Split.of(group, x), asked.get(POSITIONS), asked.get(MASK))
    limits = [limit for module in stack.modules() if (limit := rotary_tables.threshold_of(module))]
    if limits and int(packed.positions.max()) >= min(limits):
        raise PatchError(f"past position {min(limits)}, the model's rotation depends on a length that no rank sees")
    note(SPLIT)
    given = {name: value for name, value in given.items() if name not in marks.CACHES} | {MASK: asked.get(MASK)}
    result = balance.marked(packing.on_share(stack, split, packed, given), group, asked)
    callers.local.has_split = True
    return result
