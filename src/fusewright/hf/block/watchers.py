"""Tells the hooks that read a module's values from those that only manage its weights or count its calls."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.nn.modules import module as shared
from torch.utils.hooks import RemovableHandle

from fusewright.hf import sharded
from fusewright.hf.recipe import has_hooks

_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_CAPTURING, _COUNTING = "transformers.utils.output_capturing", "torch.utils.module_tracker"
_unwatched: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


def _hooks(owner: Any, prefix: str) -> list[Any]:
    return [hook for kind in _KINDS for hook in getattr(owner, prefix + kind).values()]


def _reads_values(hook: Callable[..., Any]) -> bool:
    """transformers leaves its own hooks in place. They read only in a call that asks for an `output_`."""
    if getattr(hook, "__name__", "").startswith("make_inputs_require_grad"):  # for checkpointing; PEFT has one too
        return False
    return getattr(hook, "__module__", None) not in (_CAPTURING, _COUNTING) and not sharded.engine_of(hook)


def is_watched(modules: list[Any], spared: Any = None) -> bool:
    """Whether a hook reads any of these, or any module in them but `spared`. The list is used up."""
    while modules:
        if (module := modules.pop()) is not None and module is not spared:
            state = module.__dict__
            if (
                state["_forward_hooks"]
                or state["_forward_pre_hooks"]
                or state["_backward_hooks"]
                or state["_backward_pre_hooks"]
            ):
                if any(map(_reads_values, _hooks(module, "_"))):
                    return True
            modules += state["_modules"].values()
    return any(map(_reads_values, _hooks(shared, "_global_")))


def is_stack_watched(stack: nn.Module, spared: Any) -> bool:
    """Thousands of modules take milliseconds, so they are gone through again only once PyTorch has made a new hook."""
    if _unwatched.get(stack) != (made := RemovableHandle.next_id):
        if is_watched([stack], spared):
            return True
        _unwatched[stack] = made
    return False


def _captures_weights(hook: Any) -> bool:
    if getattr(hook, "__module__", None) != _CAPTURING:
        return False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    return [cells[name].cell_contents for name in ("key", "index") if name in cells] == ["attentions", 1]


def must_call(attention: nn.Module) -> bool:
    """Whether it has hooks, but for the one that captures its weights. SDPA returns none."""
    if not has_hooks(attention):
        return False
    hooks = _hooks(attention, "_") + _hooks(shared, "_global_")
    return attention._compiled_call_impl is not None or not all(map(_captures_weights, hooks))
