"""Joins extensions, and third parties' functions, to the dispatcher."""

import inspect
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.extensions.extension import Extension, NotBuiltError
from fusewright.runtime import dispatch, settings
from fusewright.runtime.device import read_facts
from fusewright.runtime.dispatch import trace_constant
from fusewright.runtime.errors import ExtensionError

_BUILT_IN = tuple(dispatch.BACKEND_NAMES)
_extensions: list[Extension] = []
"""Dynamo passes only plain values to a `trace_constant` function, so a refusal knows its extension by position."""
_failures: dict[tuple[Extension, bool], str] = {}
"""Why each did not load, with and without leave to build. Neither is tried twice."""


def extension_refusal(extension: Extension, backend: str) -> Callable[[Tensor], str | None]:
    """Makes the function that says why `backend` cannot run `extension` on a tensor's device. It loads it if it can."""
    position, on_cpu = len(_extensions), extension.device_type == "cpu"
    _extensions.append(extension)

    def refusal(tensor: Tensor) -> str | None:
        # A trace must not read what `_refusal` may change under it.
        if tensor.is_cpu and on_cpu and not torch.compiler.is_compiling() and extension._ops is not None:
            return None
        return _refusal(position, tensor.device, dispatch.forced_backend() == backend, dispatch.is_explaining())

    return refusal


@trace_constant
def _refusal(position: int, device: torch.device, forced: bool, explaining: bool) -> str | None:
    extension = _extensions[position]
    if device.type != extension.device_type:
        return f"it needs {extension.device_type} tensors, and these are on {device.type}"
    if device.type == "cuda" and (read_facts(device).capability or (0, 0)) < extension.minimum_capability:
        return f"{extension.absence()}, not {read_facts(device).architecture}"
    if extension._ops is not None:
        return None
    build = forced if settings.current.jit is None else settings.current.jit
    if failure := _failures.get((extension, build)):
        return failure
    try:
        if explaining and build and extension.support_jit and extension.find() is None:
            extension.assert_compatible()  # the call would build it; explaining the call must not
        else:
            extension.load(build=build)
    except ExtensionError as error:
        if not explaining:
            _failures[extension, build] = str(error)
            if not (forced or isinstance(error, NotBuiltError)):
                warnings.warn(f"fusewright falls back to another backend. {error}", stacklevel=2)
        return str(error)
    return None


def _registered(
    op: Callable[..., Any],
    name: str,
    priority: int,
    function: Callable[..., Any],
    refusal: Callable[..., str | None] | None,
    extension: Extension | None,
) -> dispatch.RegisteredBackend:
    parameters = inspect.signature(op).parameters.values()
    place = {p.name: position for position, p in enumerate(parameters)}
    positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
    options = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}

    def options_of(what: str, callee: Callable[..., Any]) -> list[str]:
        signature = inspect.signature(callee)
        takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        named = [option for option in options if takes_all or option in signature.parameters]
        try:
            signature.bind(*positional, **dict.fromkeys(named))
        except TypeError as error:
            wanted = ", ".join(positional)
            raise TypeError(f"{what} must take ({wanted}), then any of {op.__name__}'s options: {error}") from error
        return named

    taken, asked = options_of("function", function), options_of("refusal", refusal) if refusal else []
    lacking = [(option, default) for option, default in options.items() if option not in taken]
    unloadable = extension_refusal(extension, name) if extension else None

    def call(callee: Callable[..., Any], named: list[str], given: Sequence[Any]) -> Any:
        return callee(*given[: len(positional)], **{option: given[place[option]] for option in named})

    def refuse(given: Sequence[Any]) -> str | None:
        for option, default in lacking:
            if isinstance(given[place[option]], Tensor) or given[place[option]] != default:
                return f"it has no option {option}"
        if refusal and (reason := call(refusal, asked, given)):
            return str(reason)
        return unloadable(given[0]) if unloadable else None

    return dispatch.RegisteredBackend(name, priority, lambda given: call(function, taken, given), refuse)


def register_backend(
    op: Callable[..., Any],
    name: str,
    function: Callable[..., Any],
    *,
    priority: int = 50,
    refusal: Callable[..., str | None] | None = None,
    extension: Extension | None = None,
) -> Callable[[], None]:
    """Adds a backend to a public op, such as `fusewright.rms_norm`. Returns a function that removes it again.

    The ops are those that `fusewright doctor` lists; what is built on them, such as `dpo_loss` and `linear_kl_div`,
    takes none. Where `patch` fuses across ops, as in a whole gated MLP, it uses the built-in kernels.

    Args:
        name: what `use_backend` and `explain` call it.
        function: takes the op's positional arguments, already checked, and whichever of its keyword options it names.
            A call that sets any other option is refused. It returns what the op returns, with its own gradients, so
            refuse what it cannot differentiate.
        priority: the highest that accepts a call runs. The built-in ones are `native` 30, `triton` 20 and `torch` 0.
            Attention has `triton` 28, `npu` 25 and `sdpa` 20.
        refusal: takes arguments in the same way, and returns why `function` cannot take them, or None.
        extension: loaded before the first call. Tensors on another kind of device are refused, and so is every call
            if it does not load.
    """
    row = dispatch.OPS.get(getattr(op, "__name__", ""))
    if row is None or not getattr(op, "__module__", "").startswith("fusewright.ops."):
        raise TypeError(f"op is {op!r}; pass one of fusewright's public ops, such as fusewright.rms_norm")
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
        raise ValueError(f"name is {name!r}; use lower-case letters, digits and underscores")
    if name in _BUILT_IN or any(name == backend.name for backend in row.registered):
        raise ValueError(f"name is {name!r}, which is taken; choose another for this backend of {row.name}")
    if not isinstance(priority, int | float):
        raise TypeError(f"priority is {priority!r}; pass a number")
    backend = _registered(op, name, priority, function, refusal, extension)
    row.registered = (*row.registered, backend)
    if name not in dispatch.BACKEND_NAMES:
        dispatch.BACKEND_NAMES.append(name)

    def remove() -> None:
        row.registered = tuple(other for other in row.registered if other is not backend)
        if name in dispatch.BACKEND_NAMES and all(b.name != name for o in dispatch.OPS.values() for b in o.registered):
            dispatch.BACKEND_NAMES.remove(name)

    return remove
