"""A data file as the texts and conversations that a model reads. docs/data.md gives the rules."""

import json
import os
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from fusewright.data.chat import Message, is_chat, to_messages
from fusewright.data.columns import CHAT_COLUMNS, choose_column, fold, is_empty
from fusewright.data.files import Progress
from fusewright.data.records import Record, read_records

__all__ = ["Document", "Message", "read_documents", "stream_documents"]

Document = str | list[Message]
SURROGATE = re.compile("[\ud800-\udfff]")
SAMPLE_RECORDS, SAMPLE_CHARACTERS = 1000, 1 << 22


def read_documents(path: str | os.PathLike[str], column: str | None = None) -> list[Document]:
    """One document for a plain text file, else one for each record whose text is not empty."""
    return [
        document + "".join(record.rest or ()) if isinstance(document, str) else document
        for record, document in stream_documents(path, column)
        if document
    ]


def stream_documents(
    path: str | os.PathLike[str], column: str | None = None, progress: Progress | None = None
) -> Iterator[tuple[Record, Document | None]]:
    """Each record and its document, None if that is empty. A plain text file goes on in `record.rest`."""
    sample, records = sample_records(path, progress)
    column, found = choose_column(sample, column), False
    for record in records:
        document = None if is_blank(record) else to_document(record, column)
        found = found or bool(document)
        yield record, document
    if not found:
        raise ValueError(f"{path}: no text, column {column!r} is empty throughout; choose another with --column")


def sample_records(path: str | os.PathLike[str], progress: Progress | None) -> tuple[list[Record], Iterator[Record]]:
    """The first records that hold anything, to choose columns by, and then all the records."""
    records, size = read_records(path, progress), 0
    taken: list[Record] = []
    for record in records:
        if is_blank(record) and len(taken) >= 10 * SAMPLE_RECORDS:  # Not even these may pile up.
            continue
        taken.append(record)
        size += len(str(record.fields))
        if (len(taken) >= SAMPLE_RECORDS or size >= SAMPLE_CHARACTERS) and not is_blank(record):
            break
    if not (sample := [record for record in taken if not is_blank(record)]):
        raise ValueError(f"{path}: no text, the file is empty or has only a header; pass a file that holds text")
    return sample, chain(taken, records)


def is_blank(record: Record) -> bool:
    return all(map(is_empty, record.fields.values()))


def field(record: Record, column: str) -> Any:
    where, fields = record.where, record.fields
    names = [column] if column in fields else [name for name in fields if fold(name) == fold(column)]
    if len(names) != 1:
        raise ValueError(
            f"{where}: this record has {list(fields)}, so {'several fields' if names else 'no field'} named "
            f"{column!r}; give each record exactly one, null to skip it, or choose another with --column"
        )
    return fields[names[0]]


def to_document(record: Record, column: str) -> Document | None:
    where, value = record.where, field(record, column)
    if fold(column) in CHAT_COLUMNS and isinstance(value, str) and re.match(r"\s*\[\s*[{\]]", value):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise ValueError(f"{where}: {column!r} is not JSON ({error}); save the chats as JSON Lines") from error
    if is_empty(value):
        return None
    if not isinstance(value, str) and not is_chat(value):
        raise ValueError(
            f"{where}: {column!r} is {value!r:.60}, neither text nor a list of role/content messages; "
            "correct it, or choose another column with --column"
        )
    document = value if isinstance(value, str) else to_messages(where, value)
    text = document if isinstance(document, str) else "".join(message["content"] for message in document)
    check_characters(where, text)
    return document if text.strip() else None


def check_characters(where: str, text: str) -> None:
    if half := SURROGATE.search(text):  # JSON can spell one, and tokenizers refuse it.
        raise ValueError(f"{where}: {half[0]!r} is half of a character, as when an emoji is cut; remove it")
