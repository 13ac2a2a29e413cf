"""Tells the checkpoints and tokens that a run wrote from what a user has put among them, and removes only the first."""

import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fusewright.data.store import MANIFEST
from fusewright.quant.checkpoint.shards import read_json
from fusewright.runtime.durable import draft_of

CHECKPOINT_RECORD = "checkpoint.json"
_STEP, _SHARD = r"step-([1-9]\d*)", r"rank-\d+\.safetensors"
_STORE = "[0-9a-f]{32}"


def _named(folder: Path, pattern: str) -> list[Path]:
    """A run makes no links, so what one leads to is not its own."""
    return [path for path in folder.glob("*") if re.fullmatch(pattern, path.name) and not path.is_symlink()]


def _remove(folder: Path, files: Iterable[Path]) -> None:
    """The folder goes too, if that empties it. What cannot be removed costs only room."""
    for file in files:
        with suppress(OSError):
            file.unlink()
    with suppress(OSError):
        folder.rmdir()


def _json_or_empty(path: Path) -> dict:
    with suppress(OSError, ValueError):
        return read_json(path)
    return {}


def latest_step(folder: Path) -> int:
    """0 if there is no checkpoint. One that has lost a file still counts, so that loading it says so."""
    found = [
        int(match[1])
        for path in folder.glob("*")
        if (match := re.fullmatch(_STEP, path.name))
        and (_named(path, _SHARD) or "shards" in _json_or_empty(path / CHECKPOINT_RECORD))
    ]
    return max(found, default=0)


def remove_checkpoints(folder: Path, keep: int = 0) -> None:
    """And the drafts that a kill has left."""
    for draft in _named(folder, re.escape(draft_of(folder / "step-").name) + r"\d+"):
        shutil.rmtree(draft, ignore_errors=True)
    for path in _named(folder, _STEP):
        step, record = int(path.name.removeprefix("step-")), _json_or_empty(path / CHECKPOINT_RECORD)
        if step != keep and record.get("step") == step and "shards" in record:
            _remove(path, [*_named(path, _SHARD), path / CHECKPOINT_RECORD])  # last, as it marks the others as ours
    _remove(folder, ())


def holds_tokens(folder: Path) -> bool:
    return bool(_named(folder, _STORE))


def remove_tokens(folder: Path) -> None:
    for draft in _named(folder, rf"{_STORE}\.{_STORE}\.partial"):
        shutil.rmtree(draft, ignore_errors=True)
    for store in _named(folder, _STORE):
        if isinstance(listed := _json_or_empty(store / MANIFEST).get("sizes"), dict):
            _remove(store, [*(path for path in store.iterdir() if path.name in listed), store / MANIFEST])
    _remove(folder, _named(folder, rf"{_STORE}\.(lock|digest)"))
