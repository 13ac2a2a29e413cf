"""A tokenizer's markers, such as `<|im_start|>`. The template's are tokens. Those that users spell stay text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BREAK = "Zq7fwBreak7qZ"
"""Put inside a spelt marker. It passes through any template, and the text is tokenised apart on its two sides."""
PLACEHOLDER = "Zq7fwAnswer7qZ"
QUESTION, ANSWER = {"role": "user", "content": "Zq7fwQuestion7qZ"}, {"role": "assistant", "content": PLACEHOLDER}
_OPTIONS = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
_WRITTEN_IN_MESSAGES = re.compile(r"[<\[]/?(think|tool_call|tool_response)[>\]]", re.IGNORECASE)


def any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(filter(str.strip, texts), key=len, reverse=True))) or "(?!)"


def opening_tokens(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    return [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]


class Tokens(NamedTuple):
    ids: list[int]
    offsets: np.ndarray | None
    """`[tokens, 2]`, in the text with its breaks. Tokenizers written in Python give none."""


class Markers:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokenizer = tokenizer
        added = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
        self.ids = {*tokenizer.get_added_vocab().values(), *tokenizer.all_special_ids}
        self.pattern = re.compile(any_of(added))
        self._start = tokenizer.bos_token if opening_tokens(tokenizer) else ""
        system, samples = {"role": "system", "content": QUESTION["content"]}, []
        for messages in ([QUESTION, ANSWER], [system, QUESTION, ANSWER]) if tokenizer.chat_template else ():
            with suppress(Exception):  # a template raises what it likes
                samples.append(tokenizer.apply_chat_template(messages, tokenize=False))
        special = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
        # DeepSeek's turn markers are not special tokens.
        guarded = {*special, *tokenizer.all_special_tokens, *self.pattern.findall("".join(samples))}
        guarded = {marker for marker in guarded if len(marker) > 1 and not _WRITTEN_IN_MESSAGES.fullmatch(marker)}
        self._guarded = re.compile(any_of(guarded))
        self._formatted = re.compile("|".join(map(self._shape, samples)) or "(?!)", re.DOTALL)

    def _shape(self, sample: str) -> str:
        """A pattern for a text that opens as this conversation does, and goes on to an answer."""
        bos = self.tokenizer.bos_token or ""
        is_bos = bool(bos) and sample.count(bos) == 1  # and not a turn's marker as well
        before, _, rest = (sample.removeprefix(bos) if is_bos else sample).partition(QUESTION["content"])
        between = rest.rpartition(QUESTION["content"])[2].partition(PLACEHOLDER)[0]
        opening = self.pattern.match(before.lstrip()) or re.match(r"\S*", before.lstrip())
        header = next(filter(None, (self._guarded.findall(between)[-1:], between.split()[-1:])), ["\0"])
        return (
            rf"\s*(?:{re.escape(bos)}\s*)*{re.escape(opening[0])}.+?{re.escape(header[0])}"
            if opening and opening[0]
            else "(?!)"
        )

    def is_formatted(self, text: str) -> bool:
        """Whether a text has been written with the chat template already."""
        return bool(self._formatted.match(text))

    def escaped(self, value: Any) -> Any:
        """Text, or lists and objects of it."""
        if isinstance(value, str):
            return self._guarded.sub(lambda marker: marker[0][0] + BREAK + marker[0][1:], value)
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        return [self.escaped(item) for item in value] if isinstance(value, list) else value

    def first_spelt(self, text: str) -> str | None:
        return found[0] if (found := self._guarded.search(text)) else None

    def as_given(self, text: str) -> str:
        return text if self.is_formatted(text) else self.escaped(self.without_start(text))

    def without_start(self, text: str) -> str:
        """A text may spell the BOS token that it gets anyway."""
        return text.removeprefix(self._start)

    def encode(
        self, texts: Sequence[str], contexts: Sequence[str] | None = None, offsets: bool = False
    ) -> Iterator[Tokens]:
        """Each text's tokens. Its context is the text before it, without which some tokenizers would add a space."""
        contexts = contexts or [""] * len(texts)
        whole = [None if offsets else self._unbroken(*pair) for pair in zip(texts, contexts, strict=True)]
        split = [[""] if tokens else text.split(BREAK) for text, tokens in zip(texts, whole, strict=True)]
        befores = [[context, *["\n"] * (len(parts) - 1)] for context, parts in zip(contexts, split, strict=True)]
        encoded = self._parts([p for parts in split for p in parts], [c for one in befores for c in one], offsets)
        for parts, tokens in zip(split, whole, strict=True):
            found = [next(encoded) for _ in parts]
            ids = found[0].ids if len(found) == 1 else [token for part in found for token in part.ids]
            if found[0].offsets is None:
                yield tokens or Tokens(ids, None)
            else:
                starts = accumulate((len(part) + len(BREAK) for part in parts), initial=0)
                yield Tokens(ids, np.concatenate([one.offsets + at for one, at in zip(found, starts, strict=False)]))  # type: ignore[operator]

    def _unbroken(self, text: str, context: str) -> Tokens | None:
        """A text whose markers are all spelt gets the tokens that it has as plain text, if none of those is one."""
        if BREAK not in text or self._guarded.search(text):
            return None
        tokens = next(self._parts([plain := text.replace(BREAK, "")], [context], offsets=False, spelt=True))
        markers = self.tokenizer.convert_tokens_to_ids(list({*self._guarded.findall(plain)}))
        return tokens if set(markers).isdisjoint(tokens.ids) else None

    def _parts(self, parts: list[str], contexts: list[str], offsets: bool, spelt: bool = False) -> Iterator[Tokens]:
        options = _OPTIONS | {"split_special_tokens": spelt}
        if offsets := offsets and getattr(self.tokenizer, "is_fast", False):
            options["return_offsets_mapping"] = True
        distinct = list(dict.fromkeys(contexts))
        skipped = dict(zip(distinct, self.tokenizer(distinct, **options)["input_ids"], strict=True))
        encoded = self.tokenizer([context + part for context, part in zip(contexts, parts, strict=True)], **options)
        for index, (context, part) in enumerate(zip(contexts, parts, strict=True)):
            found, skip = encoded, len(skipped[context])
            if found["input_ids"][index][:skip] != skipped[context]:  # A token spans the cut.
                found, index, context, skip = self.tokenizer([part], **options), 0, "", 0
            places = np.array(found["offset_mapping"][index][skip:], np.int64).reshape(-1, 2) if offsets else None
            yield Tokens(found["input_ids"][index][skip:], None if places is None else places - len(context))
