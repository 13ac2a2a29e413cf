"""A data file as whole records, each with its place in the file for messages to quote.

The extension gives the format, in any case. Parquet and JSON records are recognised under other names too, except that
Markdown, reStructuredText and source code are not taken for JSON.
"""

import os
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from fusewright.data.csv_rows import csv_rows
from fusewright.data.files import BLOCK, EXPORT, DataFile, Progress, decode, read_ahead
from fusewright.data.json_rows import LOOKS_LIKE_JSON, json_rows
from fusewright.data.names import fold
from fusewright.data.parquet_rows import is_parquet, parquet_rows
from fusewright.data.record import Record
from fusewright.data.shards import SPLITS, data_files, format_of
from fusewright.runtime.errors import DataError

SEPARATORS = {".csv": ",", ".tsv": "\t"}
SAMPLE_RECORDS, SAMPLE_CHARACTERS = 1000, 1 << 22
_PROSE_AND_CODE = (".md", ".markdown", ".rst", ".py", ".js", ".ipynb")
"""Such a file is text even if it begins as JSON does."""


def sample_records(path: str | os.PathLike[str], progress: Progress | None) -> tuple[list[Record], Iterator[Record]]:
    """The first records that hold anything, to choose columns by, and then all the records."""
    records, size = _of_one_split(read_records(path, progress)), 0
    taken: list[Record] = []
    for record in records:
        if record.is_blank() and len(taken) >= 10 * SAMPLE_RECORDS:  # Not even these may pile up.
            continue
        taken.append(record)
        size += len(str(record.fields))
        if (len(taken) >= SAMPLE_RECORDS or size >= SAMPLE_CHARACTERS) and not record.is_blank():
            break
    if not (sample := [record for record in taken if not record.is_blank()]):
        raise DataError(f"{path}: no text, the file is empty or has only a header; pass a file that holds text")
    return sample, chain(taken, records)


def _of_one_split(records: Iterator[Record]) -> Iterator[Record]:
    first = None
    for record in records:
        named = next((record.fields[name] for name in ("split", "Split", "SPLIT") if name in record.fields), "")
        if split := SPLITS.get(fold(str(named)).partition("_")[0]):
            if split != (first := first or split):
                raise DataError(
                    f"{record.where}: its 'split' is for {split}, and an earlier record's for {first}; "
                    "save the split to use on its own"
                )
        yield record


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
    suffix, file = format_of(path), DataFile(path, progress)
    if suffix in (".pkl", ".pickle"):  # The oldest protocol is ASCII, and would pass for text.
        file.raw.close()
        raise DataError(f"{path}: this is a pickle, which could run code when loaded; {EXPORT}")
    if suffix == ".parquet" or is_parquet(file):
        return (Record(where, fields) for where, fields in parquet_rows(file, progress))
    text = decode(path, file.blocks())
    if suffix in SEPARATORS:
        return (Record(f"{path}, line {line}", row, True) for line, row in csv_rows(path, text, SEPARATORS[suffix]))
    # A short file is read to its end here, so a folder of them never has many open.
    start = read_ahead(text, BLOCK)
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix not in _PROSE_AND_CODE and LOOKS_LIKE_JSON.match(start)):
        rows = json_rows(path, chain([start] if start else [], text), suffix in (".jsonl", ".ndjson"))
        return (Record(where, row) for where, row in rows)
    return iter([Record(f"{path}, line 1", {"text": start}, rest=text)])
