"""What a stack of layers knows for its blocks: whose results are read, and which take over their checkpoint."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from fusewright.hf import activations, callers, watchers
from fusewright.hf.activations import CHECKPOINT
from fusewright.hf.attention.long_mask import LongMask
from fusewright.hf.attention.masks import as_booleans
from fusewright.hf.block.description import MASK
from fusewright.hf.logits_readers import Watch
from fusewright.hf.recipe import OFFLOAD, has_hooks, patch_of
from fusewright.ops.block.batch import Batch
from fusewright.runtime.autograd import is_inside_a_checkpoint

_PLAIN_OPTIONS = frozenset({"use_reentrant", "preserve_rng_state", "determinism_check", "early_stop"})
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_STOCK = "transformers.models."
_SCORERS = (_STOCK, "trl.")
"""Their losses read a position only for its own label or the next."""
_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


class DelegatedCheckpoint(NamedTuple):
    """Takes the place of a layer's checkpoint function while its stack runs, and hands that to the layer's block.

    The block recomputes in its own backward pass, or calls the function if its kernels do not take the call.
    """

    checkpoint: Callable[..., Any]

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        if is_inside_a_checkpoint():
            return self.checkpoint(function, *args)
        _local.delegated = self.checkpoint
        try:
            return function(*args)
        finally:
            _local.delegated = None


def take_checkpoint() -> Callable[..., Any] | None:
    delegated, _local.delegated = _local.delegated, None
    return delegated if torch.is_grad_enabled() else None


def _unwrapped(layer: Any) -> Any:
    """The layer inside FSDP's and checkpointing's wrappers."""
    while inner := next(filter(None, map(layer._modules.get, _WRAPPED)), None):
        layer = inner
    return layer


def _block_of(layer: Any) -> Any:
    """The layer, if it is patched as a block."""
    if fused := patch_of(layer := _unwrapped(layer)):
        fused.recognise_again()
    return layer if fused and getattr(fused.recipe, "block", None) else None


def _is_bare(layer: Any) -> bool:
    return getattr(layer.__dict__.get("forward"), "__self__", layer) is patch_of(layer) and not has_hooks(layer)


def _can_delegate(layer: Any) -> bool:
    state = layer.__dict__
    function, is_ours = state.get(CHECKPOINT), getattr(state.get("forward"), "__self__", None) is patch_of(layer)
    if not (state.get("gradient_checkpointing") and is_ours and layer._compiled_call_impl is None):
        return False
    return type(function) is partial and function.func is checkpoint and function.keywords.keys() <= _PLAIN_OPTIONS


class Call:
    """One forward pass of a stack."""

    def __init__(self, stack: nn.Module, given: dict[str, Any], has_only_blocks: bool, are_bare: bool) -> None:
        self._stack, self._given, self.has_only_blocks = stack, given, has_only_blocks
        self.known: dict[Hashable, Any] = {}
        is_stock = has_only_blocks and str(type(stack).forward.__module__).startswith(_STOCK)
        self.is_bare = is_stock and are_bare
        self.counts_positions = is_stock and given.get("position_ids") is None
        frame = callers.labelled_frame()
        caller = "" if frame is None else frame.f_globals.get("__name__", "")
        values = frame.f_locals if frame is not None and caller.startswith(_SCORERS) else {}
        self.watch = Watch(stack, frame) if frame is not None and caller.startswith(_STOCK) else None
        self._owner: Any = values.get("self")
        self._labels: tuple[Any, Any] = values.get("labels"), values.get("shift_labels", given.get("shift_labels"))
        self._mask: Any = given.get(MASK) if isinstance(given.get(MASK), Tensor) else values.get(MASK)
        self._is_checkpointed = is_inside_a_checkpoint()
        if has_only_blocks:
            _ = self.scored  # now, while the GPU is still busy with the last step

    @property
    def _table(self) -> nn.Module | None:
        """The embedding, with or without an adapter."""
        is_table = lambda child: hasattr(child, "num_embeddings") or hasattr(child, "lora_embedding_A")  # noqa: E731
        return next(filter(is_table, self._stack.children()), None)

    @property
    def table_is_watched(self) -> bool:
        return watchers.is_watched([self._table])

    @cached_property
    def scored(self) -> Tensor | str:
        """The `[rows, length]` positions whose results the loss reads, or why any may be read.

        The labels must be those of a language model's own `forward`, or of TRL's. The layers and the head may have no
        hook, no replaced `forward`, and no module from outside PyTorch, transformers, bitsandbytes and PEFT's LoRA.
        """
        (labels, shifted), mask, stack = self._labels, self._mask, self._stack
        if not isinstance(mask, Tensor) or mask.dim() != 2:
            return "the mask is not a 2-D attention_mask"
        given = [one for one in (labels, shifted) if one is not None]
        if not given or not all(
            type(one) is Tensor and one.dtype is torch.int64 and one.shape == mask.shape for one in given
        ):
            return "no language model's loss has a label for each token, so any position may be scored"
        if self.watch and not self.watch.expects_none:
            return "other code may read the logits there: it did lately, or no step has yet shown that it does not"
        loss = getattr(self._owner, "_loss_function", None)
        if loss is not None and not str(getattr(loss, "__module__", "")).startswith("transformers."):
            return "the model has a loss_function of your own, which may score any position"
        if self._is_checkpointed:
            return "a checkpoint is around the whole stack"
        config = getattr(stack, "config", None)
        asked = [value for name, value in self._given.items() if name.startswith("output_")]
        if any(
            value is not None and value is not False
            for value in (*asked, *(getattr(config, n, None) for n in _OUTPUTS))
        ):
            return "the call asks for the layers' outputs"
        head = self._owner.get_output_embeddings() if hasattr(self._owner, "get_output_embeddings") else None
        if watchers.is_watched([head, stack], self._table):
            return "a hook, a wrapper or a module of an unknown kind may read it"
        with _disable_current_modes():
            scored: Tensor = labels.ne(-100)
            scored[:, :-1] |= scored[:, 1:].clone()
            return scored if shifted is None else scored | (shifted != -100)

    def note_left_out(self) -> None:
        if self.watch and self.watch.left_out is None and isinstance(self.scored, Tensor):
            self.watch.left_out = ~(self.scored | (self._mask.to(self.scored.device) != 0))


class _Local(threading.local):
    call: Call | None = None
    delegated: Callable[..., Any] | None = None


_local = _Local()
_batches = WeakIdKeyDictionary()
"""By a mask's storage, since a checkpoint's second run may get another tensor."""


@contextmanager
def running(stack: nn.Module, given: dict[str, Any]) -> Iterator[Call]:
    lists = [child for child in stack._modules.values() if isinstance(child, nn.ModuleList)]
    listed = [layer for one in lists for layer in one._modules.values() if layer is not None]
    layers = list(map(_block_of, listed))
    delegating: list[tuple[dict[str, Any], Any]] = []
    outer = _local.call
    call = _local.call = Call(stack, given, bool(layers) and all(layers), all(map(_is_bare, listed)))
    try:
        for layer in layers:
            if layer is not None and layer.training and _can_delegate(layer):
                delegating.append((layer.__dict__, function := layer.__dict__[CHECKPOINT]))
                layer.__dict__[CHECKPOINT] = DelegatedCheckpoint(function)
        with activations.offloading(map(_unwrapped, listed)) if OFFLOAD in stack.__dict__ else nullcontext():
            yield call
        if call.watch:
            call.watch.hand_to_head()
    finally:
        _local.call = outer
        for state, function in delegating:
            state[CHECKPOINT] = function


def counts_positions() -> bool:
    """Whether the stack that is running was given no positions, and is one that then counts them from 0."""
    call = _local.call
    return call is not None and call.counts_positions


def shared(key: Hashable, make: Callable[..., Any], *args: Any) -> Any:
    """For what the running stack's layers would all work out alike, unless other code runs between them."""
    if (call := _local.call) is None or not call.is_bare:
        return make(*args)
    key = key, torch.is_grad_enabled(), torch._C._len_torch_dispatch_stack()  # which a layer's checkpoint may change
    return call.known.get(key) or call.known.setdefault(key, make(*args))


def causal_batch(x: Tensor) -> Batch:
    known, key = _local.call.known if _local.call else {}, (len(x), x.shape[1], x.device)
    return known.get(key) or known.setdefault(key, Batch(*key))


def _batch(mask: Tensor | LongMask, rows: int, for_kernels: bool, has_sinks: bool) -> tuple[Batch | None, str]:
    if isinstance(mask, LongMask) and mask.split.ranks > 1:
        return Batch.of_share(mask.split, mask.plan) if for_kernels else None, ""
    read: Tensor | str = "the layer was called by itself"
    if call := _local.call:
        read = call.scored if call.has_only_blocks else "some of the model's layers are not blocks, and may read it"
    if isinstance(read, Tensor) and read.shape != (rows, mask.shape[2]):
        read = "the labels are not shaped like the layers' input"
    scored, why = (None, read) if isinstance(read, str) else (read.to(mask.device), "")
    if why and not for_kernels:
        return None, why
    if isinstance(mask, LongMask):
        batch = Batch.of_plan(mask.plan, mask.real, scored)
    elif (seen := as_booleans(mask)) is None:
        return None, "its mask does more than hide keys"
    else:
        batch = Batch.of_mask(seen[:, 0].expand(rows, -1, -1), scored, for_kernels)
        if seen is not mask and batch.has_blind and not has_sinks:
            return None, "padding on the left may be scored, and in eager attention it sees every position"
    if call and batch.left_out:
        call.note_left_out()
    return batch, why


def batch_of(mask: Tensor | LongMask, rows: int, for_kernels: bool, has_sinks: bool) -> tuple[Batch | None, str]:
    """For a mask of `[rows or 1, 1, length, length]`; and why padding, if there is any, is computed.

    Without the kernels, a batch is of use only if it leaves something out. Else it is None.
    """
    call, key = _local.call, [rows, for_kernels, has_sinks]
    if isinstance(mask, LongMask):
        known, lasts = mask.batches, True
    else:
        known, lasts = _batches.setdefault(mask.untyped_storage(), {}), not mask.is_inference()
        key += mask.storage_offset(), mask.shape, mask.stride(), lasts and mask._version  # type: ignore[arg-type]
    if (name := tuple(key)) not in known or not (known[name][0]() is call if call else lasts):
        with _disable_current_modes():  # selective checkpointing matches a pass's operators with its second run's
            known[name] = weakref.ref(call) if call else lambda: None, _batch(mask, rows, for_kernels, has_sinks)
    return known[name][1]
