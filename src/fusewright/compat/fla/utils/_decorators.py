"""FLA's decorators for kernel launchers."""

import inspect
from collections import deque
from collections.abc import Callable, Collection
from functools import partial, wraps
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from fusewright.compat.fla.utils._environment import setting
from fusewright.compat.fla.utils._hardware import device_context

Function = Callable[..., Any]


def input_guard(fn: Function | None = None, *, no_guard_contiguous: bool | Collection[str] = False) -> Any:
    """Runs `fn` on its first tensor's device, with contiguous tensors. `no_guard_contiguous` exempts names, or all."""
    if fn is None:
        return partial(input_guard, no_guard_contiguous=no_guard_contiguous)
    positions = dict(enumerate(inspect.signature(fn).parameters))

    def guarded(name: str | None, value: Any) -> Any:
        exempt = no_guard_contiguous if isinstance(no_guard_contiguous, bool) else name in no_guard_contiguous
        return value.contiguous() if isinstance(value, Tensor) and not exempt else value

    @wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        with device_context(tensors[0].device if tensors else torch.device("cpu")):
            return fn(
                *(guarded(positions.get(index), value) for index, value in enumerate(args)),
                **{name: guarded(name, value) for name, value in kwargs.items()},
            )

    return call


def contiguous(fn: Function) -> Function:
    """An older name of `input_guard`."""
    return input_guard(fn)


def _identity(value: Any) -> tuple[int, int]:
    return id(value), value._version if isinstance(value, Tensor) else 0


def tensor_cache(fn: Function) -> Function:
    """Remembers the last few results, for calls with the very same objects and no tensor changed in place since."""
    recent: deque[tuple[Any, Any, Any]] = deque(maxlen=setting("FLA_TENSOR_CACHE_SIZE"))

    @wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        if (
            torch.compiler.is_compiling()
            or setting("FLA_DISABLE_TENSOR_CACHE")
            or any(isinstance(value, Tensor) and value.is_inference() for value in values)  # these count no changes
        ):
            return fn(*args, **kwargs)
        key = list(map(_identity, args)), {name: _identity(value) for name, value in kwargs.items()}
        for known, result, _ in tuple(recent):  # a copy, since the autograd thread may append
            if known == key:
                return result
        result = fn(*args, **kwargs)
        recent.append((key, result, values))  # holding the arguments keeps their ids from being used again
        return result

    return call


def require_version(version: str, hint: str | None) -> Callable[[Function], Function]:
    """Checks a requirement such as "triton>=3.0" at each call. As in FLA, tensors are also made contiguous."""

    def decorate(fn: Function) -> Function:
        guarded = input_guard(fn)

        @wraps(fn)
        def call(*args: Any, **kwargs: Any) -> Any:
            from transformers.utils import versions

            versions.require_version(version, hint)
            return guarded(*args, **kwargs)

        return call

    return decorate


def checkpoint(fn: Function) -> Function:
    """Runs `fn` again in the backward pass instead of keeping its activations. By default it is not reentrant."""

    @wraps(fn)
    def call(*args: Any, use_reentrant: bool = False, **kwargs: Any) -> Any:
        return torch.utils.checkpoint.checkpoint(fn, *args, use_reentrant=use_reentrant, **kwargs)

    return call
