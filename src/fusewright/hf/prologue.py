"""Shortens what a stack of layers does before its first layer, while the GPU has nothing to do.

transformers looks for packed documents with ten launches and a wait. Most batches have none, which one copy shows.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import early_labels, rebind
from fusewright.hf.recipe import Declined, Recipe, stock_forward
from fusewright.runtime.device import may_wait
from fusewright.runtime.dispatch import is_watched

_MASKS = ("create_causal_mask", "create_sliding_window_causal_mask")
_PREPARE, _FIND = "_preprocess_mask_arguments", "find_packed_sequence_indices"
_MOST_POSITIONS = 2**16


@dataclass(frozen=True)
class PrologueRecipe(Recipe):
    is_minor = True
    stock: Callable[..., Any]
    forward: Callable[..., Any]
    reads_labels: bool

    def __str__(self) -> str:
        return "looks for packed documents on the host" + ", and for ignored labels" * self.reads_labels

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self.reads_labels and torch.is_grad_enabled():
            early_labels.fetch()
        module = _called(module)
        return (self.forward if type(module).forward is self.stock else stock_forward)(module, *args, **kwargs)


def _called(module: nn.Module) -> nn.Module:
    """The module, or a shallow copy that was called through its forward, such as a draft model with fewer layers."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("fusewright.hf."):
        frame = frame.f_back
    caller = None if frame is None else frame.f_locals.get("self")
    is_copy = type(caller) is type(module) and vars(caller).get("forward") is vars(module).get("forward")
    return caller if is_copy else module  # type: ignore[return-value]


def _is_one_document_a_row(positions: Any) -> bool:
    if type(positions) is not Tensor or positions.ndim != 2 or positions.dtype is not torch.int64:
        return False
    if positions.numel() > _MOST_POSITIONS or is_watched() or not may_wait(positions):
        return False
    rows = positions.cpu().numpy()
    return bool((rows[:, 1:] - rows[:, :-1] == 1).all())


def _with(function: Any, changes: dict[str, Callable[[Any], Any]]) -> Any:
    """`function`, seeing changed globals. If other code later replaces one of them, it sees that code."""
    names = unwrap(function).__globals__

    def choose(name: str, stock: Any) -> Any:
        changed = changes[name](stock)
        return lambda *args, **kwargs: (changed if names[name] is stock else names[name])(*args, **kwargs)

    return rebind.rebind(function, {name: choose(name, names[name]) for name in changes})


def _quick_find(find: Any) -> Any:
    if find.__module__ != "transformers.masking_utils":
        return find
    return lambda position_ids: None if _is_one_document_a_row(position_ids) else find(position_ids)


@cache
def _quick_mask(mask: Any) -> Any:
    return _with(mask, {_PREPARE: lambda prepare: _with(prepare, {_FIND: _quick_find})})


def recognise(reads_labels: bool, module: nn.Module) -> PrologueRecipe | None:
    """It never declines, since the stock code costs little."""
    forward = type(module).forward
    masks = [name for name in _MASKS if name in rebind.globals_used(forward)]
    if not masks:
        return None
    try:
        return PrologueRecipe(forward, _with(forward, dict.fromkeys(masks, _quick_mask)), reads_labels)
    except (Declined, KeyError, AttributeError, TypeError):  # another release's or library's masks
        return None
