"""A conversation as the model's chat template writes it, and where in that text the answers lie.

Few templates mark their answers, and many rewrite earlier turns, so neither markers nor prefixes can be relied on.
Instead the conversation is written again with one answer swapped for a placeholder: what changes is that answer.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusewright.data.chat import Message

PLACEHOLDER = "Zq7fusewrightAnswer7qZ"
LONGEST_OPENING = 64  # The most characters that a template may put between its role header and an answer.


class Unusable(Exception):
    """A conversation that cannot be trained on. The message is the reason."""


class Written(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # Each from the role header's end to the end of the token that closes the turn.
    shortened: bool  # The template left out part of an answer, as some do with reasoning.


def shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of their common start."""
    if one == other[: len(one)]:
        return len(one)
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))


def chat_text(tokenizer: Any, messages: list[Message], name: str) -> str:
    if not tokenizer.chat_template:
        return "\n".join(f"{message['role']}: {message['content']}" for message in messages)
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception as error:  # a template raises what it likes
        raise ValueError(f"the model's chat template refuses {name}: {error}") from error


class Template:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise ValueError("the tokenizer has no chat template, which --sft needs; use one that has, or set one")
        self._tokenizer, self._eos = tokenizer, tokenizer.eos_token or ""
        added = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
        marks = sorted(filter(str.strip, added), key=len, reverse=True)
        self._mark = re.compile(rf"\s*(?:{'|'.join(map(re.escape, marks)) or '(?!)'})")
        question, answer = {"role": "user", "content": "a"}, {"role": "assistant", "content": PLACEHOLDER}
        try:
            self._prompts = self._render([question], prompt=True) != self._render([question])
            endings = [
                self._render([question, answer, *more]).partition(PLACEHOLDER)[2]
                for more in ([], [question, {**answer, "content": "b"}])
            ]
        except Unusable as error:
            raise ValueError(f"{error}, even a plain question and answer; repair the template") from error
        self._closing = endings[0][: shared(*endings)]  # What follows an answer, whether or not it is the last.

    def write(self, messages: list[Message], turns: list[int]) -> Written:
        """`turns` are the indices of the answers, and the last of them is the last message."""
        text, answers, shortened = self._render(messages), [], False
        for turn in turns:
            start, end = self._locate(messages, turn, text)
            shortened |= _letters(text[start:end]) < _letters(messages[turn]["content"])
            closing, stops = self._close(text[end:], last=turn == turns[-1])
            if turn == turns[-1] and not stops and self._eos:  # Else the model would never learn to stop.
                text, closing = text[: end + closing] + self._eos, closing + len(self._eos)
            answers.append((start, end + closing))
        return Written(text, answers, shortened)

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
        except Exception as error:  # a template raises what it likes
            raise Unusable(f"the chat template refuses the conversation ({error!s:.120})") from error

    def _locate(self, messages: list[Message], turn: int, text: str) -> tuple[int, int]:
        swapped = [*messages[:turn], {**messages[turn], "content": PLACEHOLDER}, *messages[turn + 1 :]]
        before, *rest = self._render(swapped).split(PLACEHOLDER)
        lost = Unusable("the answer cannot be located in what the chat template writes")
        if len(rest) != 1 or not text.endswith(rest[0]):
            raise lost
        start = shared(before, text)
        end = len(text) - len(rest[0])
        if len(before) - start > LONGEST_OPENING or not text[start:end].strip():
            raise lost
        # The model has to write all that follows the generation prompt, such as an empty reasoning block.
        if turn and self._prompts:
            prompt = self._render(messages[:turn], prompt=True)
            if 0 <= start - len(prompt) <= LONGEST_OPENING and text.startswith(prompt):
                return len(prompt), end
        if start < len(before) and turn and messages[turn - 1]["content"].strip()[-8:] in before[max(start - 7, 0) :]:
            raise lost  # The answer changed how the question is written.
        return start, end

    def _close(self, after: str, last: bool) -> tuple[int, bool]:
        """How many of the characters after an answer end its turn, and whether they end in a token to stop at."""
        closing = after[: shared(self._closing, after)]
        if self._eos and (at := (after if last else closing).find(self._eos)) >= 0:
            return at + len(self._eos), True
        if mark := self._mark.match(after) or self._mark.search(closing):
            return mark.end(), True
        return len(closing), False


def _letters(text: str) -> int:
    """Templates trim answers, and some write reasoning tags their own way."""
    return len("".join(re.sub("</?think>", "", text).split()))
