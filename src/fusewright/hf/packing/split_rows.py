"""Calls a stack of layers on one rank's share of each row, under `sequence_group=` or DeepSpeed's Ulysses."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import rotary_tables
from fusewright.hf.attention.functions import is_context_parallel
from fusewright.hf.attention.seam import ULYSSES
from fusewright.hf.delta import documents
from fusewright.hf.packing import marks, masks
from fusewright.hf.packing.marks import MASK, POSITIONS
from fusewright.hf.packing.stack import Forward, Packing, as_the_user_gave, refuse
from fusewright.ops.split import Split
from fusewright.runtime.decisions import note
from fusewright.runtime.dispatch import trace_constant
from fusewright.runtime.errors import PatchError

GROUP = "sequence_group"
SPLIT = "its layers, on this rank's share of each row"
_ENGINES = "its layers, with attention across ranks in the engine's own code"


@trace_constant
def has_engine() -> bool:
    """Whether PyTorch's context parallelism is on, or DeepSpeed has put its function in the place of an attention."""
    if is_context_parallel() or ULYSSES not in sys.modules:
        return is_context_parallel()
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


def _check_call(given: dict[str, Any], asked: dict[str, Any]) -> None:
    if not isinstance(positions := asked.get(POSITIONS), Tensor) or positions.dim() != 2:
        raise ValueError("a share of a row needs its position_ids, as [rows, tokens]. They also mark packed documents")
    if any(given.get(name) is not None for name in marks.CACHES):
        raise ValueError("a cache is given, but the rows are split over ranks; generate with whole rows")
    if marks.is_whole_mask(given.get(MASK)):
        raise ValueError("the rows are split over ranks, so attention_mask must be [rows, tokens], or None")


def _by_the_engine(packing: Packing, plain: Forward, stack: nn.Module, given: dict[str, Any], why: str) -> Any:
    """As without the patch, but for what is known to be wrong there."""
    if packing.has_delta_layers:
        raise PatchError(f"the states of the delta-rule layers would not pass between the ranks: {why}")
    x, config = marks.tokens_of(given), getattr(stack, "config", None)
    if x is not None and masks.takes_sdpa_masks(config) and (found := marks.read(given, *x.shape[:2])):
        refuse(stack, "the engine's attention takes no mask", marks.holds_several(found, given.get(POSITIONS)))
    note(_ENGINES, why)
    return plain(stack, **given)


def run(packing: Packing, forward: Forward, stack: nn.Module, given: dict[str, Any]) -> Any:
    """The stack's result, or None if its rows are whole. `forward` is its own code."""
    if (asked_for := given.pop(GROUP, None)) is None and not has_engine():
        return None
    x = marks.tokens_of(given)
    if is_context_parallel():
        if getattr(getattr(stack, "config", None), "_attn_implementation", "sdpa") != "sdpa":
            raise PatchError("PyTorch's context parallelism reaches only SDPA; load with attn_implementation='sdpa'")
        return _by_the_engine(packing, forward, stack, given, "PyTorch's context parallelism reorders the tokens")
    if x is None or (group := asked_for or _ulysses_group(stack)) is None:
        return None
    reason = packing.objection_to_splitting(stack) if forward is packing.forward else "its class has changed"
    if reason and asked_for:
        raise PatchError(f"{type(stack).__name__} cannot split a row over ranks: {reason}")
    if reason:
        return _by_the_engine(packing, forward, stack, given, reason)
    _check_call(given, asked := as_the_user_gave(given, x))
    split = Split.of(group, x)
    positions, mask = (None if (one := asked.get(name)) is None else split.joined(one) for name in (POSITIONS, MASK))
    assert positions is not None
    limits = [limit for module in stack.modules() if (limit := rotary_tables.threshold_of(module))]
    if limits and int(positions.max()) >= min(limits):
        raise PatchError(f"past position {min(limits)}, the model's rotation depends on a length that no rank sees")
    found = documents.from_positions(positions, mask, split.rows, split.total)
    numbers = torch.zeros_like(positions) if found is None else found.numbers()
    note(SPLIT)
    return packing.on_share(stack, split, masks.Packed(numbers.to(x.device), positions.to(x.device)), given)
