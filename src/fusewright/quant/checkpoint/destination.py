"""Whether a quantised checkpoint may go into a folder, and keeping that folder for one command."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fusewright.quant.checkpoint.config import Groups
from fusewright.quant.checkpoint.folder import finish_save
from fusewright.quant.checkpoint.layout import CONFIG, RUN_RECORD, WEIGHTS
from fusewright.quant.checkpoint.shards import read_json

_LOCK = ".fusewright-quantize.lock"


def check_destination(folder: Path) -> None:
    """fusewright writes trained models too. Those are not results that `quantize` could make again."""
    if (folder / RUN_RECORD).exists():
        raise FileExistsError(f"{folder} holds a training run, by its {RUN_RECORD}; choose another folder")
    finish_save(folder)
    if held := [name for name in (CONFIG, WEIGHTS) if (folder / name).exists()]:
        try:
            Groups(folder / CONFIG, read_json(folder / CONFIG))
        except (ValueError, OSError) as error:
            raise FileExistsError(
                f"{folder} holds {' and '.join(held)} of a model that is not quantised, which would be lost; "
                "choose another folder"
            ) from error


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Refuses a second claim while this one lasts. Folders that it made go again if they stay empty."""
    made = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    if not (nearest := made[-1].parent if made else folder).is_dir():
        raise NotADirectoryError(f"{nearest} is a file; a checkpoint needs a folder")
    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise FileExistsError(f"another quantize is writing {folder}; wait for it, or choose another folder") from None
    except OSError as error:
        raise OSError(f"cannot write in {nearest}: {error.strerror}") from error
    try:
        yield
    finally:
        with suppress(OSError):  # while it is held, or it could be another command's. Windows removes it on release.
            (folder / _LOCK).unlink()
        lock.release()
        with suppress(OSError):
            for path in made:
                path.rmdir()
