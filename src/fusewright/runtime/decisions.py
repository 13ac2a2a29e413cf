"""What a call ran, and why not something faster. Code notes each choice where it makes it, for `explain` to show."""

import threading
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

Record = dict[str, str]
"""What ran: why nothing faster did, or "" if it is the fastest way."""


class _Local(threading.local):
    def __init__(self) -> None:
        self.record: Record | None = None


_local = _Local()


def current() -> Record | None:
    """The record that is being written. Compiled code has none, since its Python runs only once."""
    return None if is_compiling() else _local.record


def note(ran: str, why: str | None = None) -> None:
    if (record := current()) is not None:
        record[ran] = why or ""


def correct(record: Record | None, planned: str, ran: str, why: str = "") -> None:
    """For a choice that is made after the note, or after the call."""
    if record is not None:
        record.pop(planned, None)
        record.setdefault(ran, why)


def recorded(record: Record | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function, whose notes go to `record`."""
    outer, _local.record = _local.record, record
    try:
        return function(*args, **kwargs)
    finally:
        _local.record = outer
