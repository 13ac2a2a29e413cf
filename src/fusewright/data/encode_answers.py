"""Conversations as tokens for fine-tuning: only the answers are trained on."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fusewright.data.encode_text import batches
from fusewright.data.examples import Example
from fusewright.data.spool import Spool
from fusewright.data.tally import Tally
from fusewright.data.template import Template, Unusable, Written, shared

# The template writes the special tokens, as it does when the model is used.
OPTIONS = {"add_special_tokens": False, "split_special_tokens": False, "return_attention_mask": False, "verbose": False}


def encode_answers(examples: Iterable[Example], tokenizer: Any, length: int, spool: Spool, tally: Tally) -> None:
    offsets = {"return_offsets_mapping": True} if getattr(tokenizer, "is_fast", False) else {}
    marks = {*tokenizer.get_added_vocab().values(), *tokenizer.all_special_ids}
    for batch in batches(_write(examples, Template(tokenizer), tally), lambda item: len(item[1].text)):
        encoded = tokenizer([written.text for _, written in batch], **OPTIONS, **offsets)
        for index, (where, written) in enumerate(batch):
            ids = encoded["input_ids"][index]
            if offsets:
                trained = _by_offsets(written, encoded["offset_mapping"][index][:length])
            else:
                trained = _by_prefixes(written, ids, tokenizer)[:length]
            if not trained[1:].any():
                cause = f"the prompt fills the row of {length:,} tokens" if len(ids) > length else "no answer"
                tally.note("dropped", cause, where)
                continue
            if len(ids) > length:
                tally.note("cut", f"longer than the row of {length:,} tokens", where)
            elif written.shortened:
                tally.note("cut", "the chat template leaves out part of an answer, such as its reasoning", where)
            last = np.flatnonzero(trained & ~np.append(trained[1:], len(ids) > length))
            tally.stop_tokens = sorted({*tally.stop_tokens, *(ids[at] for at in last if ids[at] in marks)})
            spool.extend(ids[:length], trained)
            spool.end_document()


def _write(examples: Iterable[Example], template: Template, tally: Tally) -> Iterator[tuple[str, Written]]:
    for where, messages, first in examples:
        tally.records += 1
        filled = [turn for turn, message in enumerate(messages) if message["content"].strip()]
        turns = [turn for turn in filled if turn >= first and messages[turn]["role"] == "assistant"]
        try:
            if not turns:
                raise Unusable("no answer from the assistant" if filled else "empty")
            if all(messages[turn]["role"] == "assistant" for turn in filled):
                raise Unusable("no prompt")
            yield where, template.write(messages[: turns[-1] + 1], turns)
        except Unusable as reason:
            tally.note("dropped", str(reason), where)


def _by_offsets(written: Written, offsets: list[tuple[int, int]]) -> np.ndarray:
    """A token that holds both the header's last space and the answer's first word is the answer's."""
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    return np.any([(ends > start) & (starts < end) for start, end in written.answers], axis=0)


def _by_prefixes(written: Written, ids: list[int], tokenizer: Any) -> np.ndarray:
    """For tokenizers written in Python, which give no offsets."""
    trained = np.zeros(len(ids), bool)
    for span in written.answers:
        prefixes = tokenizer([written.text[:edge] for edge in span], **OPTIONS)["input_ids"]
        start, end = (shared(prefix, ids) for prefix in prefixes)
        trained[start:end] = True
    return trained
