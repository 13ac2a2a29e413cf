"""A folder of prepared data that appears whole or not at all, and that one process builds while the others wait."""

import json
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fusewright.runtime.durable import flush
from fusewright.runtime.errors import DataError

VERSION = 2
"""Format 1 has no checksums, and read some files differently. So it serves only a run that began on it."""
MANIFEST = "corpus.json"


def load_or_build(target: Path, build: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """What `build` returned when it filled the folder. A damaged folder is built again."""
    _remove_leftovers(target.parent)
    if (facts := load(target)) is not None:
        return facts
    with FileLock(target.with_suffix(".lock")):
        if (facts := load(target)) is not None:
            return facts
        for stale in [target, *target.parent.glob(f"{target.name}.*.partial")]:
            shutil.rmtree(stale, ignore_errors=True)
        draft = target.with_suffix(f".{uuid.uuid4().hex}.partial")
        draft.mkdir()
        try:
            facts = build(draft)
            sizes = {file.name: file.stat().st_size for file in draft.iterdir()}
            manifest = {"version": VERSION, "sizes": sizes, "checksums": _checksums(draft, sizes), "facts": facts}
            (draft / MANIFEST).write_text(json.dumps(manifest), "utf-8")
            flush(*draft.iterdir())  # Else a power cut could leave the name without the contents.
            draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return facts


def _checksums(folder: Path, names: Iterable[str]) -> dict[str, int]:
    sums = dict.fromkeys(names, 0)
    for name in sums:
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 20):
                sums[name] = zlib.crc32(block, sums[name])
    return sums


def load(folder: Path) -> dict[str, Any] | None:
    """None if the folder is absent or damaged."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text("utf-8"))
        if manifest["version"] <= VERSION:
            whole = all((folder / name).stat().st_size == size for name, size in manifest["sizes"].items())
            if whole and manifest["version"] > 1:
                whole = _checksums(folder, manifest["sizes"]) == manifest["checksums"]
            return manifest["facts"] if whole else None
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None
    raise DataError(
        f"{folder}: prepared by a newer fusewright, in format {manifest['version']} where this one reads {VERSION}; "
        "upgrade fusewright, or delete the folder"
    )


def _remove_leftovers(parent: Path) -> None:
    """A build whose lock is free was killed."""
    for partial in parent.glob(f"{'[0-9a-f]' * 32}.*.partial"):
        with suppress(Timeout, OSError), FileLock(parent / f"{partial.name.partition('.')[0]}.lock", timeout=0):
            shutil.rmtree(partial)
