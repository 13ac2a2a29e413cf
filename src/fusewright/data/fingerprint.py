"""A name for everything that decides a corpus's rows, and for nothing else, such as where its file lies."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from fusewright.data.layout import Layout
from fusewright.data.markers import opening_tokens
from fusewright.data.shards import format_of, suffix_of
from fusewright.data.store import VERSION
from fusewright.runtime.durable import write_file

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

REMEMBER_FROM = 1 << 26  # Bytes. Less is hashed in a moment.
PROBE = "The  naïve Tokenizer's 12345 test:\n\n\t中文, e\u0301 ﬁ 😀 (x_y)."


def by_format(
    files: list[Path], tokenizer: "PreTrainedTokenizerBase", layout: Layout, folder: Path | None = None
) -> list[str]:
    """A corpus's fingerprint in each format, the newest first. `folder` may hold a memo."""
    decisive = [_content(files, folder), _tokenizer(tokenizer), asdict(layout) | {"held_out": float(layout.held_out)}]
    return [_hash([VERSION, *decisive, format_of(files[0])]), _hash([1, *decisive])]


def stamps(files: list[Path]) -> list[tuple[str, int, int, int, int]]:
    """What changes when a file is written to or replaced."""
    stats = [(str(file.resolve()), file.stat()) for file in files]
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for name, stat in stats]


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _content(files: list[Path], folder: Path | None) -> str:
    """Large data is hashed once, and not by every rank at every start."""
    if folder is None or sum(file.stat().st_size for file in files) < REMEMBER_FROM:
        return _read(files)
    memo = folder / f"{_hash([stamps(files), [file.name for file in files]])}.digest"
    with FileLock(memo.with_suffix(".lock")):
        if not memo.exists() or memo.stat().st_size != 32:
            digest = _read(files)
            write_file(memo, lambda draft: draft.write_text(digest, "ascii"))
        return memo.read_text("ascii")


def _read(files: list[Path]) -> str:
    digests = []
    for file in files:
        with file.open("rb") as opened:
            digests.append((suffix_of(file), hashlib.file_digest(opened, "sha256").hexdigest()))
    return _hash(digests)


def _tokenizer(tokenizer: "PreTrainedTokenizerBase") -> list[Any]:
    """Its saved form changes with the library's version and with saving, so this goes by what it holds and does."""
    probe = tokenizer(PROBE, add_special_tokens=False, verbose=False)["input_ids"]
    special = [opening_tokens(tokenizer), tokenizer.bos_token_id, tokenizer.eos_token_id]
    return [tokenizer.get_vocab(), sorted(tokenizer.get_added_vocab()), special, tokenizer.chat_template, probe]
