"""Records for supervised fine-tuning, in whichever of the usual forms, as conversations."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from fusewright.data.chat import Message, is_chat, to_messages
from fusewright.data.columns import CHAT_COLUMNS, fold, is_empty, list_columns
from fusewright.data.documents import check_characters, field, is_blank, sample_records, to_document
from fusewright.data.files import Progress
from fusewright.data.records import Record

PROMPTS = ("instruction", "prompt", "question", "input")
ANSWERS = ("completion", "output", "response", "answer")
INPUTS = ("input", "context")
FORMS = "--sft reads a column of chat messages, prompt and completion, or instruction, input and output"


class Example(NamedTuple):
    where: str
    messages: list[Message]  # Empty if the record is.
    first: int = 0  # The messages before this one are prompt, even the assistant's.


def stream_examples(
    path: str | os.PathLike[str], column: str | None = None, progress: Progress | None = None
) -> Iterator[Example]:
    sample, records = sample_records(path, progress)
    usual = _choose_columns(sample, column)
    for record in records:
        if is_blank(record):
            yield Example(record.where, [])
            continue
        columns = usual
        if column is None and not all(_has(record, name) for name in usual):  # Files that were joined mix forms.
            with suppress(ValueError):
                columns = _choose_columns([record], None)
        messages, first = _chat(record, columns[0]) if len(columns) == 1 else _pair(record, *columns)
        if messages and messages[0]["role"] != "system" and (system := _optional(record, "system")):
            messages, first = [{"role": "system", "content": system}, *messages], first + 1
        yield Example(record.where, messages, first)


def _choose_columns(sample: Sequence[Record], column: str | None) -> tuple[str, ...]:
    """The column of conversations, or those of the prompt and the answer."""
    where, listed = sample[0].where, list_columns(sample)
    values = [(fold(name), value) for record in sample for name, value in record.fields.items()]
    names, filled = {name for name, _ in values}, {name for name, value in values if not is_empty(value)}
    if column is not None:
        if fold(column) not in names:
            raise ValueError(f"{where}: no column {column!r}; the columns are {listed}; choose one with --column")
        return (column,)
    chats = {name for name, value in values if is_chat(value)} - {*PROMPTS, *ANSWERS}
    for among in (filled, names):
        chat, prompt, answer = ([name for name in kind if name in among] for kind in (CHAT_COLUMNS, PROMPTS, ANSWERS))
        if chat:
            return (chat[0],)
        if prompt and answer:
            return prompt[0], answer[0]
    if len(chats) == 1:
        return (chats.pop(),)
    remedy = "choose one with --column" if chats else "rename them, or leave out --sft to train on whole texts"
    raise ValueError(f"{where}: {FORMS}, but the columns are {listed}; {remedy}")


def _chat(record: Record, column: str) -> tuple[list[Message], int]:
    document = _turns(record, column)
    if isinstance(document, str):
        raise ValueError(
            f"{record.where}: {column!r} is text, which does not show where the answer is; {FORMS}; "
            "correct it, or leave out --sft to train on whole texts"
        )
    return document or [], 0


def _pair(record: Record, prompt_column: str, answer_column: str) -> tuple[list[Message], int]:
    prompt, answer = _turns(record, prompt_column), _turns(record, answer_column)
    if not isinstance(prompt, list):
        inputs = INPUTS if prompt_column in ("instruction", "question") else ()  # A `prompt` already holds them.
        parts = [prompt, *(_optional(record, name) for name in inputs)]
        question = "\n\n".join(filter(None, parts))
        prompt = [*_history(record), {"role": "user", "content": question}] if question else []
    if not isinstance(answer, list):
        answer = [{"role": "assistant", "content": answer or ""}]
    return prompt + answer, len(prompt)


def _turns(record: Record, column: str) -> str | list[Message] | None:
    """CSV can hold messages only as a string of JSON."""
    value = field(record, column)
    if record.from_csv and re.match(r"\s*\[\s*{", value):
        with suppress(ValueError):
            if is_chat(parsed := json.loads(value)):
                record = record._replace(fields={column: parsed})
    return to_document(record, column)


def _has(record: Record, column: str) -> bool:
    return any(fold(name) == column and not is_empty(value) for name, value in record.fields.items())


def _optional(record: Record, column: str) -> str:
    if not _has(record, column):
        return ""
    if not isinstance(value := field(record, column), str):
        raise ValueError(f"{record.where}: {column!r} is {value!r:.60}, not text; correct it, or rename the column")
    check_characters(record.where, value)
    return value


def _history(record: Record) -> list[Message]:
    """Alpaca's earlier turns: pairs of a question and its answer."""
    history: Any = field(record, "history") if _has(record, "history") else []
    if isinstance(history, str):
        with suppress(ValueError):
            history = json.loads(history)
    if not is_chat(history):
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise ValueError(f"{record.where}: 'history' is {history!r:.60}; make it a list of [question, answer]")
        history = [
            {"role": r, "content": c} for pair in history for r, c in zip(("user", "assistant"), pair, strict=True)
        ]
    messages = to_messages(record.where, history)
    check_characters(record.where, "".join(message["content"] for message in messages))
    return messages
