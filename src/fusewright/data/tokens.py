"""Documents as windows of token ids."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.data.documents import Document
from fusewright.data.template import chat_text

_UNSETTLED = 64
"""The last tokens of a cut text may differ from the whole text's."""


def _texts(documents: Sequence[Document], tokenizer: Any) -> Iterator[str]:
    for number, document in enumerate(documents, 1):
        yield document if isinstance(document, str) else chat_text(tokenizer, document, f"conversation {number}")


def _first_tokens(documents: Sequence[Document], tokenizer: Any, count: int) -> list[int]:
    """It tokenises no more of a large file than it needs."""
    texts, parts, size, wanted = _texts(documents, tokenizer), [], 0, 8 * (count + _UNSETTLED)
    while True:
        while size < wanted and (text := next(texts, None)) is not None:
            parts.append(text)
            size += len(text)
        joined = "\n\n".join(parts)
        ids = tokenizer(joined[:wanted], add_special_tokens=False, verbose=False)["input_ids"]
        if len(ids) >= count + _UNSETTLED or (size < wanted and len(joined) <= wanted):
            return list(ids[:count])
        wanted *= 2


def token_windows(documents: Sequence[Document], tokenizer: Any, count: int, length: int) -> list[Tensor]:
    """The first `count` windows of the documents, joined by blank lines, each `[1, length]`. The last may be shorter.

    If the tokenizer starts a text with a special token, so does each window: some models are lost without it.
    """
    start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    step = length - len(start)
    ids = _first_tokens(documents, tokenizer, count * step + 1)
    ids = (ids[len(start) :] if ids[:1] == start else ids)[: count * step]  # a chat template may begin with it too
    windows = [start + ids[first : first + step] for first in range(0, len(ids), step)]
    return [torch.tensor([window], device="cpu") for window in windows if len(window) > 1]
