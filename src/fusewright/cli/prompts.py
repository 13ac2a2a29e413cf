"""What `generate` is asked: one prompt, a file of them, or the turns of a conversation."""

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from fusewright.data import names
from fusewright.data.chat import Chat, system_text
from fusewright.data.documents import Document, documents_of
from fusewright.data.examples import named_columns
from fusewright.data.json_values import as_text
from fusewright.data.record import Record
from fusewright.data.records import sample_records
from fusewright.data.tally import Tally
from fusewright.data.tokens import prompt_tokens
from fusewright.runtime.errors import DataError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def ids_of(tokenizer: "PreTrainedTokenizerBase", prompt: Document, chat: bool | None) -> list[int]:
    if (chat or not isinstance(prompt, str)) and not tokenizer.chat_template:
        raise typer.BadParameter("this model's tokenizer has no chat template", param_hint="--chat")
    ids = prompt_tokens(tokenizer, prompt, chat is not False and bool(tokenizer.chat_template))
    if not ids:
        raise typer.BadParameter("it is empty", param_hint="--prompt")
    return ids


def _prompt_columns(sample: Sequence[Record], column: str | None) -> list[str]:
    """Those to join into a question. Empty if the records hold whole texts or chats."""
    filled = {name: value for record in sample for name, value in record.filled().items()}
    if column is not None:
        columns = named_columns(sample, column)
        return columns * all(isinstance(filled.get(name), str) and name not in names.CHATS for name in columns)
    columns = [name for name in names.PROMPTS if isinstance(filled.get(name), str)]
    if not columns or filled.keys() & {*names.TEXTS, *names.CHATS}:
        return []
    for name in sorted(filled.keys() - {*columns, *names.ANSWERS, *names.SYSTEM}):
        if not names.is_about_the_record(name):
            raise DataError(
                f"{sample[0].where}: {name!r} may belong to the prompt; name its parts in order, as in "
                f"--column {name},{columns[0]}, or only --column {columns[0]}"
            )
    return columns


def _question(record: Record, columns: list[str]) -> Document:
    filled = record.filled()
    text = "\n\n".join(as_text(filled[name]) for name in columns if name in filled)
    system = [
        system_text(record.where, filled[name]) for name in names.SYSTEM if name in filled and name not in columns
    ]
    if not (system and text):
        return text
    return Chat([{"role": "system", "content": "\n\n".join(system)}, {"role": "user", "content": text}])


def _documents(path: Path, column: str | None, tally: Tally) -> Iterator[tuple[str, Document]]:
    sample, records = sample_records(path, None)
    if columns := _prompt_columns(sample, column):
        yield from ((record.where, _question(record, columns)) for record in records)
        return
    for record, document in documents_of(sample, records, path, column, tally):
        if record.rest is None:
            yield record.where, document
        else:
            lines = enumerate("".join([str(document), *record.rest]).split("\n"), 1)
            yield from ((f"{path}, line {number}", line) for number, line in lines if line.strip())


def read(path: Path, column: str | None, notify: Callable[[str], object]) -> Iterator[tuple[str, Document]]:
    """Each with its place: a record, or a line of plain text. A chat's last answer is what the model is asked for."""
    tally = Tally(str(path))
    for where, document in _documents(path, column, tally):
        while isinstance(document, list) and document and document[-1]["role"] == "assistant":
            document.pop()
        if document:
            yield where, document
        else:
            tally.note("dropped", "empty", where)
    for line in tally.event_lines():
        notify(line)


def typed(notify: Callable[[str], object]) -> Iterator[str]:
    """The lines of the terminal, or of a pipe, until they end."""
    if is_terminal := sys.stdin.isatty():
        notify("Type a message and press Enter. Ctrl-D ends the chat.")
    while True:
        try:
            if (line := input("> " if is_terminal else "")).strip():
                yield line
        except EOFError:
            return
