"""Which files of a folder fusewright wrote, and may therefore replace.

Format 1 is JSON: `format`, and `files`, which gives the SHA-256 of each file by its path in the folder. A file that has
been edited since is the user's.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath

from fusewright.quant.checkpoint import layout
from fusewright.quant.checkpoint.config import is_as_we_write
from fusewright.quant.checkpoint.shards import read_json, shard_names

MANIFEST, FORMAT = "fusewright-files.json", 1
_VOCABULARIES = ("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json")
"""What a tokenizer without a tokenizer.json saves."""
_SECONDS_BEFORE, _SECONDS_AFTER = 10, 1
"""A save writes the tokenizer just before the config, and the weights last. A copy writes them in any order."""


def digest(path: Path) -> str | None:
    """None if it is no file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_inside(name: object) -> bool:
    return isinstance(name, str) and not PurePath(name).anchor and ".." not in PurePath(name).parts


def write(folder: Path, files: Mapping[str, str | None]) -> None:
    text = json.dumps({"format": FORMAT, "files": files}, indent=1, sort_keys=True)
    (folder / MANIFEST).write_text(text + "\n", "utf-8")


def _unlisted(folder: Path) -> Iterator[Path]:
    """The files of an int8 checkpoint that has no manifest: by its config, its index, and when each was written."""
    if not is_as_we_write(read_json(folder / layout.CONFIG)):
        return
    yield folder / layout.CONFIG
    shards = list(shard_names(folder))
    names = [*shards, layout.SIDECAR, *([] if shards == [layout.WEIGHTS] else [layout.INDEX])]
    weights = [folder / name for name in names if layout.is_model_file(name) and (folder / name).is_file()]
    yield from weights
    first = min(path.stat().st_mtime for path in (folder / layout.CONFIG, *weights)) - _SECONDS_BEFORE
    last = max(path.stat().st_mtime for path in weights) + _SECONDS_AFTER

    def came_with_them(path: Path) -> bool:
        with suppress(OSError, ValueError):
            return first <= path.stat().st_mtime <= last and (path.suffix != ".json" or bool(read_json(path)))
        return False

    others = [folder / layout.GENERATION_CONFIG]
    if came_with_them(folder / layout.TOKENIZER_CONFIG):
        vocabulary = [layout.TOKENIZER] if (folder / layout.TOKENIZER).exists() else _VOCABULARIES
        others += [folder / name for name in (layout.TOKENIZER_CONFIG, layout.CHAT_TEMPLATE, *vocabulary)]
        others += folder.glob(f"{layout.MORE_TEMPLATES}/*.jinja")
    yield from filter(came_with_them, others)


def our_files(folder: Path) -> dict[str, str | None]:
    """Those that are still as fusewright wrote them, with their digests."""
    path, found = folder / MANIFEST, {}
    if not path.exists():
        with suppress(OSError, ValueError):  # what cannot be read is not known to be ours
            for file in _unlisted(folder):
                found[file.relative_to(folder).as_posix()] = digest(file)
        return found
    listed = read_json(path)
    if listed.get("format") != FORMAT:
        raise ValueError(f"{path} has format {listed.get('format')}; this fusewright reads {FORMAT}, so upgrade it")
    if not isinstance(files := listed.get("files"), dict) or not all(map(is_inside, files)):
        raise ValueError(f"{path} is damaged; restore it, or choose another folder")
    return {name: wanted for name, wanted in files.items() if wanted and digest(folder / name) == wanted}
