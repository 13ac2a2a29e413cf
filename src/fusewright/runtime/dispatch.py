"""Chooses a backend for each call. Dynamo traces this code, so what it cannot trace sits behind `trace_constant`."""

import importlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd import forward_ad

from fusewright.runtime import decisions, settings
from fusewright.runtime.errors import BackendError

BACKEND_NAMES = ["native", "triton", "torch", "flash_attn", "varlen", "sdpa", "npu"]
"""`register_backend` adds to them. No op has "flash_attn" or "varlen", so forcing one leaves the choice automatic."""

_WORDS = {
    "native": "a native kernel",
    "triton": "a Triton kernel",
    "torch": "plain PyTorch",
    "sdpa": "PyTorch's SDPA",
    "npu": "the NPU's kernel",
}
_RARE = ("npu",)
"""Few machines have it, so a record does not say why it did not run."""

_F = TypeVar("_F", bound=Callable[..., Any])


def path_of(op: str, backend: str) -> str:
    """As a record names it."""
    return f"{op}, in {_WORDS.get(backend, backend)}"


def trace_constant(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo and Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def under_transform() -> bool:
    """Whether something other than plain autograd must see every operator: torch.func, forward mode or jit.trace."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or torch.jit.is_tracing()


def is_watched() -> bool:
    """Under a transform, or a dispatch mode such as a tracer or a memory tracker."""
    return under_transform() or torch._C._len_torch_dispatch_stack() > 0


def accept_all(*args: object) -> None:
    return None


class Backend:
    """One way to run an op: a lazily imported function, and the reasons why it cannot take a call."""

    def __init__(
        self,
        name: str,
        priority: int,
        target: str,
        refusal: Callable[..., str | None] = accept_all,
        exists: Callable[..., bool] | None = None,
    ) -> None:
        self.name = name
        self.priority = priority
        self.exists = exists
        """For a backend of one kind of device or call. Where it is False, forcing it leaves this op alone."""
        self.target = target
        """"module:function". It takes the op's validated arguments, as `refusal` does."""
        self.refusal = refusal
        self.function: Any = None
        self.failure: str | None = None


class RegisteredBackend(NamedTuple):
    """A third party's backend. Its functions take the public function's arguments in order, which are stable."""

    name: str
    priority: int
    function: Callable[[Sequence[Any]], Any]
    refusal: Callable[[Sequence[Any]], str | None]


class _Local(threading.local):
    def __init__(self) -> None:
        self.forced = settings.current.backend
        self.explaining = False


_local = _Local()
OPS: dict[str, "Op"] = {}


def forced_backend() -> str | None:
    return _local.forced


def is_explaining() -> bool:
    return _local.explaining


@trace_constant
def _load(op: str, position: int) -> str | None:
    """Imports a backend once. Returns why it cannot be loaded, or None."""
    backend = OPS[op].backends[position]
    if backend.function is None and backend.failure is None:
        module, name = backend.target.split(":")
        try:
            backend.function = getattr(importlib.import_module(module), name)
        except Exception as error:
            backend.failure = f"it failed to load ({type(error).__name__}: {error})"
            warnings.warn(f"fusewright cannot use the {backend.name} backend of {op}: {backend.failure}", stacklevel=2)
    return backend.failure


@dataclass(frozen=True)
class Explanation:
    """Which backend takes a call, and why the others do not."""

    op: str
    backend: str | None
    """None if the call would raise `BackendError`."""
    reasons: dict[str, str]

    def __str__(self) -> str:
        head = f"{self.op}: " + (f"runs on the {self.backend} backend" if self.backend else "no backend takes it")
        return "\n".join([head, *(f"  not {name}: {reason}" for name, reason in self.reasons.items())])


class _Explained(BaseException):
    """Carries an explanation out of the call that `explain` makes, past any `except Exception`."""


def only_seems_to_record() -> bool:
    """Gradients are on inside inference mode. PyTorch's operators record nothing there, and ours would try to."""
    return not torch.compiler.is_compiling() and torch.is_inference_mode_enabled() and torch.is_grad_enabled()


class Op:
    """An op's backends, highest priority first. Calling it runs the first that accepts the arguments."""

    def __init__(self, name: str, *backends: Backend) -> None:
        self.name = name
        self.backends = sorted(backends, key=lambda backend: -backend.priority)
        self.names = tuple(backend.name for backend in self.backends)
        self._paths = tuple(path_of(name, backend) for backend in self.names)
        self.registered: tuple[RegisteredBackend, ...] = ()
        OPS[name] = self

    def _forced(self, args: Sequence[Any]) -> str | None:
        _check_name(forced := _local.forced or "", "FUSEWRIGHT_BACKEND")
        absent = any(row.name == forced and row.exists and not row.exists(*args) for row in self.backends)
        return None if absent else forced

    def __call__(self, *args: Any) -> Any:
        if _local.explaining:
            raise _Explained(self.explain(*args))
        if only_seems_to_record():
            with torch.no_grad():
                return self(*args)
        forced = None if _local.forced is None else self._forced(args)
        why = f"the {forced} backend is forced" if forced in self.names and forced != self.names[0] else ""
        for position, backend in enumerate(self.backends):
            if forced in self.names and forced != backend.name:
                continue
            if (reason := backend.refusal(*args) or _load(self.name, position)) is None:
                decisions.note(self._paths[position], why)
                return backend.function(*args)
            if backend.name not in _RARE:
                why += f"{'; ' if why else ''}not {_WORDS.get(backend.name, backend.name)}, since {reason}"
        raise BackendError(str(self.explain(*args)))

    def offer(self, public: Sequence[Any], *args: Any) -> Any:
        """Runs a registered backend if one is the choice. Otherwise it returns None, and the caller calls the op.

        `public` holds every argument of the public function. It is written out, since Dynamo cannot trace `locals()`.
        """
        explanation = self.explain(*args, public=public)
        if _local.explaining:
            raise _Explained(explanation)
        if explanation.backend is None:
            raise BackendError(str(explanation))
        for backend in self.registered:
            if backend.name == explanation.backend:
                decisions.note(f"{self.name}, in the {backend.name} backend")
                if (result := backend.function(public)) is None:
                    raise TypeError(f"the {backend.name} backend of {self.name} returned None, not the op's result")
                return result
        return None

    def explain(self, *args: Any, public: Sequence[Any] | None = None) -> Explanation:
        forced = None if _local.forced is None else self._forced(args)
        rows: list[Any] = [*self.backends, *(self.registered if public else ())]
        names = [row.name for row in rows]
        chosen, reasons = None, {}
        for position in sorted(range(len(rows)), key=lambda position: -rows[position].priority):
            row, ours = rows[position], position < len(self.backends)
            if forced in names and forced != row.name:
                reasons[row.name] = f"the {forced} backend is forced"
            elif reason := row.refusal(*args) if ours else row.refusal(public):
                reasons[row.name] = reason
            elif chosen:
                reasons[row.name] = f"{chosen} has the higher priority"
            elif ours and (reason := _load(self.name, position)):
                reasons[row.name] = reason
            else:
                chosen = row.name
        return Explanation(self.name, chosen, reasons)


def _check_name(name: str, source: str) -> None:
    if name not in BACKEND_NAMES:
        raise ValueError(f"{source} is {name!r}; use one of {', '.join(BACKEND_NAMES)}")


@contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Forces a backend, in this thread, for the ops that have it. None restores the automatic choice.

    A forced backend that refuses a call raises `BackendError`. With activation checkpointing, call `backward()`
    inside the block too, since it runs the forward pass again.
    """
    if name is not None:
        _check_name(name, "the backend")
    previous = _local.forced
    _local.forced = name
    try:
        # Autograd's worker threads would not see the override when they recompute a checkpoint.
        with nullcontext() if torch.compiler.is_compiling() else torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _local.forced = previous


def explain(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says which backend `op(*args, **kwargs)` would run on, and why not the others, without running it.

    `op` is a fusewright function or module. Bad arguments raise as they would in the call.
    """
    _local.explaining = True
    try:
        op(*args, **kwargs)
    except _Explained as explained:
        return explained.args[0]  # type: ignore[no-any-return]
    finally:
        _local.explaining = False
    raise TypeError(f"{op!r} called no fusewright op; pass one such as fusewright.rms_norm, then its arguments")
