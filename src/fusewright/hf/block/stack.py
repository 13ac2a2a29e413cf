"""What a stack of layers knows for its blocks: whose results are read, and who owes a checkpoint."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from fusewright.hf import callers
from fusewright.hf.block import watchers
from fusewright.hf.block.description import MASK
from fusewright.hf.recipe import patch_of
from fusewright.ops.block.batch import Batch

CHECKPOINT = "_gradient_checkpointing_func"
_PLAIN_OPTIONS = frozenset({"use_reentrant", "preserve_rng_state", "determinism_check", "early_stop"})
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_STOCK = "transformers.models."
_SCORERS = (_STOCK, "trl.")
"""Their losses read a position only for its own label or the next."""
_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


class Owed(NamedTuple):
    """Takes the place of a layer's checkpoint function while its stack runs. The layer sees to that itself."""

    checkpoint: Callable[..., Any]

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


def _block_of(layer: Any) -> Any:
    """The layer inside FSDP's and checkpointing's wrappers, if it is patched as a block."""
    while inner := next(filter(None, map(layer._modules.get, _WRAPPED)), None):
        layer = inner
    if fused := patch_of(layer):
        fused.recognise_again()
    return layer if fused and getattr(fused.recipe, "block", None) else None


def _can_owe(layer: Any) -> bool:
    state = layer.__dict__
    function, is_ours = state.get(CHECKPOINT), getattr(state.get("forward"), "__self__", None) is patch_of(layer)
    if not (state.get("gradient_checkpointing") and is_ours and layer._compiled_call_impl is None):
        return False
    return type(function) is partial and function.func is checkpoint and function.keywords.keys() <= _PLAIN_OPTIONS


class Call:
    """One forward pass of a stack."""

    def __init__(self, stack: nn.Module, given: dict[str, Any], has_only_blocks: bool) -> None:
        self._stack, self._given, self.has_only_blocks = stack, given, has_only_blocks
        self.causal: dict[Any, Batch] = {}
        is_stock = has_only_blocks and str(type(stack).forward.__module__).startswith(_STOCK)
        self.counts_positions = is_stock and given.get("position_ids") is None
        frame = callers.labelled_frame()
        known = frame is not None and frame.f_globals.get("__name__", "").startswith(_SCORERS)
        values = frame.f_locals if frame is not None and known else {}
        self._owner: Any = values.get("self")
        self._labels = values.get("labels"), values.get("shift_labels", given.get("shift_labels"))
        self._mask = given.get(MASK) if isinstance(given.get(MASK), Tensor) else values.get(MASK)

    @property
    def _table(self) -> nn.Module | None:
        """The embedding, with or without an adapter."""
        is_table = lambda child: hasattr(child, "num_embeddings") or hasattr(child, "lora_embedding_A")  # noqa: E731
        return next(filter(is_table, self._stack.children()), None)

    @property
    def table_is_watched(self) -> bool:
        return watchers.is_watched([self._table])

    @cached_property
    def read(self) -> Tensor | str:
        """The `[rows, length]` positions whose results the loss reads, or why any may be read."""
        (labels, shifted), mask, stack = self._labels, self._mask, self._stack
        if not isinstance(mask, Tensor) or mask.dim() != 2:
            return "the mask is not a 2-D attention_mask"
        given = [one for one in (labels, shifted) if one is not None]
        if not given or not all(
            type(one) is Tensor and one.dtype is torch.int64 and one.shape == mask.shape for one in given
        ):
            return "the model has no label for each token, so any position may be scored"
        config = getattr(stack, "config", None)
        asked = [value for name, value in self._given.items() if name.startswith("output_")]
        if any(
            value is not None and value is not False
            for value in (*asked, *(getattr(config, n, None) for n in _OUTPUTS))
        ):
            return "the call asks for the layers' outputs"
        head = self._owner.get_output_embeddings() if hasattr(self._owner, "get_output_embeddings") else None
        if watchers.is_watched([head]) or watchers.is_stack_watched(stack, self._table):
            return "a hook may read it"
        read: Any = labels != -100
        read[:, :-1] |= read[:, 1:].clone()
        return read if shifted is None else read | (shifted != -100)  # type: ignore[no-any-return]


class _Local(threading.local):
    call: Call | None = None


_local = _Local()
_batches = WeakIdKeyDictionary()
"""By a mask's storage, since a checkpoint's second run may get another tensor."""


@contextmanager
def running(stack: nn.Module, given: dict[str, Any]) -> Iterator[Call]:
    lists = [child for child in stack._modules.values() if isinstance(child, nn.ModuleList)]
    layers = [_block_of(layer) for one in lists for layer in one._modules.values()]
    owing = [layer.__dict__ for layer in layers if layer is not None and layer.training and _can_owe(layer)]
    outer = _local.call
    call = _local.call = Call(stack, given, bool(layers) and all(layers))
    try:
        for state in owing:
            state[CHECKPOINT] = Owed(state[CHECKPOINT])
        yield call
    finally:
        _local.call = outer
        for state in owing:
            if type(state[CHECKPOINT]) is Owed:
                state[CHECKPOINT] = state[CHECKPOINT].checkpoint


def counts_positions() -> bool:
    """Whether the stack that is running was given no positions, and is one that then counts them from 0."""
    call = _local.call
    return call is not None and call.counts_positions


def causal_batch(x: Tensor) -> Batch:
    known, key = _local.call.causal if _local.call else {}, (len(x), x.shape[1], x.device)
    return known.get(key) or known.setdefault(key, Batch(*key))


def batch_of(mask: Tensor, rows: int, for_kernels: bool) -> tuple[Batch | None, str]:
    """For `[rows or 1, 1, length, length]` booleans; and why padding, if there is any, is computed.

    Without the kernels, a batch is of use only if it leaves something out. Else it is None.
    """
    call, storage = _local.call, mask.untyped_storage()
    key = rows, for_kernels, mask.storage_offset(), mask.shape, mask.stride(), mask.is_inference() or mask._version
    known = _batches.setdefault(storage, {})
    if key in known and (known[key][0]() is call if call else not mask.is_inference()):
        return known[key][1]  # type: ignore[no-any-return]
    with _disable_current_modes():  # selective checkpointing matches a pass's operators with its second run's
        read: Tensor | str = "the layer was called by itself"
        if call:
            read = call.read if call.has_only_blocks else "some of the model's layers are not blocks, and may read it"
        if isinstance(read, Tensor) and read.shape != (rows, mask.shape[2]):
            read = "the labels are not shaped like the layers' input"
        if isinstance(read, str):
            found = Batch.of_mask(mask[:, 0].expand(rows, -1, -1), None, True) if for_kernels else None, read
        else:
            found = Batch.of_mask(mask[:, 0].expand(rows, -1, -1), read.to(mask.device), for_kernels), ""
    known[key] = weakref.ref(call) if call else type(None), found
    return found
