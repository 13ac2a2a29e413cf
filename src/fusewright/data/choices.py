"""Multiple choice: the choices go into the prompt under letters, and the answer becomes its letter and its text."""

import re
from collections.abc import Iterable, Sequence
from string import ascii_uppercase
from typing import Any, Literal

from fusewright.data import names
from fusewright.data.json_values import as_text, parsed
from fusewright.runtime.errors import DataError

_ONE_CHOICE = re.compile(r"(|op|option_?|choice_?|answer_?|mc_answer|sol|ending_?)([a-j]|\d)")
Naming = Literal[0, 1, "text"] | None
"""How a file's answers name a choice: by a number that counts from 0 or 1, or by its text. None if it does not show."""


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
    for label, text in (("label", "text"), ("key", "value")):
        if isinstance(found, list) and all(isinstance(item, dict) and {label, text} <= item.keys() for item in found):
            return {str(item[label]): item[text] for item in found}
    if isinstance(found, dict) and isinstance(found.get("text"), list):
        given, found = found.get("label"), found["text"]
        if isinstance(given, list) and len(given) == len(found):
            return dict(zip(map(str, given), found, strict=True))
    if isinstance(found, list):
        labels = ascii_uppercase if len(found) <= 26 else [str(number + 1) for number in range(len(found))]
        return dict(zip(labels, found, strict=False))
    return found if isinstance(found, dict) else as_text(found)


def _line(label: str, choice: Any) -> str:
    text = as_text(choice)
    return text if re.match(rf"\(?{re.escape(label)}[.):]", text) else f"{label}. {text}"


def listed(choices: dict[str, Any] | str) -> str:
    return choices if isinstance(choices, str) else "\n".join(_line(*pair) for pair in choices.items())


def _place(choices: dict[str, Any], answer: Any) -> int | None:
    """The answer, if it is a number that is not a label."""
    text = as_text(answer).strip().removesuffix(".0")  # pandas makes floats of a column that has a gap
    return int(text) if re.fullmatch(r"-?\d{1,3}", text) and text not in choices else None


def _is_a_choice(choices: dict[str, Any], answer: Any) -> bool:
    return as_text(answer).strip() in (as_text(choice).strip() for choice in choices.values())


def find_naming(cases: Iterable[tuple[dict[str, Any] | str, Any]], in_one_field: bool) -> Naming:
    """Decided for the whole file, since one answer of 2 may be a place as well as a choice.

    Answers name a choice by its text if all of the sample's do. Numbers count from 0, unless one is as high as the
    count of choices.
    """
    known = [(choices, answer) for choices, answer in cases if isinstance(choices, dict) and answer is not None]
    places = [(place, len(choices)) for choices, answer in known if (place := _place(choices, answer)) is not None]
    if known and all(_is_a_choice(*case) for case in known):
        # A number that equals a choice only when it is spelt is a place, if it can be one.
        if all(answer in choices.values() for choices, answer in known) or any(p > count for p, count in places):
            return "text"
    if any(place == count for place, count in places):
        return 1
    return 0 if in_one_field or any(place == 0 for place, _ in places) else None


def answer_line(where: str, choices: dict[str, Any] | str, answer: Any, naming: Naming) -> Any:
    if isinstance(choices, str) or (naming == "text" and _is_a_choice(choices, answer)):
        return answer
    if isinstance(answer, list):
        return "\n".join(as_text(answer_line(where, choices, one, naming)) for one in answer)
    if (place := _place(choices, answer)) is not None:
        if naming is None or naming == "text":
            raise DataError(f"{where}: the answer {place} may count the choices from 0 or from 1; write it as a letter")
        if not 0 <= place - naming < len(choices):
            raise DataError(f"{where}: the answer {place} is none of {len(choices)} choices counted from {naming}")
        answer = list(choices)[place - naming]
    label = as_text(answer).strip().removesuffix(".0")
    if re.fullmatch("[A-Z]", label) and label not in choices and not _is_a_choice(choices, answer):
        raise DataError(f"{where}: the answer {label} is none of the choices {', '.join(choices):.80}")
    return _line(label, choices[label]) if label in choices else answer
