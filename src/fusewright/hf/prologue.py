"""Recognises a stack of causal layers, and takes over what it does before the first: looking for packed documents.

The GPU has nothing to do meanwhile. transformers' own search takes ten launches and a wait, and most batches hold no
packed documents, which one copy shows. Positions that the stack makes itself need not even that.
`attention=False` leaves the stack's `forward` alone, unless it has delta-rule layers.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import early_labels, probe, rebind, trl_head
from fusewright.hf.block import stack
from fusewright.hf.callers import GROUP
from fusewright.hf.delta import backbone
from fusewright.hf.packing import end_to_end, marks, masks, split_rows
from fusewright.hf.packing.stack import Packing
from fusewright.hf.recipe import Declined, Recipe, is_exporting, run_eagerly, stock_forward
from fusewright.runtime.decisions import note
from fusewright.runtime.device import may_wait
from fusewright.runtime.dispatch import is_watched

_PREPARE, _FIND = "_preprocess_mask_arguments", "find_packed_sequence_indices"
_MOST_POSITIONS = 2**16


@dataclass(frozen=True)
class PrologueRecipe(Recipe):
    stock: Callable[..., Any]
    packing: Packing
    traceable: Callable[..., Any]
    """`packing.forward`, for `torch.compile`."""
    reads_labels: bool

    def __str__(self) -> str:
        return "looks for packed documents" + ", and for ignored labels" * self.reads_labels

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self.reads_labels:
            trl_head.follow()
            if torch.is_grad_enabled():
                early_labels.fetch()
        forward = self.packing.forward if type(module).forward is self.stock else stock_forward
        given = dict(zip(self.packing.names, args, strict=False)) | kwargs
        with stack.running(module, given) as call:
            if (result := split_rows.run(self.packing, forward, module, dict(given))) is not None:
                return result
            kwargs.pop(GROUP, None)
            with self._describing_long_masks(module, marks.tokens_of(given)):
                if self.packing.has_delta_layers and forward is self.packing.forward:
                    forward = partial(end_to_end.run, self.packing, call, forward)
                return self.packing.call(self.packing.forward, module, args, kwargs, plain=forward)

    def _describing_long_masks(self, module: nn.Module, x: Tensor | None) -> AbstractContextManager[None]:
        """Long rows get no mask of tokens by tokens, if the stack is known to do without one."""
        if x is None or x.shape[1] < masks.LONG or not may_wait(x) or is_watched():
            return nullcontext()
        if reason := self.packing.objection_to_splitting(module):
            note("any mask of tokens by tokens, built whole", reason)
            return nullcontext()
        return masks.describing(None)

    def trace(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get(GROUP) is not None or split_rows.has_engine():
            return run_eagerly(module, *args, **kwargs)
        if is_exporting():
            return stock_forward(module, *args, **kwargs)
        return self.packing.call(self.traceable, module, args, kwargs, plain=stock_forward)


def _is_one_document_a_row(positions: Any) -> bool:
    if type(positions) is not Tensor or positions.ndim != 2 or positions.dtype is not torch.int64:
        return False
    if positions.numel() > _MOST_POSITIONS or is_watched() or not may_wait(positions):
        return False
    rows = positions.cpu().numpy()
    return bool((rows[:, 1:] - rows[:, :-1] == 1).all())


def _with_globals(function: Any, changes: dict[str, Callable[[Any], Any]]) -> Any:
    """`function`, seeing changed globals. If other code later replaces one of them, it sees that code."""
    names = unwrap(function).__globals__

    def choose(name: str, stock: Any) -> Any:
        changed = changes[name](stock)
        return lambda *args, **kwargs: (changed if names[name] is stock else names[name])(*args, **kwargs)

    return rebind.rebind(function, {name: choose(name, names[name]) for name in changes})


def _quick_find(find: Any) -> Any:
    if find.__module__ != "transformers.masking_utils":
        return find
    return lambda position_ids: (
        None if stack.counts_positions() or _is_one_document_a_row(position_ids) else find(position_ids)
    )


@cache
def _quick_mask(mask: Any) -> Any:
    with suppress(Declined, KeyError, AttributeError, TypeError):  # another release's or library's masks
        return _with_globals(mask, {_PREPARE: lambda prepare: _with_globals(prepare, {_FIND: _quick_find})})
    return mask


def _mask_maker(names: dict[str, Any], name: str) -> Callable[..., Any]:
    """It follows the global, which other code may replace later."""
    return lambda *args, **kwargs: masks.made_apart(name, _quick_mask(names[name]), *args, **kwargs)


def _is_causal_body(module: Any) -> bool:
    """Whether it is the layers of one of transformers' causal language models. Those without attention make no mask."""
    if not hasattr(type(module), "can_generate") or module.can_generate():
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config, children = module.config, list(module.modules())[1:]
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or any(
        hasattr(type(m), "can_generate") for m in children
    ):
        return False
    # An encoder's positions may start again within one text, as in a pair of sentences.
    is_encoder = not getattr(config, "is_decoder", True) or config.is_encoder_decoder
    return not is_encoder and probe.parameter_names(type(module).forward)[0][1:2] == ["input_ids"]


def recognise(reads_labels: bool, delta_layers: list[str], module: nn.Module) -> PrologueRecipe | None:
    """`delta_layers` are the paths of its delta-rule layers."""
    stock = type(module).forward
    makers = {name: value for name, value in rebind.globals_used(stock).items() if name in masks.MAKERS}
    if not (makers or delta_layers or _is_causal_body(module)):
        return None
    if delta_layers:
        backbone.check_keywords(delta_layers, module)
    forward = traceable = stock
    if makers:
        forward = rebind.rebind(stock, {name: _mask_maker(unwrap(stock).__globals__, name) for name in makers})
        traceable = rebind.rebind(
            stock, {n: partial(masks.made_apart, n, f) for n, f in makers.items()}, traceable=True
        )
    names = tuple(probe.parameter_names(stock)[0][1:])
    packing = Packing(forward, names, probe.takes_keywords(stock), bool(delta_layers))
    return PrologueRecipe(stock, packing, traceable, reads_labels)
