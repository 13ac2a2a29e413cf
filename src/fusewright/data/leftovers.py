"""Whether a field that is not read may bear on the answer."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from fusewright.data import names
from fusewright.data.switches import setting

_PROSE = re.compile(r"\s*+(?:\S++\s++){3}\S|[^\u3040-\u9fff]*+[\u3040-\u9fff]{8}")
"""Four words, or as much of a script without spaces. Less may be a tag."""
_REFERENCE = re.compile(r"\w+://\S+|[0-9a-f-]{16,}|\d{4}-\d\d-\d\d[\d:.,+TZ -]*", re.IGNORECASE)
_ASKS = frozenset((*names.PROMPTS, *names.CONTEXTS, *names.CHOICES, *names.HISTORY, *names.REASONING, "persona"))
_ASKS -= {"user", "text"}  # Beside a chat, these are an account and the chat written out.
_ASIDES = frozenset((*names.TITLES, *names.REASONING, *names.PREFERENCES, *names.ANNOTATIONS, "text"))
"""A `text` that is not read as a passage is the record written out."""


def strings_in(value: Any) -> Iterator[str]:
    """At any depth."""
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), (list, dict)):
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str) and not names.is_empty(value):
            yield value


def _words(value: Any) -> list[str]:
    """Its strings that are more than numbers, flags, links, hashes and dates."""
    return [text for text in strings_in(value) if setting(text) is None and not _REFERENCE.fullmatch(text.strip())]


def _prose(value: Any) -> list[str]:
    return list(filter(_PROSE.match, strings_in(value)))


def _plain(text: str) -> str:
    return re.sub(r"\s", "", text).casefold()


def _first_unsaid(fields: Iterable[tuple[str, list[str]]], read: Any) -> str | None:
    said = None
    for name, texts in fields:
        for text in texts:
            said = said or "\n".join(map(_plain, strings_in(read)))
            if _plain(text) not in said:
                return name
    return None


def beside_a_pair(fields: dict[str, Any], read: Any) -> str | None:
    """The first of these fields that says more than what is `read`."""

    def texts(name: str, value: Any) -> list[str]:
        if names.may_be_a_tag(name):
            return _prose(value)
        if name.endswith(("id", "ref", "no", "number")) and isinstance(value, str) and names.is_address(value):
            return []  # as in `docId`
        return [] if name in _ASIDES or names.is_about_the_record(name) else _words(value)

    return _first_unsaid(((name, texts(name, value)) for name, value in fields.items()), read)


def beside_a_chat(fields: dict[str, Any], read: Any, answered: bool) -> str | None:
    """A chat is usually whole, so under a name that is not known only a sentence counts."""

    def texts(name: str, value: Any) -> list[str]:
        if name in _ASKS or (name in names.ANSWERS[:-1] and not answered):
            return _words(value)
        aside = name in names.KNOWN or names.is_about_the_record(name)
        return [] if aside or not isinstance(value, str) else _prose(value)

    return _first_unsaid(((name, texts(name, value)) for name, value in fields.items()), read)
