"""Tells the hooks and the code that may read a layer's padding from those that only manage weights or count calls."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from fusewright.hf import sharded
from fusewright.hf.recipe import has_hooks, hooks_of, is_replaced, patch_of

_CAPTURING, _COUNTING = "transformers.utils.output_capturing", "torch.utils.module_tracker"
_KNOWN = ("torch.", "transformers.", "bitsandbytes.", "fla.", "fusewright.")
_KNOWN_IN_PEFT = ("peft.tuners.lora.", "peft.tuners.trainable_tokens.", "peft.tuners._buffer_dict", "peft.utils.")


def _reads_values(hook: Callable[..., Any]) -> bool:
    """transformers leaves its own hooks in place. They read only in a call that asks for an `output_`."""
    if getattr(hook, "__name__", "").startswith("make_inputs_require_grad"):  # for checkpointing; PEFT has one too
        return False
    return getattr(hook, "__module__", None) not in (_CAPTURING, _COUNTING) and not sharded.engine_of(hook)


def _is_foreign(module: nn.Module, state: dict[str, Any]) -> bool:
    """Whether it runs code that may not treat each token alone, as a router that averages over a row does not."""
    fused = patch_of(module)
    if "forward" in state and "_hf_hook" not in state and getattr(state["forward"], "__self__", state) is not fused:
        return is_replaced(module)
    return not (_is_known(type(module).__module__) or (fused and fused.recipe))


@cache
def _is_known(home: str) -> bool:
    return home.startswith(_KNOWN + _KNOWN_IN_PEFT)


def is_watched(modules: list[Any], skipped: nn.Module | None = None) -> bool:
    """Whether a hook or foreign code reads any of these, or any module in them but `skipped`. The list is used up."""
    while modules:
        if (module := modules.pop()) is None or module is skipped:
            continue
        state = module.__dict__
        hooks = state["_forward_hooks"] or state["_forward_pre_hooks"] or state["_backward_hooks"]
        if (hooks or state["_backward_pre_hooks"]) and any(map(_reads_values, hooks_of(module))):
            return True
        if "forward" in state or not _is_known(type(module).__module__):
            if _is_foreign(module, state):
                return True
            if (memo := getattr(patch_of(module), "memo", None)) and memo.snapshot and memo.snapshot.is_unchanged():
                continue  # its children are still those that a block took whole
        modules += state["_modules"].values()
    return any(map(_reads_values, hooks_of(None)))


def _captures_weights(hook: Any) -> bool:
    if getattr(hook, "__module__", None) != _CAPTURING:
        return False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    return [cells[name].cell_contents for name in ("key", "index") if name in cells] == ["attentions", 1]


def must_call(attention: nn.Module) -> bool:
    """Whether it has hooks, but for the one that captures its weights. SDPA returns none."""
    if not has_hooks(attention):
        return False
    hooks = hooks_of(attention) + hooks_of(None)
    return attention._compiled_call_impl is not None or not all(map(_captures_weights, hooks))
