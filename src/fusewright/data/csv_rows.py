"""CSV and TSV. Parsing is strict, because a stray quote or separator otherwise swallows text without a sign.

The header may stand under a title. The separator is a comma, a semicolon, a tab, or what Excel's `sep=` line names.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from fusewright.data import limits, names
from fusewright.data.files import lines_of, read_ahead
from fusewright.runtime.errors import DataError

QUOTING = 'put each text in double quotes, and write a quote inside it as ""'
Row = tuple[int, list[str]]
_MOST_TITLES = 10


def csv_rows(path: Path, blocks: Iterator[str], usual: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under the header, with the line it starts on. `usual` is the separator that the extension implies."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.LONGEST_RECORD))
    text = read_ahead(blocks, 65536)
    if declared := re.match(r'"?sep=(.)"?[,;\t]*$', text, re.IGNORECASE | re.MULTILINE):
        separators, text = [declared[1]], text[declared.end() :]
    else:
        separators = list(dict.fromkeys([usual, ",", ";", "\t"]))
    # The header alone decides, since prose is full of commas and semicolons.
    start = text[len(text) - len(text.lstrip()) :][:65536]
    found, separator = max(((_header(path, start, one), one) for one in separators), key=lambda x: x[0].merit)
    spaced = len(found.cells) > 1 and all(cell.startswith(" ") for cell in found.cells[1:])  # "id, text"
    rows = islice(_rows(path, chain([text], blocks), separator, spaced), found.titles, None)
    first, header = next(rows, (1, []))
    columns = [name.strip() or f"unnamed {index}" for index, name in enumerate(header, 1)]
    if repeated := [name for name, count in Counter(columns).items() if count > 1]:
        raise DataError(f"{path}, line {first}: the header repeats {repeated[0]!r:.60}; give each column its own name")
    for line, row in rows:
        if len(row) != len(columns):
            raise DataError(
                f"{path}, line {line}: {len(row)} {separator!r}-separated field(s), but the header on line {first} "
                f"has {len(columns)}; start the file with the column names, give every row all its fields, {QUOTING}"
            )
        if row == header:
            raise DataError(f"{path}, line {line}: the header again, as in files that were joined; delete this line")
        yield line, dict(zip(columns, row, strict=True))


def _is_column_name(cell: str) -> bool:
    return (name := names.fold(cell)) in names.KNOWN or name == "id"


class _Header(NamedTuple):
    cells: list[str]
    titles: int = 0
    """The rows above it."""
    known: bool = False
    """Whether it has a well-known name."""

    @property
    def merit(self) -> tuple[bool, bool, int]:
        return self.known, len(self.cells) > 1 and (self.known or not self.titles), len(self.cells)


def _header(path: Path, start: str, separator: str) -> _Header:
    """Rows above a well-known name are titles if they are narrower, or set apart. Above other names, only if each has
    just its first cell."""
    rows: list[Row] = []
    with suppress(ValueError):
        for row in islice(_rows(path, [start], separator), _MOST_TITLES):
            rows.append(row)
    for place, (line, cells) in enumerate(rows):
        if any(map(_is_column_name, cells)) and max(map(len, cells)) < 80:
            filled = [sum(bool(cell.strip()) for cell in above) for _, above in rows[: place + 1]]
            if not place or max(filled[:-1]) < filled[-1] or line > rows[place - 1][0] + 1:
                return _Header(cells, place, known=True)
    for place, (_, cells) in enumerate(rows):
        if any(cell.strip() for cell in cells[1:]):
            is_named = all(re.fullmatch(r"\s*[^\W\d][\w -]{0,39}", cell) for cell in cells)
            if is_named and {len(row) for _, row in rows[place + 1 : place + 3]} == {len(cells)}:
                return _Header(cells, place)
            break
    return _Header(rows[0][1] if rows else [])


def _rows(path: Path, blocks: Iterable[str], separator: str, spaced: bool = False) -> Iterator[Row]:
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for text in lines_of(path, blocks):
            taken.append(text if taken else text.removeprefix("\ufeff"))  # Files that were joined keep their marks.
            yield taken[-1]

    reader, line = csv.reader(lines(), delimiter=separator, skipinitialspace=spaced, strict=True), 1
    while True:
        try:
            if (row := next(reader, None)) is None:
                return
        except csv.Error as error:
            if "field limit" in str(error):
                raise limits.too_long(f"{path}, line {line}") from error
            if separator != "\t" or len(taken) > 1 or "end of data" in str(error):
                raise DataError(f"{path}, line {line}: an unclosed or stray quote ({error}); {QUOTING}") from error
            row = taken[0].removesuffix("\n").split("\t")  # Much TSV is written with no quoting.
        if (
            separator == "\t"
            and len(taken) > 1
            and len(row) > 1
            and {text.count("\t") for text in taken} == {len(row) - 1}
        ):
            raise DataError(
                f"{path}, line {line}: a quote that opens here joins {len(taken)} lines, each of which could be a row; "
                f"save the data as JSON Lines, or {QUOTING}"
            )
        if any(field.strip() for field in row):
            yield line, row
        line += len(taken)
        taken.clear()
