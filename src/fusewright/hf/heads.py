"""Finds a model's output heads, and makes them return lazy logits when a loss is likely to follow."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import nn

from fusewright.hf import compiled_loss, parallel, sharded
from fusewright.hf.callers import check_rows_were_split, labelled_call
from fusewright.hf.lazy_logits import LazyLogits
from fusewright.hf.logits_source import LogitsSource
from fusewright.hf.recipe import (
    OWN_CODE,
    UNUSUAL,
    Declined,
    Recipe,
    is_linear,
    is_plain,
    may_break_graph,
    run_eagerly,
    stock_forward,
)
from fusewright.ops.head.sharding import local_head
from fusewright.runtime.autograd import saved_tensor_hooks
from fusewright.runtime.decisions import note
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.dispatch import under_transform

_last_trained: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[LogitsSource]]" = weakref.WeakKeyDictionary()


def find_heads(model: nn.Module) -> list[nn.Module]:
    """What `get_output_embeddings()` names, on the model and on every model inside it."""
    heads = []
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            try:
                heads.append(module.get_output_embeddings())  # type: ignore[operator]
            except (AttributeError, NotImplementedError):
                continue
    return [one for head in heads if isinstance(head, nn.Module) for one in _with_copies(head)]


def _with_copies(head: Any) -> list[nn.Module]:
    """PEFT trains a head as a copy, inside a wrapper that calls that or the original."""
    copies = head._modules.get("modules_to_save")
    return [head] if copies is None else [head.original_module, *copies.values()]


def _own_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    wrapper = getattr(module, parallel.AROUND, None)
    return stock_forward(module, *args, **kwargs) if wrapper is None else wrapper(*args, **kwargs)


def _unfused(module: nn.Module, why: str, *args: Any, **kwargs: Any) -> Any:
    note(OWN_CODE, why)
    return _own_forward(module, *args, **kwargs)


class HeadRecipe(Recipe):
    def __str__(self) -> str:
        return "linear_cross_entropy, through lazy logits"

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        check_rows_were_split()
        weight: Any = module.weight
        bias: Any = module.bias
        whole, unfused = None, partial(_unfused, module)
        if parallel.AROUND in module.__dict__ and parallel.is_sharded_head(weight):
            whole, (weight, bias, _) = weight, local_head(weight, bias)
        if kwargs or len(args) != 1 or not all(is_plain(t) for t in (args[0], weight, bias) if t is not None):
            return unfused(UNUSUAL, *args, **kwargs)
        hidden = args[0]
        fits = hidden.dim() > 1 and hidden.numel() and weight.shape[1:] == hidden.shape[-1:]
        one_dtype = autocast_dtype(hidden) or all(t is None or t.dtype is hidden.dtype for t in (weight, bias))
        tracing = hidden.is_meta or under_transform()
        if not fits or not one_dtype or tracing or weight.device != hidden.device:
            return unfused(UNUSUAL, hidden)
        learning = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
        # A checkpoint's second run has other callers, and must choose as its first did.
        caller = None if learning and not module.training and saved_tensor_hooks() else labelled_call()
        if caller is None and not (learning and module.training):
            return unfused("the model is not training and was given no labels, so the logits are wanted", hidden)

        if caller and caller.model and (model := caller.model()) is not None:
            compiled_loss.bypass(model)
        source = LogitsSource(hidden, weight, bias, sharded.frees_after_call(module, weight), caller, whole)
        if learning:
            # The last step's logits may still be held. Free their copy of the weight before this loss needs the room.
            if module in _last_trained and (previous := _last_trained[module]()):
                previous.snapshot = None
            _last_trained[module] = weakref.ref(source)
        return LazyLogits.of(source)

    def trace(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Lazy logits cannot enter a graph, so the graph ends at the head, unless the caller has forbidden that."""
        if module.training and torch.is_grad_enabled() and may_break_graph():
            return run_eagerly(module, *args, **kwargs)
        return _own_forward(module, *args, **kwargs)


def recognise(module: nn.Module) -> HeadRecipe:
    if not is_linear(module):
        kind = f"{type(module).__module__.split('.')[0]}.{type(module).__name__}"
        raise Declined(f"the head is a {kind}, not a plain nn.Linear, so it must be called to make the logits")
    return HeadRecipe()
