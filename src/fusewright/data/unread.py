"""Whether a field that is not read may bear on the answer. One that may stops the command.

These are left out, and listed:

- Beside a prompt and its answer: ids, links, dates, flags and categories; numbers under a name such as `score` or
  `page`; up to three words under a name such as `source`, `task` or `subject`; and what the prompt says already.
- Beside a chat, or among a message's own keys: what the chat says already; and anything shorter than four words, unless
  it is named like a prompt, a context, choices, a history or reasoning.

What only the answer repeats has not been said, unless the field is named like an answer. A number or a flag counts if
the user's text names it, as "Double x." does `"x": 3`, unless its name is an id's or a score's.
"""

import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from numbers import Number
from typing import Any

from fusewright.data import names
from fusewright.data.chat import REASONING, Message
from fusewright.data.limits import MOST_SEARCHES
from fusewright.data.switches import setting

_PROSE = re.compile(r"\s*+(?:\S++\s++){3}\S|[^\u3040-\u9fff]*+[\u3040-\u9fff]{8}")
"""Four words, or as much of a script without spaces. Less may be a tag."""
_REFERENCE = re.compile(r"\w+://\S+|[0-9a-f-]{16,}|\d{4}-\d\d-\d\d[\d:.,+TZ -]*", re.IGNORECASE)
_DIGITS = re.compile(r"-?\d+(?:\.\d+)?")
_ASKS = frozenset((*names.PROMPTS, *names.CONTEXTS, *names.CHOICES, *names.HISTORY, *names.REASONING, "persona"))
_ASKS -= {"user", "text"}  # Beside a chat, these are an account and the chat written out.
_ASIDES = frozenset((*names.TITLES, *names.REASONING, *names.PREFERENCES, *names.ANNOTATIONS, "text"))
"""A `text` that is not read as a passage is the record written out."""
_NESTED_ASIDES = frozenset((*names.ANNOTATIONS, "generations", "header", "constraints", "gen_input_configs"))
"""What public sets list beside a chat."""
_OF_A_MESSAGE = frozenset(f"role content tool_calls {REASONING} header markdown annotations".split())
"""What is written, and what exports add."""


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
    if names.is_a_measure(name):
        return set()
    settings = ((leaf, setting(leaf) if isinstance(leaf, str) else leaf) for leaf in _leaves(value))
    return _digits(" ".join(str(leaf) for leaf, read in settings if isinstance(read, Number)))  # a flag has no digits


def _plain(text: str) -> str:
    return re.sub(r"\s", "", text).casefold()


class _Part:
    """Some of a record's values, to look things up in."""

    def __init__(self, values: Callable[[], Any]) -> None:
        self._values, self._searches = values, 0

    @cached_property
    def texts(self) -> set[str]:
        return set(map(_plain, strings_in(self._values())))

    @cached_property
    def _whole(self) -> str:
        return "\n".join(self.texts)

    @cached_property
    def _numbers(self) -> set[str]:
        text = " ".join(map(str, _leaves(self._values())))
        return _digits(text) | _digits(text.replace(",", "").replace("-", " "))

    @cached_property
    def _names(self) -> set[str]:
        return set(re.findall(r"\w+", " ".join(strings_in(self._values())).casefold()))

    def refers_to(self, name: str, value: Any) -> bool:
        """Whether it names a flag, or a number that it does not hold."""
        is_flag, numbers = isinstance(setting(value), bool) and not names.is_a_measure(name), _numbers(name, value)
        return (is_flag or self.lacks([], numbers)) and name in self._names

    def _holds(self, text: str) -> bool:
        self._searches += text not in self.texts
        return text in self.texts or (self._searches <= MOST_SEARCHES and text in self._whole)

    def lacks(self, texts: list[str], numbers: set[str] | None = None) -> bool:
        return bool(numbers and numbers - self._numbers) or not all(map(self._holds, map(_plain, texts)))


class _Said:
    """What only the answer repeats has not been `asked`: the answer may have been made from it."""

    def __init__(self, asked: Callable[[], Any], answer: Callable[[], Any]) -> None:
        self.asked, self.all = _Part(asked), _Part(lambda: [asked(), answer()])

    def under(self, name: str) -> _Part:
        return self.all if names.may_repeat_the_answer(name) else self.asked


def _said_in(chat: Callable[[], list[Message]], asked: Any = None, answer: Any = None) -> _Said:
    def texts(of_assistant: bool) -> list[Any]:
        messages = (one for one in chat() if (one["role"] == "assistant") == of_assistant)
        return [one.get(name) for one in messages for name in ("content", REASONING, "tool_calls")]

    return _Said(lambda: [texts(False), asked], lambda: [texts(True), answer])


def beside_a_pair(fields: dict[str, Any], asked: Any, answer: Any) -> str | None:
    """The first of these fields that says more than what is read."""
    said = _Said(lambda: asked, lambda: answer)

    def bears(name: str, value: Any) -> bool:
        if names.may_be_a_tag(name):
            return said.under(name).lacks(_prose(value))
        if name in _ASIDES or names.is_about_the_record(name) or names.is_an_id(name, value):
            return False
        return said.under(name).lacks(_words(value), _numbers(name, value)) or said.asked.refers_to(name, value)

    return next((name for name, value in fields.items() if bears(name, value)), None)


def beside_a_chat(
    fields: dict[str, Any], asked: Any, answer: Any, chat: Callable[[], list[Message]], is_answered: bool
) -> str | None:
    """A chat is usually whole, so under a name that is not known only a sentence counts, or what its text names."""
    said = _said_in(chat, asked, answer)

    def bears(name: str, value: Any) -> bool:
        if name in _ASKS or (name in names.ALWAYS_ANSWERS and not (is_answered or answer)):
            return said.under(name).lacks(_words(value))
        if (
            name in names.KNOWN
            or names.is_about_the_record(name)
            or (name in _NESTED_ASIDES and type(value) is not str)
        ):
            return False
        texts = [text for text in _prose(value) if _plain(text) not in said.all.texts]
        return said.under(name).lacks(texts) or said.asked.refers_to(name, value)

    return next((name for name, value in fields.items() if bears(name, value)), None)


def in_messages(chat: list[Message]) -> Iterator[tuple[int, str]]:
    """The messages' other keys that say more than the conversation does, each with its message's index."""
    said = _said_in(lambda: chat)
    for index, message in enumerate(chat):
        place = ("country", "state") if "country" in message else ()  # as WildChat gives each user's
        keys = sorted(message.keys() - _OF_A_MESSAGE - {*place})
        own = _Part(partial(message.get, "content"))
        for name in keys:
            if names.is_about_the_record(name) and not names.may_be_a_tag(name):
                continue
            asks, value = name in _ASKS or name in names.SYSTEM or names.is_asked_for(name), message[name]
            texts, is_answer = _words(value) if asks else _prose(value), message["role"] == "assistant"
            part = said.all if is_answer and name not in names.CONTEXTS else said.under(name)
            if part.lacks(texts) or (not is_answer and own.refers_to(name, value)):
                yield index, name
