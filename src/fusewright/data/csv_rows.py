"""CSV and TSV. Parsing is strict, because a stray quote or separator otherwise swallows text without a sign."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from fusewright.data.files import lead

QUOTING = 'put each text in double quotes, and write a quote inside it as ""'
LONGEST_FIELD = 1 << 26  # Without a limit, an unclosed quote would pull the rest of the file into memory.


def csv_rows(path: Path, blocks: Iterator[str], usual: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under the header, with the line it starts on. `usual` is the separator that the extension implies."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_FIELD))
    text = lead(blocks, 65536)
    if declared := re.match(r'"?sep=(.)"?[,;\t]*$', text, re.IGNORECASE | re.MULTILINE):
        separator, text = declared[1], text[declared.end() :]
    else:
        separator = _separator(path, text, usual)
    rows = _rows(path, chain([text], blocks), separator)
    first, header = next(rows, (1, []))
    names = [name.strip() or f"unnamed {index}" for index, name in enumerate(header, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{path}, line {first}: the header repeats {repeated[0]!r:.60}; give each column its own name")
    for line, row in rows:
        if len(row) != len(names):
            raise ValueError(
                f"{path}, line {line}: {len(row)} {separator!r}-separated field(s), but the header on line {first} "
                f"has {len(names)}; start the file with the column names, give every row all its fields, {QUOTING}"
            )
        if row == header:
            raise ValueError(f"{path}, line {line}: the header again, as in files that were joined; delete this line")
        yield line, dict(zip(names, row, strict=True))


def _separator(path: Path, text: str, usual: str) -> str:
    """The header alone decides, since prose is full of commas and semicolons."""
    start = re.sub(r"\A[\s,;]*\n", "", text[:65536])
    widths = dict.fromkeys([usual, ",", ";", "\t"], 0)
    for separator in widths:
        with suppress(ValueError, StopIteration):
            widths[separator] = len(next(_rows(path, [start], separator))[1])
    return max(widths, key=widths.__getitem__)


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    parts = []
    for block in blocks:
        for part in io.StringIO(block):
            parts.append(part)
            if part.endswith("\n"):
                yield "".join(parts)
                parts.clear()
    yield "".join(parts)


def _rows(path: Path, blocks: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(_lines(blocks), delimiter=separator, strict=True)
    line = 1
    try:
        for row in reader:
            if any(field.strip() for field in row):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: an unclosed or stray quote ({error}); {QUOTING}") from error
