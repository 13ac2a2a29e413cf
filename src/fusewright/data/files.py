"""A file's bytes and its text. Encodings are never guessed: a wrong guess would garble the data silently.

Text is UTF-8, or UTF-16 or UTF-32 with a byte order mark.
"""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fusewright.data import limits
from fusewright.runtime.errors import DataError

Progress = Callable[[float], object]
BLOCK = 1 << 18  # Bytes read at a time.

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
MARKS = {(codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "UTF-32", (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "UTF-16"}
EXPORT = "export the data as text, JSON Lines, JSON, CSV or Parquet"
NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): f"a zip archive or an Office file; {EXPORT}",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): f"a pickle, which could run code when loaded; {EXPORT}",
    (b"%PDF-",): f"a PDF; {EXPORT}",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY&SY"): "compressed, and not with gzip; decompress it",
    (b"version https://git-lfs",): "a Git LFS pointer; fetch the data with `git lfs pull`",
}


class DataFile:
    """An open file, read once from start to end, so it may be a pipe. Gzip is undone."""

    def __init__(self, path: Path, progress: Progress | None = None) -> None:
        self.path, self._progress = path, progress
        try:
            self.raw = path.open("rb")
        except OSError as error:
            raise type(error)(f"{path}: {error.strerror}; pass the path of a data file or a folder of them") from error
        self.size = os.fstat(self.raw.fileno()).st_size
        self.compressed = self.raw.peek(2).startswith(b"\x1f\x8b")
        self._stream = gzip.GzipFile(fileobj=self.raw) if self.compressed else self.raw
        try:
            self.head = self._read(64)
            for starts, what in NOT_TEXT.items():
                if self.head.startswith(starts):
                    raise DataError(f"{path}: this is {what}")
        except ValueError:
            self.raw.close()
            raise

    def blocks(self) -> Iterator[bytes]:
        with self.raw:
            block = self.head + self._read(BLOCK)
            while block:
                yield block
                if self._progress and self.size:
                    self._progress(self.raw.tell() / self.size)
                block = self._read(BLOCK)

    def _read(self, size: int) -> bytes:
        try:
            return self._stream.read(size)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DataError(f"{self.path}: broken gzip file ({error}); download or compress it again") from error


def decode(path: Path, blocks: Iterator[bytes]) -> Iterator[str]:
    """The text in blocks, without its byte order mark, and with LF line ends."""
    block, line = next(blocks, b""), 1
    encoding = next((name for marks, name in MARKS.items() if block.startswith(marks)), "UTF-8")
    block = block.removeprefix(codecs.BOM_UTF8) or next(blocks, b"")  # The other decoders drop their own marks.
    characters = codecs.getincrementaldecoder(encoding)()
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    while True:
        state = decoder.getstate()
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            decoder.setstate(state)
            valid = len(block) - (len(error.object) - error.start)
            characters.errors = "ignore"
            line += decoder.decode(block[: max(valid, 0)], final=True).count("\n")
            raise DataError(
                f"{path}, line {line}: byte {error.object[error.start]:#04x} is not valid {encoding}; "
                f"save the file as UTF-8 or, if it is binary, {EXPORT}"
            ) from error
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise DataError(
                f"{path}, line {line}: a NUL byte, as in a binary file or in UTF-16 without a byte order mark; "
                "save the data as UTF-8 text"
            )
        line += text.count("\n")
        if text:
            yield text
        if not block:
            return
        block = next(blocks, b"")


def read_ahead(blocks: Iterator[str], size: int) -> str:
    """Takes blocks until they hold `size` characters after any white space, or run out."""
    taken, counted = [], 0
    while counted < size and (block := next(blocks, "")):
        taken.append(block)
        counted += len(block if counted else block.lstrip())
    return "".join(taken)


def lines_of(path: Path, blocks: Iterable[str]) -> Iterator[str]:
    parts, size, line = [], 0, 1
    for block in blocks:
        for part in io.StringIO(block):
            parts.append(part)
            if (size := size + len(part)) > limits.LONGEST_RECORD:
                raise limits.too_long(f"{path}, line {line}")
            if part.endswith("\n"):
                yield "".join(parts)
                parts, size, line = [], 0, line + 1
    yield "".join(parts)
