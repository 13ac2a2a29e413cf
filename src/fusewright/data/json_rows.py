"""JSON and JSON Lines. Both are read as a run of values, so either may carry the other's extension."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fusewright.data.chat import is_chat
from fusewright.data.columns import CONVENTIONAL, fold

BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte order marks.
BETWEEN_ITEMS = re.compile(r"[\s,:]*")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"an object repeats the key {max(keys, key=keys.count)!r}")
    return fields


DECODER = json.JSONDecoder(object_pairs_hook=_object)


def json_rows(path: Path, text: str, lines: bool) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record with the line it starts on. With `lines`, a lone object is a record and never a wrapper."""
    values = list(_values(path, text, 0, BETWEEN_VALUES))
    if len(values) == 1 and not (lines and isinstance(values[0][1], dict)):
        values = _unwrap(path, text, *values[0])
    line, counted = 1, 0
    for start, value in values:
        line, counted = line + text.count("\n", counted, start), start
        yield line, value if isinstance(value, dict) else {"text": value}


def _values(path: Path, text: str, start: int, gap: re.Pattern[str]) -> Iterator[tuple[int, Any]]:
    """Values with their offsets, which `json.loads` does not give, up to the end of the text or of a container."""
    while (start := gap.match(text, start).end()) < len(text):  # type: ignore[union-attr]
        if gap is BETWEEN_ITEMS and text[start] in "]}":
            return
        try:
            value, end = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, start) + 1
            at = getattr(error, "lineno", line)
            cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            within = f" in the value that starts on line {line}" if at != line else ""
            raise ValueError(f"{path}, line {at}: invalid JSON ({cause}){within}; repair or remove it") from error
        yield start, value
        start = end


def _unwrap(path: Path, text: str, start: int, value: Any) -> list[tuple[int, Any]]:
    """The records in a file's only value."""
    if isinstance(value, list) and not is_chat(value):
        return list(_values(path, text, start + 1, BETWEEN_ITEMS))
    if not isinstance(value, dict) or not value:
        return [(start, value)]
    if any(fold(key) in CONVENTIONAL and (isinstance(item, str) or is_chat(item)) for key, item in value.items()):
        return [(start, value)]
    members = dict(zip(value, list(_values(path, text, start + 1, BETWEEN_ITEMS))[1::2], strict=True))
    lists = [key for key, item in value.items() if isinstance(item, list) and not is_chat(item)]
    tables = [key for key in lists if any(isinstance(item, dict) for item in value[key])]
    if len(tables) > 1:
        line = text.count("\n", 0, members[tables[1]][0]) + 1
        raise ValueError(f"{path}, line {line}: several lists of records, {tables}; save the one to use on its own")
    if tables:
        return _unwrap(path, text, *members[tables[0]])
    # One entry for each column: {"text": ["a", "b"]}, or pandas' {"text": {"0": "a", "1": "b"}}.
    columns = {key: dict(enumerate(item)) if key in lists else item for key, item in value.items()}
    index = next(iter(columns.values()))
    aligned = all(isinstance(column, dict) and column.keys() == index.keys() for column in columns.values())
    if aligned and all(str(row).isdigit() for row in index):
        return [(start, {key: column[row] for key, column in columns.items()}) for row in index]
    return [(start, value)]
