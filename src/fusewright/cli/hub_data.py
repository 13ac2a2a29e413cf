"""`--dataset`: a data set of the hub, as a file that `--data` would take."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fusewright.cli.common import require_package
from fusewright.runtime.errors import first_line


@contextmanager
def as_file(name: str, subset: str | None, split: str) -> Iterator[Path]:
    require_package("datasets", "--dataset")
    from datasets import disable_progress_bars, load_dataset

    with tempfile.TemporaryDirectory() as folder:
        try:
            records = load_dataset(name, subset, split=split)
            disable_progress_bars()
            records.to_parquet(path := Path(folder, f"{Path(name).name}.parquet"))
        except Exception as error:  # datasets and the hub client have no common base for their failures
            raise ValueError(f"cannot load the data set {name}: {first_line(error)}") from error
        yield path
