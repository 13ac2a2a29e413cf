"""Parquet, a few rows at a time."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

from fusewright.data.files import BLOCK, DataFile, Progress
from fusewright.runtime.errors import DataError


def is_parquet(file: DataFile) -> bool:
    if file.head.startswith(b"PAR1") and file.size and not file.compressed:
        with file.path.open("rb") as again:
            again.seek(-4, os.SEEK_END)
            if again.read() == b"PAR1":
                return True
    return file.head.startswith(b"PAR1\x15")


def _without_nulls(value: Any) -> Any:
    """A struct has every key that any row uses, such as the arguments of all tools."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "content"}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def parquet_rows(file: DataFile, progress: Progress | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with its place."""
    import pyarrow
    import pyarrow.parquet

    with ExitStack() as stack:
        source: IO[bytes] = stack.enter_context(file.raw)
        if file.compressed or not source.seekable():  # Parquet is read from its end.
            source = stack.enter_context(tempfile.TemporaryFile())
            source.writelines(file.blocks())
        place, row = str(file.path), 0
        try:
            table = pyarrow.parquet.ParquetFile(source, buffer_size=BLOCK, pre_buffer=False)
            names = table.schema_arrow.names
            if len(set(names)) < len(names):
                raise DataError(f"a name repeats among the columns {names}")
            for batch in table.iter_batches(batch_size=128, use_threads=False):
                # Python's datetime cannot hold the nanoseconds that pandas writes, so those stay integers.
                columns = [c.cast("int64") if getattr(c.type, "unit", None) == "ns" else c for c in batch.columns]
                for values in zip(*columns, strict=True):
                    row += 1
                    place = f"{file.path}, row {row}"
                    yield (
                        place,
                        {name: _without_nulls(value.as_py()) for name, value in zip(names, values, strict=True)},
                    )
                if progress:
                    progress(row / max(table.metadata.num_rows, 1))
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise DataError(f"{place}: unreadable Parquet ({error}); download or export it again") from error
