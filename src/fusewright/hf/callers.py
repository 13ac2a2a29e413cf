"""What the call stack says about the model's forward pass.

Looking up the stack leaves the model's own `forward` alone. Wrapping it would confuse Trainer, which inspects it, and
Accelerate, which rebinds it; and PEFT calls it directly, past any hook.
"""

import inspect
import sys
import threading
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import distributed, nn

from fusewright.runtime.errors import PatchError

GROUP = "sequence_group"
_SEARCH_DEPTH = 25


class _Local(threading.local):
    has_split = False
    """Whether a stack has taken its share of the rows since a head last asked."""


local = _Local()


def has_ranks() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def check_rows_were_split() -> None:
    """For a head, so that a model whose stack is not patched does not ignore the keyword."""
    has_split, local.has_split = local.has_split, False
    if not has_split and has_ranks() and outer_arguments().get(GROUP) is not None:
        raise PatchError(f"{GROUP} is given, but this model's stack of layers is not patched; patch's report says why")


def refuse_split_rows(kwargs: dict[str, Any]) -> None:
    """For any module that was patched with `attention=False`, since its stack and its head may both be stock.

    Compiled code cannot look up the call stack. There, only a module that is handed the keyword sees it.
    """
    is_given = kwargs.get(GROUP) is not None
    if is_given or (not torch.compiler.is_compiling() and has_ranks() and outer_arguments().get(GROUP) is not None):
        raise PatchError(
            f"{GROUP} is given, but this model is quantised or was patched with attention=False, so each rank would "
            "attend to its own tokens alone. Give it whole rows, or split a float model patched with attention=True"
        )


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_SEARCH_DEPTH):
        if frame is None:
            return
        yield frame
        frame = frame.f_back


def outer_arguments() -> dict[str, Any]:
    """The arguments of the outermost `forward` of a transformers model that is running: those that the user gave."""
    found = None
    for frame in _frames():
        if frame.f_code.co_name == "forward" and frame.f_globals.get("__name__", "").startswith("transformers.models."):
            found = frame
    if found is None:
        return {}
    code, values = found.f_code, found.f_locals
    arguments = {name: values.get(name) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
    return arguments | (values.get(inspect.getargs(code).varkw or "") or {})


class LabelledCall(NamedTuple):
    """A call that was given labels. It does not hold the frame, which would keep its tensors alive."""

    frame_id: int
    code: CodeType
    model: "weakref.ref[nn.Module] | None"
    """Its `self`, if that is a module."""

    def is_running_forward(self) -> bool:
        """Whether it is a module's forward pass and has not returned, so that no optimizer can have stepped."""
        identity = self.frame_id, self.code
        return self.code.co_name == "forward" and any((id(f), f.f_code) == identity for f in _frames())


def labelled_frame() -> FrameType | None:
    """The nearest calling function that has a `labels` argument, if it was given some."""
    for frame in _frames():
        code = frame.f_code
        if "labels" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            return None if frame.f_locals.get("labels") is None else frame
    return None


def labelled_call() -> LabelledCall | None:
    if (frame := labelled_frame()) is None:
        return None
    model = weakref.ref(owner) if isinstance(owner := frame.f_locals.get("self"), nn.Module) else None
    return LabelledCall(id(frame), frame.f_code, model)
