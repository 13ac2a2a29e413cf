"""JSON and JSON Lines. Both are read as a run of values, so either may carry the other's extension."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from fusewright.data.chat import is_chat
from fusewright.data.columns import CONVENTIONAL, fold
from fusewright.data.json_cursor import Cursor, TooLong

BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte order marks.
SPACE = re.compile(r"[ \t\n]*")
BETWEEN_ITEMS = re.compile(r"[\s,:]*")
LONG_LIST = 1 << 20  # A file that opens with a list of more characters than this is read item by item.


def json_rows(path: Path, blocks: Iterator[str], lines: bool) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record with the line it starts on. With `lines`, a lone object is a record and never a wrapper."""
    for line, value in _records(Cursor(path, blocks), lines):
        yield line, value if isinstance(value, dict) else {"text": value}


def _records(cursor: Cursor, lines: bool) -> Iterator[tuple[int, Any]]:
    if not (opening := cursor.skip(BETWEEN_VALUES)):
        return
    line = cursor.line
    try:
        value, text = cursor.value(LONG_LIST if opening == "[" else None)
    except TooLong:
        items = _items(cursor)
        first = next(items, (line, None, ""))
        if not is_chat([first[1]]):
            yield from (item[:2] for item in chain([first], items))
            if cursor.skip(BETWEEN_VALUES):
                raise cursor.error("more follows the list of records") from None
            return
        value, text = [item[1] for item in chain([first], items)], ""
    if not cursor.skip(BETWEEN_VALUES) and not (lines and isinstance(value, dict)):
        yield from _unwrap(cursor.path, line, value, text)
        return
    yield line, value
    while cursor.skip(BETWEEN_VALUES):
        yield cursor.line, cursor.value()[0]


def _items(cursor: Cursor) -> Iterator[tuple[int, Any, str]]:
    """The line, value and text of each item of the list at the cursor."""
    cursor.step()
    following = cursor.skip(SPACE)
    while following != "]":
        yield cursor.line, *cursor.value()
        if (following := cursor.skip(SPACE)) == ",":
            cursor.step()
            cursor.skip(SPACE)
        elif following != "]":
            raise cursor.error("Expecting ',' delimiter" if following else "the list is not closed")
    cursor.step()


def _members(path: Path, line: int, text: str) -> Iterator[tuple[int, Any, str]]:
    """The line, value and text of each member of an object that is known to be valid."""
    cursor = Cursor(path, iter([text]), line)
    cursor.skip(SPACE)
    cursor.step()
    while cursor.skip(BETWEEN_ITEMS) != "}":
        cursor.value()
        cursor.skip(BETWEEN_ITEMS)
        yield cursor.line, *cursor.value()


def _unwrap(path: Path, start: int, value: Any, text: str) -> list[tuple[int, Any]]:
    """The records in a file's only value, which starts on line `start`."""
    if isinstance(value, list) and not is_chat(value):
        cursor = Cursor(path, iter([text]), start)
        cursor.skip(SPACE)
        return [item[:2] for item in _items(cursor)]
    if not isinstance(value, dict) or not value:
        return [(start, value)]
    if any(fold(key) in CONVENTIONAL and (isinstance(item, str) or is_chat(item)) for key, item in value.items()):
        return [(start, value)]
    members = dict(zip(value, _members(path, start, text), strict=True))
    lists = [key for key, item in value.items() if isinstance(item, list) and not is_chat(item)]
    tables = [key for key in lists if any(isinstance(item, dict) for item in value[key])]
    if len(tables) > 1:
        line = members[tables[1]][0]
        raise ValueError(f"{path}, line {line}: several lists of records, {tables}; save the one to use on its own")
    if tables:
        return _unwrap(path, *members[tables[0]])
    # One entry for each column: {"text": ["a", "b"]}, or pandas' {"text": {"0": "a", "1": "b"}}.
    columns = {key: dict(enumerate(item)) if key in lists else item for key, item in value.items()}
    index = next(iter(columns.values()))
    aligned = all(isinstance(column, dict) and column.keys() == index.keys() for column in columns.values())
    if aligned and all(str(row).isdigit() for row in index):
        return [(start, {key: column[row] for key, column in columns.items()}) for row in index]
    return [(start, value)]
