"""A data file as the texts and conversations that a model reads."""

import os
import re
from collections.abc import Iterator
from typing import Any

from fusewright.data import forms, names
from fusewright.data.chat import OFF, Chat, Message, is_chat, says_something, system_text, to_messages, to_tools
from fusewright.data.columns import choose_column
from fusewright.data.files import Progress
from fusewright.data.json_values import as_list, as_text, parsed
from fusewright.data.record import Record
from fusewright.data.records import sample_records
from fusewright.data.switches import switched_off
from fusewright.data.tally import Tally
from fusewright.runtime.errors import DataError

__all__ = ["Document", "read_documents", "stream_documents"]

Document = str | Chat
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_documents(path: str | os.PathLike[str], column: str | None = None) -> list[Document]:
    """One document for a plain text file, else one for each record whose text is not empty."""
    return [
        document + "".join(record.rest or ()) if isinstance(document, str) else document
        for record, document in stream_documents(path, column)
    ]


def stream_documents(
    path: str | os.PathLike[str],
    column: str | None = None,
    progress: Progress | None = None,
    tally: Tally | None = None,
) -> Iterator[tuple[Record, Document]]:
    """Each document with its record. A plain text file goes on in `record.rest`."""
    yield from documents_of(*sample_records(path, progress), path, column, tally or Tally(str(path)))


def documents_of(
    sample: list[Record], records: Iterator[Record], path: str | os.PathLike[str], column: str | None, tally: Tally
) -> Iterator[tuple[Record, Document]]:
    """From what `sample_records` has returned."""
    chosen, found = choose_column(sample, column), False
    for record in records:
        tally.records += 1
        if not (document := None if record.is_blank() else to_document(record, chosen)):
            tally.note("dropped", "empty", record.where)
            continue
        found = True
        if isinstance(document, str):
            form = forms.text_form(record, names.fold(chosen))
        else:
            form = forms.chat_form(record, names.fold(chosen), chosen=column is not None)
            document = with_companions(record, form, document)
        if record.rest is None:
            tally.use(record, form.used)
        if form.switches and (switch := switched_off(record.where, {n: record.field(n) for n in form.switches})):
            tally.note("dropped", f"switched off by {switch!r}", record.where)
            continue
        check_characters(record.where, document)
        yield record, document
    if not found:
        raise DataError(f"{path}: no text, column {chosen!r} is empty throughout; choose another with --column")


def to_document(record: Record, column: str, may_be_json: bool = False) -> str | list[Message] | None:
    """With `may_be_json`, or in a column named for them, messages may be a string of JSON, as they must be in CSV."""
    where, value = record.where, record.field(column)
    if (
        (may_be_json or names.fold(column) in names.CHATS)
        and isinstance(value, str)
        and re.match(r"\s*\[\s*[{\]]", value)
    ):
        if isinstance(value := parsed(value), str):
            raise DataError(f"{where}: {column!r} is not JSON; save the chats as JSON Lines")
    if names.is_empty(value):
        return None
    if isinstance(value, str):
        return value
    if not is_chat(value):
        raise DataError(
            f"{where}: {column!r} is {value!r:.60}, neither text nor a list of role/content messages; "
            "correct it, or choose another column with --column"
        )
    return messages if any(map(says_something, messages := to_messages(where, value))) else None


def with_companions(record: Record, form: forms.Form, messages: list[Message]) -> Chat:
    """The messages, with the record's system prompt and the template's other arguments."""
    filled, chat = record.filled(), Chat(messages)
    given = {name: filled[name] for name in form.companions if name in filled and messages}
    for name in names.SYSTEM:
        if name in given:
            own = chat.pop(0) if chat[0]["role"] == "system" else {"role": "system", "content": ""}
            text, said = system_text(record.where, given[name]), own["content"]
            chat.insert(0, own if text.strip() in said else own | {"content": "\n\n".join(filter(None, (text, said)))})
    for name, value in given.items():
        if name in names.TOOLS and not names.is_empty(parsed(value)):
            tools = to_tools(record.where, value)
            described = chat[0]["content"] if chat[0]["role"] == "system" else ""
            # Some sets write them into the system prompt as well.
            if not all(re.search(rf"""["']{re.escape(_name(tool))}["']""", described) for tool in tools):
                chat.options["tools"] = tools
        elif name == "documents":
            chat.options[name] = [
                one if isinstance(one, dict) else {"title": "", "text": one} for one in as_list(value)
            ]
        elif name in names.OPTIONS:
            if not isinstance(options := parsed(value), dict) or _NOT_OPTIONS.intersection(options):
                raise DataError(
                    f"{record.where}: {name!r} is {value!r:.60}; make it an object of a template's variables"
                )
            chat.options |= options
    return chat


_NOT_OPTIONS = frozenset("chat_template conversation tokenize add_generation_prompt continue_final_message".split())
"""Arguments of `apply_chat_template` that data may not set."""


def _name(tool: dict[str, Any]) -> str:
    return str(tool["function"].get("name") if isinstance(tool.get("function"), dict) else None)


def check_characters(where: str, document: Document) -> None:
    """JSON can spell half of a character, and tokenizers refuse it."""
    parts = [document] if isinstance(document, str) else (v for m in (*document, document.options) for v in m.values())
    for part in parts:
        if not (text := as_text(part)).isascii() and (half := _SURROGATE.search(text)):
            raise DataError(f"{where}: {half[0]!r} is half of a character, as when an emoji is cut; remove it")


def refuse_switched_turns(where: str, chat: Chat) -> None:
    if any(OFF in message for message in chat):
        raise DataError(f"{where}: a turn is switched off, but without --sft every token is trained on; pass --sft")
