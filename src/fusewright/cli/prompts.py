"""What `generate` is asked: one prompt, a file of them, or the turns of a conversation."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from fusewright.data.documents import Document, stream_documents
from fusewright.data.tokens import prompt_tokens


def ids_of(tokenizer: Any, prompt: Document, chat: bool | None) -> list[int]:
    if (chat or not isinstance(prompt, str)) and not tokenizer.chat_template:
        raise typer.BadParameter("this model's tokenizer has no chat template", param_hint="--chat")
    ids = prompt_tokens(tokenizer, prompt, chat is not False and bool(tokenizer.chat_template))
    if not ids:
        raise typer.BadParameter("it is empty", param_hint="--prompt")
    return ids


def read(path: Path, column: str | None) -> Iterator[tuple[str, Document]]:
    """Each with its place: a record, or a line of plain text."""
    for record, document in stream_documents(path, column):
        if record.rest is None:
            yield record.where, document
        else:
            lines = enumerate("".join([str(document), *record.rest]).split("\n"), 1)
            yield from ((f"{path}, line {number}", line) for number, line in lines if line.strip())


def typed(notify: Any) -> Iterator[str]:
    """The lines of the terminal, or of a pipe, until they end."""
    if is_terminal := sys.stdin.isatty():
        notify("Type a message and press Enter. Ctrl-D ends the chat.")
    while True:
        try:
            if (line := input("> " if is_terminal else "")).strip():
                yield line
        except EOFError:
            return
