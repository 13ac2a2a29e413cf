"""JSON Lines, and the way to whole JSON documents. Either may carry the other's extension."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from fusewright.data.files import lines_of, read_ahead
from fusewright.data.json_values import DECODER, invalid

_GAP = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte order marks.
_FIRST_LINE = 1 << 20  # Characters. A file with a longer one may be one large document.
LOOKS_LIKE_JSON = re.compile(r'\s*(?:\[\s*){0,2}\{\s*"[^"\n]*"\s*:|\s*\[\s*"(?:[^"\\\n]|\\.)*+"\s*,\s*"')


def json_rows(path: Path, blocks: Iterator[str], lines: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record with its place. With `lines`, a lone object is a record unless it only wraps others."""
    start = read_ahead(blocks, _FIRST_LINE)
    first, _, rest = start.lstrip().partition("\n")
    if _is_one_line_of_several(first, bool(rest.strip()), lines):
        records = _by_line(path, chain([start], blocks))
    else:
        from fusewright.data.json_document import records_of  # only this form needs json_stream

        records = records_of(path, chain([start], blocks), lines)
    previous = 0
    for number, (line, value) in enumerate(records, 1):
        where = f"{path}, line {line}" + f", record {number}" * (line == previous)
        yield where, value if isinstance(value, dict) else {"text": value}
        previous = line


def _is_one_line_of_several(line: str, more: bool, lines: bool) -> bool:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return more or (lines and isinstance(value, dict) and "data" not in value)


def _by_line(path: Path, blocks: Iterable[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines_of(path, blocks), 1):
        at = 0
        while (at := _GAP.match(line, at).end()) < len(line):  # type: ignore[union-attr]
            try:
                value, at = DECODER.raw_decode(line, at)
            except json.JSONDecodeError as error:
                raise invalid(path, number, f"{error.msg}: column {error.pos + 1}") from error
            except (ValueError, RecursionError) as error:
                raise invalid(path, number, str(error)) from error
            yield number, value
