"""Decides when a layer in training is replayed from CUDA graphs, because its Python takes longer than its kernels."""

import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from fusewright.hf.logits_source import saved_tensor_hooks
from fusewright.hf.sublayers.attention import TABLES
from fusewright.hf.sublayers.linears import pays
from fusewright.hf.sublayers.snapshot import Snapshot
from fusewright.runtime import graphs, replay
from fusewright.runtime.decisions import note
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.dispatch import forced_backend

MOST_WORK = 2**37
"""Tokens times a layer's parameters. Above it, an H100 takes about as long as the host."""
_PATIENCE = 2
"""The equal calls before a recording. It doubles when one is dropped before it has paid for itself."""
_PAID = 16
_MISSES = 3
"""The calls in a row on which a layer finds its memory held by one that was recorded later but runs earlier."""
_TENSORS = frozenset({0, "hidden_states", TABLES, "position_ids", "cache_position", "num_items_in_batch"})
"""The arguments that may hold tensors. A mask is none of them, since attention reads its values on the host."""
_LAUNCHED = "its kernels, launched from Python"
_UNREPEATABLE: dict[Any, str] = {"attention_mask": "padding or packing", "past_key_values": "a cache"}
_CONSTANTS = frozenset({type(None), bool, int, float, str})

_pools: weakref.WeakValueDictionary[torch.device, replay.Pools] = weakref.WeakValueDictionary()
_holders: weakref.WeakSet["_Replayer"] = weakref.WeakSet()
_spent: set[torch.device] = set()
"""Where pools have been made since the cache was emptied. PyTorch neither reuses nor returns a dead pool until then."""


def _modes(x: Any) -> tuple[Any, ...] | None:
    """The global settings that choose kernels, or None if some other code must see this call's operators."""
    if not (torch.is_grad_enabled() and pays(x) and graphs.is_usable(x.device)):
        return None
    core = torch._C  # the public getters wrap these, at several times the cost
    watched = saved_tensor_hooks() or _has_any_global_hook() or core._len_torch_function_stack()
    if watched or torch.is_anomaly_enabled() or threading.get_ident() != threading.main_thread().ident:
        note(_LAUNCHED, "CUDA graphs cannot replay it under checkpointing, global hooks or modes, or in another thread")
        return None
    return (
        autocast_dtype(x), forced_backend(),
        core._get_deterministic_algorithms(), core._get_fp32_precision_getter("cuda", "matmul"),
        core._get_cudnn_sdp_enabled(), core._get_flash_sdp_enabled(), core._get_mem_efficient_sdp_enabled(),
    )  # fmt: skip


def _describe(args: tuple[Any, ...], kwargs: dict[str, Any], most_tokens: int) -> tuple[Any, list[Tensor]]:
    """All that must repeat in a call, or None if it cannot be replayed; and its tensors."""
    x, tensors = args[0] if args else kwargs.get("hidden_states"), []
    if type(x) is not Tensor or (modes := _modes(x)) is None or x.numel() > most_tokens * x.shape[-1]:
        return None, []
    key: list[Any] = [modes]
    device = x.device
    for argument in (*enumerate(args), *kwargs.items()):
        name, value = argument
        if type(value) in _CONSTANTS:
            key.append(argument)
            continue
        for part in value if type(value) is tuple else (value,):
            if type(part) is not Tensor or name not in _TENSORS or part.device != device:
                note(_LAUNCHED, f"CUDA graphs cannot replay a call with {_UNREPEATABLE.get(name, name)}")
                return None, []
            key.append((name, part.shape, part.stride(), part.dtype, part.requires_grad))
            tensors.append(part)
    return key, tensors


def _call(
    fuse: Callable[..., Any],
    code: Callable[..., Any],
    layer: nn.Module,
    snapshot: Snapshot,
    layout: dict[Any, Any],
    inputs: Sequence[Tensor],
    parameters: Sequence[Tensor],
) -> Any:
    if not snapshot.settings_hold(layer):  # only a backward pass can get here so
        raise RuntimeError(
            f"the weights of a {type(layer).__name__} moved and its settings changed between its forward and backward "
            "passes, so the backward pass cannot be replayed; patch the model with graphs=False"
        )
    given = iter(inputs)
    arguments = {name: make(given) for name, make in layout.items()}
    args = [arguments.pop(name) for name in layout if type(name) is int]
    with snapshot.swapped(parameters):
        return fuse(code, layer, *args, **arguments)


def _maker(value: Any) -> Callable[[Any], Any]:
    """Makes the argument again from an iterator of tensors."""
    if type(value) is tuple:
        count = len(value)
        return lambda given: tuple([next(given) for _ in range(count)])
    return next if type(value) is Tensor else lambda given: value


class _Replayer:
    """One layer's recording, and its run of equal calls."""

    def __init__(self, fuse: Callable[..., Any], code: Callable[..., Any], layer: nn.Module) -> None:
        self.fuse, self.code = fuse, code
        self.size = sum(parameter.numel() for parameter in layer.parameters())
        self.patience = _PATIENCE
        self.reordered = False
        """Whether it was last dropped for its place in the order. The order may vary, so that is tried again only
        after an unbroken run of replays."""
        self.recording: replay.Recording | None = None
        self.restart(None)

    def restart(self, key: Any) -> None:
        self.key, self.recording = key, None
        self.calls: int = 0
        self.hits: int = 0
        self.misses: int = 0
        self.snapshot: Any = None

    def run(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        key, inputs = _describe(args, kwargs, MOST_WORK // self.size)
        if key is None or key != self.key or (self.snapshot and not self.snapshot.holds(layer)):
            if self.recording and graphs.is_recording(self.recording.y.device):
                return None
            if self.recording:
                _release()
            self.restart(key)
            if key is not None:
                note(_LAUNCHED, "CUDA graphs replay only a call that repeats, in the same shapes")
            return None
        self.calls += 1
        if self.calls == self.patience - 1:  # one call early, to catch code that changes its own module
            self.snapshot = Snapshot(layer)
        elif self.calls == self.patience:
            self.layout = {name: _maker(value) for name, value in (*enumerate(args), *kwargs.items())}
            self._record(self._function(layer), inputs)
        recording = self.recording
        if recording and recording.is_free():
            self.hits, self.misses = self.hits + 1, 0
            self.reordered &= self.hits < _PAID
            note("its kernels, replayed from CUDA graphs")
            return recording.run(self._function(layer), inputs, self.snapshot.tensors)
        note(
            _LAUNCHED,
            "CUDA graphs need more equal calls, free memory, and a layer without hooks, dropout or 4-bit weights",
        )
        if recording and not recording.awaits_backward():
            self.hits, self.misses = 0, self.misses + 1
            if self.misses == _MISSES and not self.reordered:
                _release(reordered=True)
                self.restart(key)
        return None

    def next_patience(self) -> int:
        return _PATIENCE if self.calls > self.patience + _PAID else 2 * self.patience

    def _function(self, layer: nn.Module) -> replay.Function:
        """Never kept here, since the layer holds this object."""
        return partial(_call, self.fuse, self.code, layer, self.snapshot, self.layout)

    def _record(self, function: replay.Function, inputs: list[Tensor]) -> None:
        x, parameters = inputs[0], self.snapshot.tensors
        if not (self.snapshot.is_complete and any(tensor.requires_grad for tensor in parameters)):
            return
        try:
            if x.device in _spent and x.device not in _pools:
                _spent.remove(x.device)
                torch.cuda.empty_cache()
            if graphs.has_room(x.device) and replay.can_record(function, inputs, parameters):
                _spent.add(x.device)
                pools = _pools.get(x.device) or replay.Pools()
                self.recording = replay.Recording(function, inputs, parameters, pools)
                _pools[x.device] = pools
                _holders.add(self)
        except Exception as error:
            self.patience *= 8
            self.restart(None)
            warnings.warn(f"fusewright runs a layer without CUDA graphs: {type(error).__name__}: {error}", stacklevel=2)


def _release(reordered: bool = False) -> None:
    """Drops every layer's recording, since their memory returns only when all are gone.

    A layer that is recorded late blocks those that run after it. So all wait for equally many calls, and this pass
    counts as much for a layer that has already run as for the others.
    """
    holders = list(_holders)
    patience = max((holder.next_patience() for holder in holders), default=_PATIENCE)
    for holder in holders:
        holder.patience, holder.reordered = patience, reordered
        holder.restart(holder.key if holder.recording and holder.recording.awaits_backward() else None)
    _holders.clear()
    _pools.clear()


def run(
    fuse: Callable[..., Any], code: Callable[..., Any], layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor | None:
    """`fuse(code, layer, *args, **kwargs)`, or None if the caller must run it."""
    fused: Any = getattr(layer.__dict__.get("forward"), "__self__", None)
    if not hasattr(fused, "replayer") or torch._C._current_graph_task_id() >= 0:
        return None
    if fused.replayer is None or fused.replayer.code is not code:
        fused.replayer = _Replayer(fuse, code, layer)
    if not fused.replayer.size:  # ZeRO-3, FSDP1 and `nn.DataParallel` keep the weights elsewhere
        return None
    return fused.replayer.run(layer, args, kwargs)  # type: ignore[no-any-return]
