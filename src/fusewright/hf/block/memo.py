"""Keeps what was read from a layer's children until any of them changes. Reading costs the host as much as a replay."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any
from weakref import WeakSet

from torch import nn

from fusewright.hf import probe
from fusewright.hf.recipe import HOOK_STORES, has_global_hooks
from fusewright.ops.block.node import Program
from fusewright.runtime import decisions

Read = Callable[[], tuple[Program | None, str]]
"""It gives a program, and why that is not the whole layer."""
_COST, _MOST_CREDIT, _RETRY = 3, 9, 1 / 16
"""A snapshot costs what three uses of it save. Where they are not used, as in DPO, one is tried every 48 calls."""


class _Snapshot:
    """It knows nothing of what was read: it compares every attribute of every module inside the layer."""

    def __init__(self, layer: nn.Module, context: Hashable, program: Program, notes: decisions.Record) -> None:
        self.context, self.program, self.notes = context, program, notes
        found: list[Any] = [layer._modules]
        for module in list(layer.modules())[1:]:
            found += module.__dict__, module._modules, module._parameters, *map(module.__dict__.get, HOOK_STORES)
            found += [value for value in probe.settings(module).values() if isinstance(value, (dict, list, set))]
        self._empty, self._live = [one for one in found if not one], [one for one in found if one]
        self._copies = [one.copy() for one in self._live]

    def is_unchanged(self) -> bool:
        try:
            return not any(self._empty) and self._live == self._copies
        except (RuntimeError, ValueError):  # two different arrays were compared
            return False

    def holds(self, context: Hashable) -> bool:
        return context == self.context and self.is_unchanged() and not has_global_hooks() and self.program.is_current()


class Memo:
    def __init__(self) -> None:
        self.snapshot: _Snapshot | None = None
        self._credit: float = _COST
        _memos().add(self)

    def program_of(self, layer: nn.Module, context: Hashable, read: Read) -> tuple[Program | None, str]:
        """`context` is all that `read` depends on, besides the layer's children."""
        program: Program | None
        if (snapshot := self.snapshot) and snapshot.holds(context):
            program, reason, notes = snapshot.program, "", snapshot.notes
            self._credit = min(self._credit + 1, _MOST_CREDIT)
        else:
            self.snapshot, notes = None, {}
            program, reason = decisions.recorded(notes, read)
            if self._credit < 0:
                self._credit += _RETRY
            # A tensor that is no parameter, such as a 4-bit weight's memory, would stay behind when the model moves.
            elif program and not reason and all([type(tensor) is nn.Parameter for tensor in program.tensors]):
                self.snapshot, self._credit = _Snapshot(layer, context, program, notes), self._credit - _COST
        for ran, why in notes.items():
            decisions.note(ran, why)
        return program, reason


@cache
def _memos() -> WeakSet[Memo]:
    """They let go whenever a module or a parameter is replaced, which they would keep in memory."""

    def let_go(parent: nn.Module, name: str, new: Any) -> None:
        old = parent._modules.get(name, parent._parameters.get(name))
        if old is not None and old is not new:
            for memo in list(memos):
                memo.snapshot = None

    memos: WeakSet[Memo] = WeakSet()
    nn.modules.module.register_module_module_registration_hook(let_go)
    nn.modules.module.register_module_parameter_registration_hook(let_go)
    return memos
