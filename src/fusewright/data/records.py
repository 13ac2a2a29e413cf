"""A data file as whole records, each with its place in the file for messages to quote."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fusewright.data.csv_rows import csv_rows
from fusewright.data.files import BLOCK, EXPORT, DataFile, Progress, decode, lead
from fusewright.data.json_rows import json_rows
from fusewright.data.parquet_rows import is_parquet, parquet_rows
from fusewright.data.shards import data_files, suffix_of

SEPARATORS = {".csv": ",", ".tsv": "\t"}


class Record(NamedTuple):
    where: str  # "FILE, line 3" or "FILE, row 3"
    fields: dict[str, Any]
    from_csv: bool = False  # Then every value is a string, and the names are whatever the first row held.
    rest: Iterator[str] | None = None  # In a plain text file, the blocks that follow the start held in "text".


def read_records(path: str | os.PathLike[str], progress: Progress | None = None) -> Iterator[Record]:
    """Plain text is one record. It and any JSON value that is not an object get the one field "text".

    Files are read as the records are taken, and `progress` gets the share of their bytes read so far.
    """
    files = data_files(Path(path))
    sizes = [file.stat().st_size if progress else 0 for file in files]
    done, total = 0, max(sum(sizes), 1)
    for file, size in zip(files, sizes, strict=True):
        yield from _records(file, partial(_report, progress, done / total, size / total) if progress else None)
        done += size


def _report(progress: Progress, start: float, weight: float, share: float) -> None:
    progress(start + weight * share)


def _records(path: Path, progress: Progress | None) -> Iterator[Record]:
    suffix, file = suffix_of(path), DataFile(path, progress)
    if suffix in (".pkl", ".pickle"):  # The oldest protocol is ASCII, and would pass for text.
        file.raw.close()
        raise ValueError(f"{path}: this is a pickle, which could run code when loaded; {EXPORT}")
    if suffix == ".parquet" or is_parquet(file):
        return (Record(where, fields) for where, fields in parquet_rows(file, progress))
    text = decode(path, file.blocks())
    if suffix in SEPARATORS:
        return (Record(f"{path}, line {line}", row, True) for line, row in csv_rows(path, text, SEPARATORS[suffix]))
    if suffix in (".json", ".jsonl", ".ndjson"):
        return (Record(f"{path}, line {line}", row) for line, row in json_rows(path, text, suffix != ".json"))
    # A short file is read to its end here, so a folder of them never has many open.
    return iter([Record(f"{path}, line 1", {"text": lead(text, BLOCK)}, rest=text)])
