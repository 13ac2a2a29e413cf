"""Documents as windows of token ids, and a prompt as the model is asked it."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusewright.data.chat import Chat
from fusewright.data.documents import Document, check_characters
from fusewright.data.encode_answers import UNSETTLED
from fusewright.data.markers import Markers, opening_tokens
from fusewright.data.template import Template, Unusable
from fusewright.data.writer import writer_for
from fusewright.runtime.errors import DataError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def _texts(documents: Sequence[Document], markers: Markers) -> Iterator[str]:
    writer = writer_for(markers)
    for number, document in enumerate(documents, 1):
        if isinstance(document, str):
            yield markers.as_given(document)
        else:
            yield writer.whole(Chat(document, getattr(document, "options", None)), f"conversation {number}")


def _first_tokens(documents: Sequence[Document], markers: Markers, count: int) -> list[int]:
    """It tokenises no more of a large file than it needs."""
    texts, parts, size, wanted = _texts(documents, markers), [], 0, 8 * (count + UNSETTLED)
    while True:
        while size < wanted and (text := next(texts, None)) is not None:
            parts.append(text)
            size += len(text)
        joined = "\n\n".join(parts)
        ids = next(markers.encode([joined[:wanted]])).ids
        if len(ids) >= count + UNSETTLED or (size < wanted and len(joined) <= wanted):
            return list(ids[:count])
        wanted *= 2


def token_windows(
    documents: Sequence[Document], tokenizer: "PreTrainedTokenizerBase", count: int, length: int
) -> list[Tensor]:
    """The first `count` windows of the documents, joined by blank lines, each `[1, length]`. The last may be shorter.

    If the tokenizer starts a text with a special token, so does each window: some models are lost without it.
    """
    start = opening_tokens(tokenizer)
    step = length - len(start)
    ids = _first_tokens(documents, Markers(tokenizer), count * step + 1)
    ids = (ids[len(start) :] if ids[:1] == start else ids)[: count * step]  # a chat template may begin with it too
    windows = [start + ids[first : first + step] for first in range(0, len(ids), step)]
    return [torch.tensor([window], device="cpu") for window in windows if len(window) > 1]


def prompt_tokens(tokenizer: "PreTrainedTokenizerBase", prompt: Document, chat: bool) -> list[int]:
    """With `chat`, as a user's message. Without, it may have been written with the chat template already.

    Messages are always put in the template.
    """
    check_characters("--prompt", prompt)
    markers = Markers(tokenizer)
    if isinstance(prompt, str) and not chat:
        ids, start = next(markers.encode([markers.as_given(prompt)])).ids, opening_tokens(tokenizer)
        return ids if ids[:1] == start else start + ids
    messages = Chat([{"role": "user", "content": prompt}]) if isinstance(prompt, str) else prompt
    try:
        text = Template(markers).render(Chat(markers.escaped(messages), markers.escaped(messages.options)), prompt=True)
    except Unusable as error:
        raise DataError(f"{error}; pass --no-chat") from error
    return next(markers.encode([text])).ids
