"""Which fields of a record make its conversation. Whatever bears on the answer is used, or the record is refused."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusewright.data import choices, names
from fusewright.data.chat import NO_MEDIA, is_chat
from fusewright.data.json_values import as_text, parsed
from fusewright.data.record import Record, list_columns, list_names
from fusewright.data.switches import SWITCHES, setting
from fusewright.runtime.errors import DataError

FORMS = "--sft reads a column of chat messages, or a prompt and its answer, such as instruction, input and output"
CHOOSE = "name the fields to read with --column, the answer last, as in --column context,question,answer"
PREFERENCES = (
    "this is preference data; train on both answers with TRL's DPOTrainer and fusewright.patch, "
    "or choose one with --column, as in --sft --column prompt,chosen"
)
_COMPANIONS = (*names.SYSTEM, *names.TOOLS, *names.OPTIONS)


@dataclass(frozen=True)
class Form:
    """Folded names."""

    chat: str | None = None
    prompts: tuple[str, ...] = ()
    """Joined in this order."""
    choices: tuple[str, ...] = ()
    reasoning: str | None = None
    answers: tuple[str, ...] = ()
    """The answer, then a final result that it may lack."""
    companions: tuple[str, ...] = ()
    """The system prompt, earlier turns, and the template's other arguments."""
    switches: tuple[str, ...] = ()

    @property
    def used(self) -> list[str]:
        fields = (*self.companions, self.chat, *self.prompts, *self.choices, self.reasoning, *self.answers)
        return [name for name in (*fields, *self.switches) if name]


def _among(wanted: Iterable[str], present: Iterable[str]) -> tuple[str, ...]:
    present = set(present)
    return tuple(name for name in wanted if name in present)


def _judges(value: Any) -> bool:
    return isinstance(setting(value), bool)


def chat_form(record: Record, column: str, chosen: bool) -> Form:
    """For a conversation in this field. Unless the user has `chosen` it, nothing that it lacks may stand beside it."""
    filled = record.filled()
    form = _with_switches(Form(chat=column, companions=_among(_COMPANIONS, filled)), filled)
    if chosen:
        return form
    _refuse_media(record.where, filled)
    if beside := [name for name in _among(names.CONTEXTS, filled) if name not in (column, "text")]:
        said = as_text(filled.get(column))
        if lacking := [name for name in beside if as_text([filled[name]])[2:-2] not in said]:
            raise DataError(
                f"{record.where}: {lacking[0]!r} may bear on the answer, and {column!r} does not hold it; "
                f"put it in a message, or leave it out with --column {column}"
            )
    return form


def _with_switches(form: Form, filled: dict[str, Any]) -> Form:
    """A `label` that is a number is a switch only where all are 0 or 1, which `examples` checks."""
    found = [
        name for name in filled if name in SWITCHES and name not in form.used and setting(filled[name]) is not None
    ]
    return replace(form, switches=tuple(name for name in found if name != "label" or _judges(filled[name])))


def _refuse_media(where: str, filled: Iterable[str]) -> None:
    if media := _among(names.MEDIA, filled):
        raise DataError(f"{where}: this record has {media[0]!r}, {NO_MEDIA}")


def named_form(record: Record, columns: Sequence[str]) -> Form:
    """The user has named the fields, the answer last."""
    if len(columns) == 1:
        return chat_form(record, columns[0], chosen=True)
    *others, answer = columns
    form = Form(
        choices=choices.choice_fields(others),
        reasoning=next(iter(_among(names.REASONING, others)), None),
        answers=(answer,),
        companions=_among((*_COMPANIONS, *names.HISTORY), others),
    )
    return _with_switches(replace(form, prompts=tuple(n for n in others if n not in form.used)), record.filled())


def found_form(record: Record, usual: Sequence[Record]) -> Form:
    """By the names of its fields. The `usual` records are listed in an error."""
    filled, where = record.filled(), record.where
    present = set(map(names.fold, record.fields))
    chats = [name for name, value in filled.items() if is_chat(parsed(value) if record.from_csv else value)]
    picks = choices.choice_fields(filled)
    answers = [name for name in _among(names.ANSWERS, filled) if name not in picks]
    if known := _among(names.CHATS, chats) or _among(names.CHATS[:2], filled):
        replies = tuple(name for name in answers if name != "label")[:1]
        return replace(chat_form(record, known[0], chosen=False), answers=replies)
    if len(preferences := _among(names.PREFERENCES, filled)) > 1 and not set(answers) - {"label"}:
        raise DataError(f"{where}: it has {list_names(preferences)}, so {PREFERENCES}")
    prompts = _among((*names.PROMPTS, *names.CONTEXTS), filled)
    answers = answers if set(answers) - {"label"} else [*_among(names.ANSWERS[:-1], present - set(picks)), *answers]
    if answers and (prompts or _among(names.PROMPTS, present)):
        _refuse_media(where, filled)
        return _pair_form(record, prompts, picks, answers)
    if len(others := [name for name in chats if name not in (*names.PROMPTS, *names.ANSWERS)]) == 1:
        return chat_form(record, others[0], chosen=False)
    if empty := _among(names.CHATS[:2], present):
        return Form(chat=empty[0])
    if prompts and (lacking := _among(names.ANSWERS, (name for one in usual for name in one.filled()))):
        record.field(lacking[0])
    remedy = "choose one with --column" if others else f"{CHOOSE}, or leave out --sft to train on whole texts"
    raise DataError(f"{where}: {FORMS}, but the columns are {list_columns([record, *usual])}; {remedy}")


def _pair_form(record: Record, prompts: tuple[str, ...], picks: tuple[str, ...], answers: list[str]) -> Form:
    filled = record.filled()
    texts = {name: as_text(value) for name, value in filled.items()}
    if "text" in prompts and len(prompts) > 1 and _is_a_copy(texts, prompts[0], answers[0]):
        prompts = prompts[:-1]
    if not _among(names.CONTEXTS, prompts):
        prompts += _among(names.TITLES, filled)
    worked = answers[0].endswith("solution")
    form = Form(
        prompts=prompts,
        choices=picks,
        reasoning=next(iter(_among(names.REASONING, filled)), None),
        answers=(answers[0], *_among(("answer", "final_answer", "expected_answer"), filled if worked else ())[:1]),
        companions=_among((*_COMPANIONS, *names.HISTORY), filled),
    )
    form = _with_switches(form, filled)
    used = set(form.used)
    said = "\n".join(texts.get(name, "") for name in used)
    for name, value in filled.items():
        harmless = name in used or name in names.KNOWN or name in names.REASONING or names.is_about_the_record(name)
        if not harmless and text_in(value, record.from_csv) and texts[name].strip() not in said:
            raise DataError(
                f"{record.where}: {name!r:.60} may bear on the answer, and is not a field that --sft knows; {CHOOSE}. "
                f"Without it, that is --column {','.join(name for name in form.used if name not in form.switches)}"
            )
    return form


def _is_a_copy(texts: dict[str, str], prompt: str, answer: str) -> bool:
    """Whether `text` is the record written out whole, as in Alpaca, or a tag; and not a passage to read."""
    text = texts["text"].strip()
    return (text.isascii() and text.isalpha()) or all(texts.get(name, "").strip() in text for name in (prompt, answer))


def text_in(value: Any, from_csv: bool) -> int:
    """The characters that are more than numbers, flags, ids and links, at any depth."""
    waiting, size = [value], 0
    while waiting:
        if isinstance(value := waiting.pop(), (list, dict)):
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str) and not names.is_empty(value) and not names.is_address(value):
            size += 0 if from_csv and setting(value) is not None else len(value)
    return size
