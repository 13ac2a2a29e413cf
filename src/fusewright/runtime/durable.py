"""Writes that survive a kill or a power cut."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def flush(*paths: Path) -> None:
    """Files or folders. Windows cannot do it through a descriptor that only reads."""
    for path in paths if sys.platform != "win32" else ():
        with opened(path) as descriptor:
            os.fsync(descriptor)


def draft_of(path: Path) -> Path:
    return path.with_name(f".writing-{path.name}")


def publish(path: Path) -> None:
    """Puts the draft in the place of `path`."""
    flush(draft_of(path))
    os.replace(draft_of(path), path)
    flush(path.parent)


def write_file(path: Path, write: Callable[[Path], object]) -> None:
    """`write` fills a draft with the same suffix. One that a kill leaves behind goes at the next write."""
    draft = draft_of(path)
    draft.unlink(missing_ok=True)
    try:
        write(draft)
        publish(path)
    finally:
        draft.unlink(missing_ok=True)
