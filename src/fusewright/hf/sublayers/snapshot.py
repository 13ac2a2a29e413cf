"""Tells whether anything that a layer's code can read of the layer has changed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from fusewright.hf.recipe import free_slot, has_hooks, is_plain, recipe_of
from fusewright.runtime.replay import places

_LIBRARIES = ("torch.nn.", "transformers.", "peft.")
"""Other code may do things, such as count its calls in a global, that no snapshot shows."""
_UNREAD = frozenset(
    "_state_dict_hooks _state_dict_pre_hooks _load_state_dict_pre_hooks _load_state_dict_post_hooks "
    "_non_persistent_buffers_set _forward_hooks_with_kwargs _forward_hooks_always_called "
    "_forward_pre_hooks_with_kwargs".split()
)
"""What a module keeps for `state_dict`, and the options of hooks, which change only when the hooks do."""


def _is_closed(module: Any) -> bool:
    """Whether it depends on nothing but its arguments, its registered tensors and its settings."""
    kind, state = type(module), vars(module)
    owners = kind.__module__, getattr(kind.forward, "__module__", None) or ""
    chosen = getattr(state.get("config"), "_attn_implementation", None)
    if not all(owner.startswith(_LIBRARIES) for owner in owners) or chosen not in (None, "sdpa", "eager", "fusewright"):
        return False
    return not any(isinstance(value, Tensor) for value in state.values())


def _settings(layer: nn.Module) -> dict[str, Any]:
    """Without its forward, which holds the snapshot."""
    return {name: value for name, value in vars(layer).items() if not callable(value)}


class Snapshot:
    def __init__(self, layer: nn.Module) -> None:
        modules = list(layer.modules())
        stores: list[Any] = [store for module in modules for store in (module._parameters, module._buffers)]
        self._slots = [(store, name) for store in stores for name, tensor in store.items() if tensor is not None]
        self.tensors: list[Tensor] = [store[name] for store, name in self._slots]
        self.is_complete = (
            all(map(_is_closed, modules))
            and all(not has_hooks(m) and (free_slot(m) == "forward" or recipe_of(m)) for m in modules[1:])
            and all(is_plain(tensor) and tensor.numel() > 1 for tensor in self.tensors)
        )
        """Whether the layer's result follows from its arguments and what is watched here."""
        self._places = places(self.tensors) if self.is_complete else []
        self._settings = _settings(layer)
        states = [self._settings, *map(vars, modules[1:])]
        configs = {id(config): config for state in states if hasattr(config := state.get("config"), "__dict__")}
        states += map(vars, configs.values())
        inner = [
            value
            for state in states
            for name, value in state.items()
            if isinstance(value, (dict, list, set)) and name not in _UNREAD
        ]
        self._empty = [value for value in inner if not value]
        self._live = [*states[1:], *filter(None, inner)]
        self._frozen = [dict(value) if isinstance(value, dict) else value.copy() for value in self._live]

    def settings_hold(self, layer: nn.Module) -> bool:
        try:
            return not any(self._empty) and self._frozen == self._live and self._settings == _settings(layer)
        except (RuntimeError, ValueError):  # a tensor or an array has been replaced, and `==` compared its elements
            return False

    def holds(self, layer: nn.Module) -> bool:
        return self.settings_hold(layer) and (not self.is_complete or self._places == places(self.tensors))

    @contextmanager
    def swapped(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Gives the layer these in place of its own."""
        before = [store[name] for store, name in self._slots]
        try:
            for (store, name), tensor in zip(self._slots, tensors, strict=True):
                store[name] = tensor
            yield
        finally:
            for (store, name), tensor in zip(self._slots, before, strict=True):
                store[name] = tensor
