"""Whether a field that is not read may bear on the answer."""

import re
from collections.abc import Iterator
from functools import cached_property
from numbers import Number
from typing import Any

from fusewright.data import names
from fusewright.data.chat import REASONING, Message
from fusewright.data.limits import MOST_SEARCHES
from fusewright.data.switches import setting

_PROSE = re.compile(r"\s*+(?:\S++\s++){3}\S|[^\u3040-\u9fff]*+[\u3040-\u9fff]{8}")
"""Four words, or as much of a script without spaces. Less may be a tag."""
_REFERENCE = re.compile(r"\w+://\S+|[0-9a-f-]{16,}|\d{4}-\d\d-\d\d[\d:.,+TZ -]*", re.IGNORECASE)
_DIGITS = re.compile(r"\d+(?:\.\d+)?")
_ASKS = frozenset((*names.PROMPTS, *names.CONTEXTS, *names.CHOICES, *names.HISTORY, *names.REASONING, "persona"))
_ASKS -= {"user", "text"}  # Beside a chat, these are an account and the chat written out.
_ASIDES = frozenset((*names.TITLES, *names.REASONING, *names.PREFERENCES, *names.ANNOTATIONS, "text"))
"""A `text` that is not read as a passage is the record written out."""
_WRITTEN = frozenset(("role", "content", "tool_calls", REASONING))


def _leaves(value: Any) -> Iterator[Any]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), (list, dict)):
            waiting += value.values() if isinstance(value, dict) else value
        elif not names.is_empty(value):
            yield value


def strings_in(value: Any) -> Iterator[str]:
    """At any depth."""
    return (leaf for leaf in _leaves(value) if isinstance(leaf, str))


def _words(value: Any) -> list[str]:
    """Its strings that are more than numbers, flags, links, hashes and dates."""
    return [text for text in strings_in(value) if setting(text) is None and not _REFERENCE.fullmatch(text.strip())]


def _prose(value: Any) -> list[str]:
    return list(filter(_PROSE.match, strings_in(value)))


def _digits(text: str) -> set[str]:
    return {found.rstrip("0").rstrip(".") if "." in found else found for found in _DIGITS.findall(text)}


def _numbers(name: str, value: Any) -> set[str]:
    if names.is_a_measure(name) or names.may_repeat_the_answer(name):
        return set()
    settings = ((leaf, setting(leaf) if isinstance(leaf, str) else leaf) for leaf in _leaves(value))
    return _digits(" ".join(str(leaf) for leaf, read in settings if isinstance(read, Number)))  # a flag has no digits


def _plain(text: str) -> str:
    return re.sub(r"\s", "", text).casefold()


class _Said:
    """What the model is given. A field that only the answer repeats is not: the answer may have been made from it."""

    def __init__(self, asked: Any, answer: Any) -> None:
        self._asked, self._answer, self._searches = asked, answer, 0

    @cached_property
    def _texts(self) -> list[tuple[set[str], str]]:
        found = [list(map(_plain, strings_in(part))) for part in (self._asked, [self._asked, self._answer])]
        return [(set(texts), "\n".join(texts)) for texts in found]

    @cached_property
    def _numbers(self) -> set[str]:
        return _digits(" ".join(map(str, _leaves(self._asked))))

    def _holds(self, name: str, text: str) -> bool:
        known, whole = self._texts[names.may_repeat_the_answer(name)]
        if text not in known:
            self._searches += 1
            if self._searches > MOST_SEARCHES or text not in whole:
                return False
            known.add(text)
        return True

    def lacks(self, name: str, texts: list[str], numbers: set[str] | None = None) -> bool:
        return bool(numbers and numbers - self._numbers) or not all(self._holds(name, _plain(one)) for one in texts)


def beside_a_pair(fields: dict[str, Any], asked: Any, answer: Any) -> str | None:
    """The first of these fields that says more than what is read."""
    said = _Said(asked, answer)

    def bears(name: str, value: Any) -> bool:
        if names.may_be_a_tag(name):
            return said.lacks(name, _prose(value))
        if name in _ASIDES or names.is_about_the_record(name) or names.is_an_id(name, value):
            return False
        return said.lacks(name, _words(value), _numbers(name, value))

    return next((name for name, value in fields.items() if bears(name, value)), None)


def beside_a_chat(fields: dict[str, Any], asked: Any, answer: Any) -> str | None:
    """A chat is usually whole, so under a name that is not known only a sentence counts."""
    said = _Said(asked, answer)

    def bears(name: str, value: Any) -> bool:
        if name in _ASKS or (name in names.ANSWERS[:-1] and not answer):
            return said.lacks(name, _words(value))
        aside = name in names.KNOWN or name in names.ANNOTATIONS or names.is_about_the_record(name)
        return not aside and said.lacks(name, _prose(value))

    return next((name for name, value in fields.items() if bears(name, value)), None)


def in_messages(chat: list[Message]) -> Iterator[tuple[int, str]]:
    """The messages' other keys that say more than the conversation does, each with its message's index."""
    contents = [message["content"] for message in chat]
    said = _Said(contents[:-1], contents[-1:])
    for index, message in enumerate(chat):
        for name in sorted(message.keys() - _WRITTEN):
            value = message[name]
            if value in (message["content"], message.get(REASONING)) or names.is_about_a_message(name, message):
                continue
            texts = _words(value) if name in _ASKS else _prose(value)
            if said.lacks(name, texts, None if message["role"] == "assistant" else _numbers(name, value)):
                yield index, name
