"""A data file as whole records, each with its place in the file for messages to quote."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fusewright.data.csv_rows import csv_rows
from fusewright.data.files import EXPORT, decode, read_bytes
from fusewright.data.json_rows import json_rows

SEPARATORS = {".csv": ",", ".tsv": "\t"}


class Record(NamedTuple):
    where: str  # "FILE, line 3" or "FILE, row 3"
    fields: dict[str, Any]
    from_csv: bool = False  # Then every value is a string, and the names are whatever the first row held.


def read_records(path: str | os.PathLike[str]) -> list[Record]:
    """Plain text is one record. It and any JSON value that is not an object get the one field "text"."""
    path = Path(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    data = read_bytes(path)
    if suffix in (".pkl", ".pickle"):  # The oldest protocol is ASCII, and would pass for text.
        raise ValueError(f"{path}: this is a pickle, which could run code when loaded; {EXPORT}")
    if suffix == ".parquet" or data.startswith(b"PAR1\x15") or data[:4] == data[-4:] == b"PAR1":
        return [Record(f"{path}, row {row}", fields) for row, fields in enumerate(_parquet_rows(path, data), 1)]
    text = decode(path, data)
    if suffix in SEPARATORS:
        return [Record(f"{path}, line {line}", row, True) for line, row in csv_rows(path, text, SEPARATORS[suffix])]
    if suffix in (".json", ".jsonl", ".ndjson"):
        return [Record(f"{path}, line {line}", row) for line, row in json_rows(path, text, suffix != ".json")]
    return [Record(f"{path}, line 1", {"text": text})]


def _parquet_rows(path: Path, data: bytes) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    place = str(path)
    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read()
        if len(set(table.column_names)) < table.num_columns:
            raise ValueError(f"a name repeats among the columns {table.column_names}")
        # Python's datetime cannot hold the nanoseconds that pandas writes, so those stay integers.
        columns = [c.cast("int64") if getattr(c.type, "unit", None) == "ns" else c for c in table.columns]
        for row, values in enumerate(zip(*columns, strict=True), 1):
            place = f"{path}, row {row}"
            yield {name: value.as_py() for name, value in zip(table.column_names, values, strict=True)}
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise ValueError(f"{place}: unreadable Parquet ({error}); download or export it again") from error
