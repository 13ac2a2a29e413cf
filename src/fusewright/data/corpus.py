"""Training data, tokenised once into memory-mapped rows.

The folder is named by a fingerprint of the content, the tokenizer and the row layout, so moving the data costs nothing.
One process builds it while the others wait. The format is 2, which has a checksum of each file. A damaged copy is
rebuilt, and a newer format is refused. A copy in format 1 serves only the run that began on it, because that format
read some files differently.
"""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fusewright.data.documents import stream_documents
from fusewright.data.encode_answers import encode_answers
from fusewright.data.encode_text import encode_text
from fusewright.data.examples import stream_examples
from fusewright.data.files import Progress
from fusewright.data.fingerprint import by_format, stamps
from fusewright.data.layout import Layout
from fusewright.data.markers import Markers
from fusewright.data.packing import pack
from fusewright.data.preview import first_document
from fusewright.data.rows import Rows, write_rows
from fusewright.data.shards import data_files
from fusewright.data.split import Split
from fusewright.data.spool import Spool
from fusewright.data.store import load, load_or_build
from fusewright.data.tally import Tally
from fusewright.runtime.errors import DataError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["Corpus", "Layout", "Rows", "fingerprints", "prepare_corpus"]

Use = Literal["train", "held out"]


class Corpus:
    def __init__(self, folder: Path, fingerprint: str, tally: Tally, length: int, padding: int) -> None:
        self.fingerprint, self._tally, self._length = fingerprint, tally, length
        self.stop_tokens = tally.stop_tokens
        """Those that end the assistant's turns."""
        self.template_tokens = tally.template_tokens
        """The tokenizer's added tokens that occur in it."""
        self.train = Rows(folder, "train", tally.splits["train"]["rows"], length, padding)
        self.held_out = Rows(folder, "held_out", tally.splits["held_out"]["rows"], length, padding)

    def describe(self, only: Use | None = None) -> list[str]:
        """Lines for the user: what was read, what is trained on, and what was dropped or cut.

        `only` is the one use of a corpus that is not split.
        """
        return self._tally.lines(self._length, {"train": only} if only else {"train": "train", "held_out": "held out"})

    def preview(self) -> list[str]:
        """Lines for the user: the fields used and left out, and one record as the model sees it."""
        return self._tally.preview()


def prepare_corpus(
    path: str | os.PathLike[str],
    tokenizer: "PreTrainedTokenizerBase",
    folder: str | os.PathLike[str],
    layout: Layout,
    progress: Progress | None = None,
    resuming: str | None = None,
) -> Corpus:
    """Tokenises the data into a subfolder of `folder`, unless it is there. `progress` gets the share done, 0 to 1.

    `resuming` is the fingerprint that a run began with. If the data is the same, the run goes on with those tokens,
    though an earlier release made them.
    """
    path, folder = Path(path), Path(folder).absolute()
    if path.is_dir() and folder.resolve().is_relative_to(path.resolve()):
        raise DataError(f"{folder} is inside the data folder {path}, and would be read as data; put it elsewhere")
    files = _files(path)
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; the tokens need a folder")
    folder.mkdir(parents=True, exist_ok=True)
    before, done = stamps(files), 0.0

    def report(share: float) -> None:
        nonlocal done
        if progress and share > done:
            progress(done := share)

    def build(draft: Path) -> dict[str, Any]:
        tally = _build(path, tokenizer, draft, layout, lambda share: report(0.99 * share))
        if stamps(data_files(path)) != before:
            raise DataError(f"{path} changed while it was read; start again once it is complete")
        return asdict(tally)

    newest, *older = by_format(files, tokenizer, layout, folder)
    name = resuming if resuming and resuming in older else newest
    if name == newest or (facts := load(target := folder / name)) is None:
        facts = load_or_build(target := folder / newest, build)
    tally = replace(Tally(**facts), source=str(path))
    report(1.0)
    # Padding is never attended to or predicted, and a pad token may lie beyond the model's embeddings.
    return Corpus(target, name, tally, layout.tokens, tokenizer.eos_token_id or 0)


def fingerprints(path: str | os.PathLike[str], tokenizer: "PreTrainedTokenizerBase", layout: Layout) -> set[str]:
    """Those that a corpus of this data has had in any release. Nothing is tokenised or written."""
    return set(by_format(_files(Path(path)), tokenizer, layout))


def _files(path: Path) -> list[Path]:
    files = data_files(path)
    for file in files:
        if not file.exists():
            raise FileNotFoundError(f"{file}: No such file or directory; pass a data file or a folder of them")
        if not file.is_file():
            raise DataError(f"{file}: a pipe or a device, but training reads its data twice; save it to a file")
    return files


def _build(path: Path, tokenizer: "PreTrainedTokenizerBase", folder: Path, layout: Layout, progress: Progress) -> Tally:
    tally, table, markers = Tally(str(path)), folder / "documents", Markers(tokenizer)
    with (folder / "tokens").open("wb") as tokens, table.open("wb") as documents:
        spool = Spool(tokens, documents, markers.ids)
        if layout.sft:
            encode_answers(stream_examples(path, layout.column, tally, progress), markers, layout.tokens, spool, tally)
        else:
            encode_text(stream_documents(path, layout.column, progress, tally), markers, spool, tally)
    tally.documents, tally.template_tokens = spool.documents, sorted(spool.markers_seen)
    if not spool.documents:
        causes = "; ".join(tally.event_lines())
        remedy = "make the rows longer" if "fills the row" in causes else "correct the data"
        raise DataError(f"{path}: nothing is left to train on: {causes}; {remedy}")
    split = Split(table, spool.documents, spool.tokens, layout)
    for name in ("train", "held_out"):
        tally.splits[name] = write_rows(folder, name, pack(split.spans(held_out=name == "held_out"), layout))
    if not tally.splits["train"]["rows"]:
        raise DataError(f"{path}: {spool.tokens} token(s) are too few to train on; pass more text, or hold less out")
    tally.sample = first_document(folder / "tokens", table, tokenizer)
    table.unlink()
    return tally
