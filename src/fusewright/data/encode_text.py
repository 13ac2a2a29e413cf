"""Documents as tokens for pretraining: every token is trained on."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from fusewright.data.documents import Document
from fusewright.data.records import Record
from fusewright.data.spool import Spool
from fusewright.data.tally import Tally
from fusewright.data.template import chat_text

Item = TypeVar("Item")
PASSAGE = 1 << 14  # Characters. A tokenizer needs about a hundred times its text's size, and is slow on long ones.
BATCH = 1 << 19
CONTEXT = 32
# The last place in a text, best kind first, where tokenizers split it anyway.
CUTS = [re.compile(rf".*{cut}", re.DOTALL) for cut in (r"\S(?= \S)", r"\S\n(?=\S)", r"\S(?=\s)")]


class Passage(NamedTuple):
    where: str
    context: str  # The end of the passage before, without which some tokenizers would start with a space.
    text: str
    last: bool
    chat: bool = False


def batches(items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += size(item) + 64  # Even an empty text costs something.
        if total >= BATCH:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def opening_tokens(tokenizer: Any) -> list[int]:
    return [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]


def encode_text(
    documents: Iterable[tuple[Record, Document | None]], tokenizer: Any, spool: Spool, tally: Tally
) -> None:
    bos, eos = opening_tokens(tokenizer), [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    begun = False
    try:
        for batch in batches(_passages(documents, tokenizer, tally), lambda passage: len(passage.text)):
            for passage, ids in zip(batch, _tokenise(batch, tokenizer), strict=True):
                if ids:
                    # A chat template may write either token itself, the second with a line end after it.
                    spool.extend(ids if begun or (passage.chat and ids[:1] == bos) else bos + ids)
                    begun = True
                if passage.last and not begun:
                    tally.note("dropped", "the tokenizer makes no tokens of the text", passage.where)
                elif passage.last:
                    spool.extend([] if passage.chat and set(eos) & set(ids[-2:]) else eos)
                    spool.end_document()
                    begun = False
    finally:
        tokenizer("a")  # A fast tokenizer keeps the last call's `split_special_tokens`.


def _passages(documents: Iterable[tuple[Record, Document | None]], tokenizer: Any, tally: Tally) -> Iterator[Passage]:
    for record, document in documents:
        tally.records += 1
        if document is None:
            tally.note("dropped", "empty", record.where)
        elif not isinstance(document, str):
            yield Passage(record.where, "", chat_text(tokenizer, document, record.where), last=True, chat=True)
        else:
            spelt = False
            for passage in _cut(record.where, chain([document], record.rest or ())):
                spelt = spelt or bool(tokenizer.eos_token and tokenizer.eos_token in passage.context + passage.text)
                yield passage
            if spelt:
                tally.note("kept", f"{tokenizer.eos_token} in the text is read as plain text", record.where)


def _cut(where: str, blocks: Iterable[str]) -> Iterator[Passage]:
    context, text, start = "", "", 0
    for block in blocks:
        text, start = text[start:] + block, 0
        while len(text) - start > PASSAGE:
            found = (cut.match(text, start + PASSAGE // 2, start + PASSAGE) for cut in CUTS)
            end = next((match.end() for match in found if match), start + PASSAGE)
            yield Passage(where, context, text[start:end], last=False)
            context, start = text[max(end - CONTEXT, start) : end], end
    yield Passage(where, context, text[start:], last=True)


def _tokenise(batch: list[Passage], tokenizer: Any) -> Iterator[list[int]]:
    def encode(texts: list[str], plain: bool = True) -> Iterator[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return iter(tokenizer(texts, split_special_tokens=plain, **options)["input_ids"] if texts else [])

    chats = encode([passage.text for passage in batch if passage.chat], plain=False)
    texts = encode([passage.context + passage.text for passage in batch if not passage.chat])
    contexts = encode([passage.context for passage in batch if passage.context])
    for passage in batch:
        ids = next(chats if passage.chat else texts)
        context = next(contexts) if passage.context else []
        # Where a token spans the cut, the passage is tokenised alone.
        yield ids[len(context) :] if ids[: len(context)] == context else next(encode([passage.text]))
