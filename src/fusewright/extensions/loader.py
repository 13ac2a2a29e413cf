"""Picks one of several extensions that do the same job."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fusewright.extensions.extension import Extension
from fusewright.runtime.errors import ExtensionError


@dataclass(frozen=True)
class Choice:
    extension: Extension
    ops: Any
    """What its `load()` returned."""
    passed_over: dict[str, str]
    """Why not each of the others."""

    def __str__(self) -> str:
        return "\n".join([f"loaded {self.extension.name}", *_lines(self.passed_over)])


def _lines(reasons: dict[str, str]) -> list[str]:
    return [f"  not {name}: {reason}" for name, reason in reasons.items()]


def load_best(extensions: Iterable[Extension], *, build: bool | None = None) -> Choice:
    """Loads the highest-priority extension that works here; of equals, the first. `build` is as in `Extension.load`."""
    chosen: tuple[Extension, Any] | None = None
    reasons: dict[str, str] = {}
    for extension in sorted(extensions, key=lambda extension: -extension.priority):
        if chosen:
            place = "has the higher priority" if chosen[0].priority > extension.priority else "comes first"
            reasons[extension.name] = f"{chosen[0].name} {place}"
            continue
        try:
            chosen = extension, extension.load(build=build)
        except ExtensionError as error:
            reasons[extension.name] = str(error)
    if chosen is None:
        raise ExtensionError("\n".join(["no extension can be loaded", *_lines(reasons)]))
    return Choice(*chosen, reasons)
