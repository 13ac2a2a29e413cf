"""A file's bytes and its text. Encodings are never guessed: a wrong guess would garble the data silently."""

import codecs
import gzip
import zlib
from pathlib import Path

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


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise type(error)(f"{path}: {error.strerror}; pass the path of one data file") from error
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path}: broken gzip file ({error}); download or compress it again") from error
    for starts, what in NOT_TEXT.items():
        if data.startswith(starts):
            raise ValueError(f"{path}: this is {what}")
    return data


def decode(path: Path, data: bytes) -> str:
    """The text without its byte order mark, and with LF line ends."""
    encoding = next((name for marks, name in MARKS.items() if data.startswith(marks)), "UTF-8")
    try:
        text = _with_lf(data.decode(encoding)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = _with_lf(data[: error.start].decode(encoding)).count("\n") + 1
        raise ValueError(
            f"{path}, line {line}: byte {data[error.start]:#04x} is not valid {encoding}; "
            f"save the file as UTF-8 or, if it is binary, {EXPORT}"
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"{path}, line {line}: a NUL byte, as in a binary file or in UTF-16 without a byte order mark; "
            "save the data as UTF-8 text"
        )
    return text


def _with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
