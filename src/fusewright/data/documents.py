"""A data file as the texts and conversations that a model reads. docs/data.md gives the rules."""

import json
import os
import re

from fusewright.data.chat import Message, is_chat, to_messages
from fusewright.data.columns import CHAT_COLUMNS, choose_column, fold, is_empty
from fusewright.data.records import Record, read_records

__all__ = ["Document", "Message", "read_documents"]

Document = str | list[Message]
SURROGATE = re.compile("[\ud800-\udfff]")


def read_documents(path: str | os.PathLike[str], column: str | None = None) -> list[Document]:
    """One document for a plain text file, else one for each record whose text is not empty."""
    records = [record for record in read_records(path) if not all(map(is_empty, record.fields.values()))]
    if not records:
        raise ValueError(f"{path}: no text, the file is empty or has only a header; pass a file that holds text")
    column = choose_column(records, column)
    documents = [document for record in records if (document := _document(record, column))]
    if not documents:
        raise ValueError(f"{path}: no text, column {column!r} is empty throughout; choose another with --column")
    return documents


def _document(record: Record, column: str) -> Document | None:
    where, fields = record.where, record.fields
    names = [column] if column in fields else [name for name in fields if fold(name) == fold(column)]
    if len(names) != 1:
        raise ValueError(
            f"{where}: this record has {list(fields)}, so {'several fields' if names else 'no field'} named "
            f"{column!r}; give each record exactly one, null to skip it, or choose another with --column"
        )
    value = fields[names[0]]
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
    if half := SURROGATE.search(text):  # JSON can spell one, and tokenizers refuse it.
        raise ValueError(f"{where}: {half[0]!r} is half of a character, as when an emoji is cut; remove it")
    return document if text.strip() else None
