"""Chooses how each call of a block runs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusewright.hf import rebind
from fusewright.hf.activations import CHECKPOINT
from fusewright.hf.attention import takeover
from fusewright.hf.attention.functions import wants_weights
from fusewright.hf.attention.long_mask import LongMask
from fusewright.hf.attention.masks import is_whole
from fusewright.hf.attention.unpadded import FlatCache, FlatMask
from fusewright.hf.block import recognition, stack, uncompiled
from fusewright.hf.block.description import (
    BY_MODULES,
    CACHES,
    HALF,
    MASK,
    PADDED,
    TABLES,
    UNPADDED,
    WHOLE,
    Block,
    LayerCall,
)
from fusewright.hf.block.projections import refusal
from fusewright.hf.recipe import (
    UNUSUAL,
    Recipe,
    Verdict,
    asks_for_fp8,
    has_hooks,
    is_plain,
    may_break_graph,
    patch_of,
    stock_forward,
)
from fusewright.hf.rotary import RotaryAttentionRecipe
from fusewright.ops.block.batch import Batch
from fusewright.runtime.decisions import Record, note
from fusewright.runtime.device import may_wait
from fusewright.runtime.dispatch import under_transform

_UNREAD = frozenset(
    "position_ids cache_position use_cache num_items_in_batch labels shift_labels ignore_index return_dict seq_idx "
    "cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k output_hidden_states output_attentions "
    "output_router_logits".split()
)
"""Arguments that pass through a block to SDPA, which ignores them."""


def _difference(block: Block, config: Any, x: Any, given: dict[str, Any]) -> str | None:
    """Why the call is unlike those that were probed."""
    for name, value in given.items():
        if not (value is None or name in _UNREAD or name in (MASK, TABLES, *CACHES)):
            return f"a block does not know the argument {name}"
    if not is_plain(x) or x.dim() != 3 or x.shape[1] < 2 or not x.numel() or under_transform():
        return UNUSUAL
    form, chosen = block.form, config._attn_implementation
    if not all([getattr(config, name) == value for name, value in form.config]):
        return "the model's config has changed since it was patched"
    is_split = isinstance(mask := given.get(MASK), LongMask) and mask.split.group is not None
    if takeover.sdpa_is_replaced() or not (is_split or takeover.is_taken_over(form.forward, chosen, form.knows_eager)):
        return "other code has replaced the attention function"
    if (is_eager := chosen == "eager") and wants_weights(config, given):
        return "the call asks for attention's weights"
    if isinstance(mask, LongMask):
        return None if mask.value is None else "other code has read its mask"
    if mask is None:
        if is_eager or not form.is_causal:
            return "its attention has no mask, and is not causal"
    elif not is_whole(mask, x) or mask.is_floating_point() != is_eager or not may_wait(mask):
        return "its mask is not of the usual kind, or cannot be read now"
    elif mask.shape[1:] != (1, x.shape[1], x.shape[1]) or len(mask) not in (1, len(x)):
        return "its mask differs between heads, or has other keys"
    return None


class _Plan(NamedTuple):
    """What follows from a call's arguments, whichever layer gets them."""

    given: dict[str, Any]
    """It is found by their identities, so it keeps them."""
    refusal: str | None
    batch: Batch | None = None
    padding: str = ""
    """Why it is computed, if it is."""
    setting: Any = None
    """The kernels' `Setting`, or why they do not take the call."""


def _plan(block: Block, layer: Any, x: Any, given: dict[str, Any], caches: bool) -> _Plan:
    if reason := _difference(block, layer._modules[block.attention.inner].config, x, given):
        return _Plan(given, reason)
    mask, reason = given.get(MASK), refusal(x, layer.training)
    wanted = len(x), reason is None, bool(block.form.sinks)
    batch, why = (stack.causal_batch(x), "") if mask is None else stack.batch_of(mask, *wanted)
    if reason or batch is None:
        return _Plan(given, None, batch, why, reason or why)
    setting = _in_kernels().setting_of(block, x, given.get(TABLES), batch, caches, asks_for_fp8(layer))
    return _Plan(given, None, batch, why, setting)


def _planned(
    block: Block, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[LayerCall, _Plan] | str:
    given = dict(zip(block.names, args, strict=False), **kwargs)
    x, cache_name = given.pop(block.names[0], None), None
    for name in CACHES:
        if (cache := given.get(name)) is not None:
            if type(cache).__name__ != "DynamicCache" or cache.get_seq_length(block.form.cache_index):
                return "a block takes no cache but an empty dynamic one"
            cache_name = name
    if reason := _changed(block, layer._modules) or (not is_plain(x) and UNUSUAL):
        return reason
    config = layer._modules[block.attention.inner].config  # type: ignore[union-attr]
    mode = layer.training, asks_for_fp8(layer)
    key = block.kind, id(config), mode, x.shape, x.dtype, x.device, *given, *map(id, given.values())
    plan = stack.shared(key, _plan, block, layer, x, given, cache_name is not None)
    return plan.refusal or (LayerCall(x, given, cache_name), plan)


def _changed(block: Block, children: dict[str, Any]) -> str | None:
    module: Any = children.get(block.attention.inner)
    fused = None if module is None else getattr(module.forward, "__self__", None)
    if fused is not None and fused is patch_of(module):
        fused.recognise_again()
    if type(getattr(fused, "recipe", None)) is not RotaryAttentionRecipe:
        return "other code has replaced its attention"
    if type(module).forward is not block.form.forward or block.feed_forward.inner not in children:
        return "its children have changed since it was patched"
    for name in block.dropouts:
        if type(dropout := children[name]) is not nn.Dropout or (dropout.p and dropout.training) or has_hooks(dropout):
            return "it has dropout on a residual branch"
    return None


def _checkpointed(checkpoint: Callable[..., Any] | None, function: Callable[..., Any], *args: Any) -> Any:
    return function(*args) if checkpoint is None else checkpoint(function, *args)


@cache
def _in_kernels() -> Any:
    from fusewright.hf.block import in_kernels

    return in_kernels


def _unpadded(
    code: Callable[..., Any], layer: nn.Module, call: LayerCall, batch: Batch, checkpoint: Callable[..., Any] | None
) -> Tensor:
    x, given, cache_name = call
    changes: dict[str, Any] = {MASK: FlatMask(batch, given[MASK]), TABLES: tuple(map(batch.flat, given[TABLES]))}
    if cache_name is not None:
        changes[cache_name] = FlatCache(batch, given[cache_name])
    return batch.padded(_checkpointed(checkpoint, partial(code, layer, **given | changes), batch.flat(x)))


def _has_row_tables(call: LayerCall) -> bool:
    tables, (rows, length, _) = call.given.get(TABLES), call.x.shape
    return type(tables) is tuple and all(is_plain(t) and t.shape[:-1] in ((1, length), (rows, length)) for t in tables)


@dataclass(frozen=True)
class BlockRecipe(Recipe):
    block: Block
    forwards: dict[Callable[..., Any], Callable[..., Any]] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        return "a block: padding is left out, and on a GPU the layer is one autograd node"

    @property
    def probed(self) -> tuple[str, ...]:
        return "", self.block.attention.inner

    def absorbed(self, record: Record) -> list[str]:
        both = self.block.attention, self.block.feed_forward
        halves = both if WHOLE in record else both[:1] if HALF in record else ()
        return [name for half in halves for name in (half.before, half.inner, half.after) if name]

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        stock = type(module).forward  # FSDP2 changes the class
        if stock not in self.forwards:
            # A decorator may be a checkpoint, whose second run calls only what is under it.
            self.forwards[stock] = rebind.under_decorators(stock, lambda code: wraps(code)(partial(self._run, code)))
        return self.forwards[stock](module, *args, **kwargs)

    def _run(self, code: Callable[..., Any], layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        checkpoint = stack.take_checkpoint()
        if isinstance(planned := _planned(self.block, layer, args, kwargs), str):
            _note_modules(layer, planned)
            return _checkpointed(checkpoint, partial(code, layer, **kwargs), *args)
        call, (_, _, batch, why, found) = planned
        if not isinstance(found, str):
            if not isinstance(found := _in_kernels().run(self.block, layer, call, batch, found, checkpoint), str):
                _note_padding(batch, why)
                return found
        _note_modules(layer, found)
        if batch is not None and batch.left_out and _has_row_tables(call):
            note(UNPADDED)
            return _unpadded(code, layer, call, batch, checkpoint)
        _note_padding(None, why)
        return _checkpointed(checkpoint, partial(code, layer, **kwargs), *args)

    def trace(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """In training, a block is faster than any graph that the compiler makes of the layer."""
        is_delegated = type(getattr(module, CHECKPOINT, None)) is stack.DelegatedCheckpoint  # its stack was not traced
        if is_delegated or (uncompiled.stays_out(self.block, module, args) and may_break_graph()):
            return uncompiled.run(self, module, *args, **kwargs)
        return stock_forward(module, *args, **kwargs)


def _note_modules(layer: nn.Module, why: str) -> None:
    note(BY_MODULES, why)
    patch_of(layer).goes_without_graphs()


def _note_padding(batch: Batch | None, why: str) -> None:
    if why:
        note(PADDED, why)
    elif batch is not None and batch.left_out:
        note(UNPADDED)


@dataclass(frozen=True)
class NoBlock(Recipe):
    """A decoder layer that is no block. It is there to say why."""

    reason: str
    is_minor = True

    def __str__(self) -> str:
        return f"{BY_MODULES}, since {self.reason}"

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        note(BY_MODULES, self.reason)
        return stock_forward(module, *args, **kwargs)


def recognise(recipe_for: Callable[[nn.Module], Verdict], module: nn.Module) -> Recipe | None:
    """It never declines: the children are fused, or reported, in their own right."""
    found = recognition.recognise(recipe_for, module)
    return BlockRecipe(found) if isinstance(found, Block) else NoBlock(found) if found else None
