"""Lives with the kernels that transformers fetches from the Hugging Face hub.

The `kernels` library sets or deletes an instance's `forward` when a model is loaded, and again at each `train()` and
`eval()`. A hub kernel computes what its class does, so a module that has one counts as unchanged.
"""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn

_STEP = "kernelize_layer"


def _library() -> dict[str, Any]:
    """The globals of `kernels.kernelize`, which moves between releases. Empty if that library is not in use."""
    kernelize = getattr(sys.modules.get("kernels"), "kernelize", None)
    return getattr(kernelize and inspect.unwrap(kernelize), "__globals__", {})


def is_eligible(module: nn.Module) -> bool:
    return hasattr(type(module), "kernel_layer_name")


def kernel_in(module: nn.Module, forward: Any) -> Callable[..., Any] | None:
    """The function of a `forward` that the library bound to this module, or None for any other."""
    if getattr(forward, "__self__", None) is not module or not is_eligible(module) or _STEP not in _library():
        return None
    loaded, source = (
        inspect.unwrap(_library()[_STEP]).__globals__.get("_CACHED_LAYER", {}),
        vars(module).get("_kernel_repo"),
    )
    known = any(layer.forward is forward.__func__ for layer in loaded.values())
    is_stock = forward.__func__ is type(module).forward
    return forward.__func__ if not is_stock and (known or (source is not None and source not in loaded)) else None


def protect_patches(patch_of: Callable[[nn.Module], Any]) -> None:
    """From now on the library leaves a patched module's `forward` alone, and its choice is kept for `unpatch`.

    It has no such switch for an instance, and any model that contains the module may call it. So its step for one
    module is wrapped. Modules that are not patched pass through.
    """
    names = _library()
    if (stock := names.get(_STEP)) is None or hasattr(stock, "protects_patches"):
        return

    @wraps(stock)
    def step(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = vars(module)
        if (patch := patch_of(module)) is None or "forward" not in state:
            return stock(module, *args, **kwargs)
        ours = state.pop("forward")
        try:
            result = stock(module, *args, **kwargs)
            patch.hub_kernel = kernel_in(module, state.get("forward"))
            return result
        finally:
            state["forward"] = ours

    vars(step)["protects_patches"] = True
    names[_STEP] = step
