"""Strict decoding of JSON, and values that a file may hold either as they are or as a string of JSON."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fusewright.runtime.errors import DataError


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for key, value in pairs:
        if key in fields:
            raise DataError(f"an object repeats the key {key!r:.60}")
        fields[key] = value
    return fields


DECODER = json.JSONDecoder(object_pairs_hook=unique)


def invalid(path: Path, line: int, cause: str) -> DataError:
    return DataError(f"{path}, line {line}: invalid JSON ({cause:.200}); repair or remove it")


def parsed(value: Any) -> Any:
    """The list or object that a string spells, as CSV and many data sets store them. Anything else as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return DECODER.decode(value)
        except (ValueError, RecursionError):
            pass
    return value


def as_list(value: Any) -> list[Any]:
    """The items of a list, or of a string that spells one. Anything else is the only item."""
    return value if isinstance(value := parsed(value), list) else [value]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
