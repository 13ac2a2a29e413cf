"""Replaces a checkpoint's files as one step, and leaves the folder's other files alone.

New files are written into a hidden folder. Renaming that to READY commits them. If the process dies after that, the
next load or save finishes moving them. `config.json` goes first and returns last, so no loader sees a mixture.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fusewright.runtime.durable import flush, opened
from fusewright.runtime.signals import uninterrupted

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SIDECAR = "fusewright.scales"
"""A safetensors file. With that suffix, vLLM would take it for a shard."""
WRITING, READY = ".fusewright-writing", ".fusewright-ready-1"
_OLD_FILES_REMAIN = ".old-files-remain"
_TOKENIZER = (
    *("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
)
"""A new tokenizer would load what an old one left, such as its chat template."""
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Where the system can lock a folder. Windows and some network drives cannot."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                fcntl.flock(stack.enter_context(opened(folder)), fcntl.LOCK_EX)
        yield


def _move_in(folder: Path) -> None:
    ready = folder / READY
    if not ready.is_dir():
        return
    if (ready / _OLD_FILES_REMAIN).exists():
        shards = [path.name for path in folder.iterdir() if _SHARD.fullmatch(path.name)]
        tokenizer = _TOKENIZER if (ready / _TOKENIZER[0]).exists() else ()
        for name in (CONFIG, GENERATION_CONFIG, WEIGHTS, INDEX, SIDECAR, *shards, *tokenizer):
            (folder / name).unlink(missing_ok=True)
        (ready / _OLD_FILES_REMAIN).unlink()
    for path in sorted(ready.rglob("*"), key=lambda path: path == ready / CONFIG):
        if path.is_file():
            target = folder / path.relative_to(ready)
            target.parent.mkdir(exist_ok=True)
            os.replace(path, target)
    shutil.rmtree(ready)


def finish_save(folder: Path) -> None:
    """Completes a save that was committed and then cut off."""
    if (folder / READY).is_dir():
        with _locked(folder):
            _move_in(folder)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder. Its files replace the checkpoint in `folder`, unless the block raises."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; a checkpoint needs a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        _move_in(folder)
        writing = folder / WRITING
        shutil.rmtree(writing, ignore_errors=True)
        writing.mkdir()
        try:
            yield writing
            (writing / _OLD_FILES_REMAIN).touch()
            flush(*writing.rglob("*"), writing)
            with uninterrupted():
                os.replace(writing, folder / READY)
                flush(folder)
                _move_in(folder)
        finally:
            shutil.rmtree(writing, ignore_errors=True)
