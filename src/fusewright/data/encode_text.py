"""Documents as tokens for pretraining: every token is trained on.

Each starts with one BOS token, if the tokenizer adds one, and ends with EOS. In a text that was written with the chat
template already, the markers become the template's tokens.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple, TypeVar

from fusewright.data.documents import Document, refuse_switched_turns
from fusewright.data.markers import BREAK, Markers, opening_tokens
from fusewright.data.record import Record
from fusewright.data.spool import Spool
from fusewright.data.tally import Tally
from fusewright.data.writer import writer_for

Item = TypeVar("Item")
PASSAGE = 1 << 14  # Characters. A tokenizer needs about a hundred times its text's size, and is slow on long ones.
BATCH = 1 << 19
CONTEXT = 32
MARKER = 64  # The most characters of one.
_BREAK = re.compile(BREAK)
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


def encode_text(documents: Iterable[tuple[Record, Document]], markers: Markers, spool: Spool, tally: Tally) -> None:
    tokenizer = markers.tokenizer
    bos, eos = opening_tokens(tokenizer), [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    begun = False
    for batch in batches(_passages(documents, markers, tally), lambda passage: len(passage.text)):
        encoded = markers.encode([passage.text for passage in batch], [passage.context for passage in batch])
        for passage, (ids, _) in zip(batch, encoded, strict=True):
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


def _passages(documents: Iterable[tuple[Record, Document]], markers: Markers, tally: Tally) -> Iterator[Passage]:
    writer, has_chats = writer_for(markers), False
    for record, document in documents:
        if not isinstance(document, str):
            refuse_switched_turns(record.where, document)
        text = document if isinstance(document, str) else writer.whole(document, record.where)
        chat, spelt = text is not document or markers.is_formatted(text), None
        has_chats |= chat
        for passage in _cut(
            record.where, chain([text if chat else markers.without_start(text)], record.rest or ()), markers
        ):
            if not chat and (escaped := markers.escaped(passage.text)) != passage.text:
                spelt = spelt or markers.first_spelt(passage.text)
                passage = passage._replace(text=escaped)
            yield passage._replace(chat=chat)
        if spelt:
            tally.note("kept", f"{spelt} in the text is read as plain text", record.where)
    tally.stop_tokens = writer.stop_tokens() if has_chats else []


def _cut(where: str, blocks: Iterable[str], markers: Markers) -> Iterator[Passage]:
    context, text, start = "", "", 0
    for block in blocks:
        text, start = text[start:] + block, 0
        while len(text) - start > PASSAGE + MARKER:
            found = (cut.match(text, start + PASSAGE // 2, start + PASSAGE) for cut in CUTS)
            end = next((match.end() for match in found if match), start + PASSAGE)
            for pattern in (markers.pattern, _BREAK):  # Neither may be cut in two.
                near = pattern.finditer(text, max(end - MARKER, start), end + MARKER)
                end = next((match.end() for match in near if match.start() < end < match.end()), end)
            yield Passage(where, context, text[start:end], last=False)
            context, start = text[max(end - CONTEXT, start) : end], end
    yield Passage(where, context, text[start:], last=True)
