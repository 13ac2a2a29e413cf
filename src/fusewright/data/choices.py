"""Multiple choice: the choices go into the prompt under letters, and the answer becomes its letter and its text."""

import re
from collections.abc import Iterable, Sequence
from string import ascii_uppercase
from typing import Any

from fusewright.data import names
from fusewright.data.json_values import as_text, parsed
from fusewright.runtime.errors import DataError

_ONE_CHOICE = re.compile(r"(|op|option_?|choice_?|answer_?|mc_answer|sol|ending_?)([a-j]|\d)")


def choice_fields(filled: Iterable[str]) -> tuple[str, ...]:
    """One field that holds all the choices, or one for each, such as A to D."""
    filled = list(filled)
    if whole := [name for name in names.CHOICES if name in filled]:
        return (whole[0],)
    groups: dict[str, list[str]] = {}
    for match in filter(None, map(_ONE_CHOICE.fullmatch, filled)):
        groups.setdefault(match[1], []).append(match[0])
    return next((tuple(sorted(group)) for group in groups.values() if len(group) > 1), ())


def read_choices(values: Sequence[Any]) -> dict[str, Any] | str:
    """By their labels. A string already lists them."""
    found: Any = list(values) if len(values) > 1 else parsed(values[0])
    if isinstance(found, list) and all(isinstance(item, dict) and {"label", "text"} <= item.keys() for item in found):
        return {str(item["label"]): item["text"] for item in found}
    if isinstance(found, dict) and isinstance(found.get("text"), list):
        found = dict(zip(map(str, found["label"]), found["text"], strict=False)) if "label" in found else found["text"]
    if isinstance(found, list):
        labels = ascii_uppercase if len(found) <= 26 else [str(number + 1) for number in range(len(found))]
        return dict(zip(labels, found, strict=False))
    return found if isinstance(found, dict) else as_text(found)


def _line(label: str, choice: Any) -> str:
    text = as_text(choice)
    return text if re.match(rf"\(?{re.escape(label)}[.):]", text) else f"{label}. {text}"


def listed(choices: dict[str, Any] | str) -> str:
    return choices if isinstance(choices, str) else "\n".join(_line(*pair) for pair in choices.items())


def _place(choices: dict[str, Any] | str, answer: Any) -> int | None:
    """The answer, if it is a number that is neither a label nor one of the choices."""
    if (
        isinstance(choices, str)
        or isinstance(answer, bool)
        or not re.fullmatch(r"\d{1,3}", text := as_text(answer).strip())
    ):
        return None
    is_choice = any(type(choice) is type(answer) and choice == answer for choice in choices.values())
    return None if text in choices or is_choice else int(text)


def first_place(cases: Iterable[tuple[dict[str, Any] | str, Any]], in_one_field: bool) -> int | None:
    """Whether numbered answers count from 0 or from 1. None if these cases do not show it."""
    places = [(place, len(choices)) for choices, answer in cases if (place := _place(choices, answer)) is not None]
    if any(place == count for place, count in places):
        return 1
    return 0 if in_one_field or any(place == 0 for place, _ in places) else None


def chosen(where: str, choices: dict[str, Any] | str, answer: Any, first: int | None) -> Any:
    if isinstance(choices, str):
        return answer
    if (place := _place(choices, answer)) is not None:
        if first is None:
            raise DataError(f"{where}: the answer {place} may count the choices from 0 or from 1; write it as a letter")
        if not 0 <= place - first < len(choices):
            raise DataError(f"{where}: the answer {place} is none of {len(choices)} choices counted from {first}")
        answer = list(choices)[place - first]
    label = as_text(answer).strip()
    return _line(label, choices[label]) if label in choices else answer
