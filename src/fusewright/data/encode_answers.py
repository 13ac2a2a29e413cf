"""Conversations as tokens for fine-tuning: only the answers are trained on."""

from collections.abc import Iterable, Iterator

import numpy as np

from fusewright.data.chat import OFF, Chat, says_something
from fusewright.data.encode_text import batches
from fusewright.data.examples import Example
from fusewright.data.markers import ANSWER, QUESTION, Markers, Tokens
from fusewright.data.spool import Spool
from fusewright.data.tally import Tally
from fusewright.data.template import LeftOut, Template, Unusable
from fusewright.data.writer import Writer, Written, common_length
from fusewright.runtime.errors import DataError

UNSETTLED = 64
"""The last tokens of a cut text may differ from the whole text's."""


def encode_answers(examples: Iterable[Example], markers: Markers, length: int, spool: Spool, tally: Tally) -> None:
    for ids, trained in answer_tokens(examples, markers, length, tally):
        spool.extend(ids, trained)
        spool.end_document()


def answer_tokens(
    examples: Iterable[Example], markers: Markers, length: int, tally: Tally
) -> Iterator[tuple[list[int], np.ndarray]]:
    """Each record's tokens, and which are its answers.

    A tokenizer needs about a hundred times its text's size, so it gets no more of a record than fills a row.

    A record is dropped if it is empty, lacks a prompt or an answer, has no answer token within the row, or if the
    template refuses it or hides its answer. It counts as cut if it is longer than the row, or if the template leaves
    out an earlier answer's reasoning or the text beside a tool call.
    """
    _check_template(markers)
    usual, stops = 8 * (length + UNSETTLED), set[int]()
    for batch in batches(_write(examples, Writer(markers), tally), lambda item: len(item[1].text)):
        encoded = markers.encode([written.text[:usual] for _, written in batch], offsets=True)
        for (where, written), tokens in zip(batch, encoded, strict=True):
            size = usual
            while size < len(written.text) and len(tokens.ids) < length + UNSETTLED:
                size *= 2
                tokens = next(markers.encode([written.text[:size]], offsets=True))
            ids, spans = tokens.ids, _spans(written, size, tokens, markers)
            trained = np.zeros(min(len(ids), length), bool)
            for start, end in spans:
                trained[start:end] = True
            if not trained[1:].any():
                cause = f"the prompt fills the row of {length:,} tokens" if len(ids) > length else "no answer"
                tally.note("dropped", cause, where)
                continue
            if len(ids) > length:
                tally.note("cut", f"longer than the row of {length:,} tokens", where)
            elif written.shortened:
                tally.note("cut", "the chat template leaves out part of an answer, such as its reasoning", where)
            stops.update(ids[end - 1] for start, end in spans if start < end <= length)
            yield ids[:length], trained
    tally.stop_tokens = sorted(stops & markers.ids)


def _check_template(markers: Markers) -> None:
    if not markers.tokenizer.chat_template:
        raise DataError("the tokenizer has no chat template, which --sft needs; use one that has, or set one")
    try:
        Template(markers).render(Chat([QUESTION, ANSWER]))
    except Unusable as error:
        raise DataError(f"{error}, even a plain question and answer; repair the template") from error


def _write(examples: Iterable[Example], writer: Writer, tally: Tally) -> Iterator[tuple[str, Written]]:
    for where, chat in examples:
        filled = [turn for turn, message in enumerate(chat) if says_something(message)]
        turns = [turn for turn in filled if chat[turn]["role"] == "assistant" and OFF not in chat[turn]]
        try:
            if not turns:
                raise Unusable("no answer from the assistant" if filled else "empty")
            if all(chat[turn]["role"] == "assistant" for turn in filled):
                raise Unusable("no prompt")
            yield where, writer.with_answers(Chat(chat[: turns[-1] + 1], chat.options), turns)
        except Unusable as reason:
            tally.note("dropped", str(reason), where)
        except LeftOut as part:
            raise part.at(where) from None


def _spans(written: Written, size: int, tokens: Tokens, markers: Markers) -> list[tuple[int, int]]:
    """The answers as ranges of tokens. One that holds the header's last space and the answer's first word counts."""
    answers = [span for span in written.answers if span[0] < size]
    if tokens.offsets is None:
        prefixes = markers.encode([written.text[: min(edge, size)] for span in answers for edge in span] or [""])
        edges = [common_length(prefix.ids, tokens.ids) for prefix in prefixes]
        return list(zip(edges[::2], edges[1::2], strict=False))
    starts, ends = np.maximum.accumulate(tokens.offsets).T
    return [(int(ends.searchsorted(start, "right")), int(starts.searchsorted(end))) for start, end in answers]
