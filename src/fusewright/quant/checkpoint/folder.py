"""Replaces a checkpoint's files as one step, and never a file that fusewright did not write.

New files are written into a hidden folder. Renaming that to READY commits them. If the process dies after that, the
next load or save finishes moving them. `config.json` goes first and returns last, so no loader sees a mixture.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fusewright.quant.checkpoint import layout, manifest
from fusewright.quant.checkpoint.layout import CONFIG
from fusewright.runtime.durable import flush, opened
from fusewright.runtime.signals import uninterrupted

WRITING, READY = ".fusewright-writing", ".fusewright-ready-1"
_OLD_FILES_REMAIN = ".old-files-remain"
"""Until they are gone. It lists them in JSON; an empty one stands for the model's own files."""
_ADAPTER = "adapter_config.json"
"""transformers would load it in the model's place."""
_READ_BY_TOKENIZERS = (layout.TOKENIZER, layout.CHAT_TEMPLATE, "added_tokens.json", "special_tokens_map.json")
"""A tokenizer loads these wherever they lie beside it, though it did not save them."""


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Where the system can lock a folder. Windows and some network drives cannot."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                fcntl.flock(stack.enter_context(opened(folder)), fcntl.LOCK_EX)
        yield


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _model_files(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if layout.is_model_file(path.name)]


def _outdated(ours: list[str], draft: Path) -> list[str]:
    """A draft without a tokenizer leaves the earlier one, and its processor."""
    return [name for name in ours if layout.is_model_file(name) or (draft / layout.TOKENIZER_CONFIG).exists()]


def _move_in(folder: Path) -> None:
    ready = folder / READY
    if not ready.is_dir():
        return
    if (marker := ready / _OLD_FILES_REMAIN).exists():
        if listed := marker.read_text("utf-8"):
            names = json.loads(listed)
        else:
            names = [*_model_files(folder), *_outdated(list(manifest.our_files(folder)), ready)]
        for name in sorted(filter(manifest.is_inside, names), key=lambda name: name != CONFIG):
            (folder / name).unlink(missing_ok=True)
        marker.unlink()
    for name in sorted(_files(ready), key=lambda name: name == CONFIG):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(ready / name, folder / name)
    shutil.rmtree(ready)


def finish_save(folder: Path) -> None:
    """Completes a save that was committed and then cut off."""
    if (folder / READY).is_dir():
        with _locked(folder):
            _move_in(folder)


def _check_room(folder: Path, draft: Path, ours: dict[str, str | None]) -> list[str]:
    """Raises if the user's files are in the way. Returns those that need no writing, since they equal the draft's."""
    new = _files(draft)
    wanted = {*new, *_model_files(folder), _ADAPTER}
    if layout.TOKENIZER_CONFIG in new:
        templates = (f"{layout.MORE_TEMPLATES}/{path.name}" for path in folder.glob(f"{layout.MORE_TEMPLATES}/*.jinja"))
        wanted |= {*_READ_BY_TOKENIZERS, *templates}
    wanted |= {str(parent) for name in new for parent in Path(name).parents if not (folder / parent).is_dir()}
    theirs = sorted(name for name in wanted - set(ours) if os.path.lexists(folder / name))
    equal = [name for name in theirs if name in new and manifest.digest(folder / name) == manifest.digest(draft / name)]
    if blocking := [name for name in theirs if name not in equal]:
        them = "them" if blocking[1:] else "it"
        raise FileExistsError(
            f"{folder} holds {', '.join(blocking)}, which fusewright did not write or which changed since. The "
            f"checkpoint would replace {them}, or be loaded with {them}; move {them}, or choose another folder"
        )
    return equal


@contextmanager
def _drafting(folder: Path) -> Iterator[Path]:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; a checkpoint needs a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        _move_in(folder)
        draft = folder / WRITING
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def rehearsing(folder: Path) -> Iterator[Path]:
    """As `replacing`, with its errors, but the files are thrown away. The model's own need not be written."""
    with _drafting(folder) as draft:
        yield draft
        _check_room(folder, draft, manifest.our_files(folder))


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder. Its files replace the checkpoint in `folder`, unless the block raises."""
    with _drafting(folder) as draft:
        yield draft
        ours = manifest.our_files(folder)
        outdated = _outdated(list(ours), draft)
        for name in _check_room(folder, draft, ours):
            (draft / name).unlink()
        kept = {name: digest for name, digest in ours.items() if name not in outdated}
        manifest.write(draft, kept | {name: manifest.digest(draft / name) for name in _files(draft)})
        (draft / _OLD_FILES_REMAIN).write_text(json.dumps(outdated), "utf-8")
        flush(*draft.rglob("*"), draft)
        with uninterrupted():
            os.replace(draft, folder / READY)
            flush(folder)
            _move_in(folder)
