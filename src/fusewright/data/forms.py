"""Which fields of a record make its conversation. Whatever bears on the answer is used, or the record is refused."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fusewright.data import choices, names, unread
from fusewright.data.chat import NO_MEDIA, is_answered, is_chat, to_messages
from fusewright.data.json_values import as_text, parsed
from fusewright.data.record import Record, list_columns, list_names
from fusewright.data.switches import PLAIN_SWITCHES, SWITCHES, setting
from fusewright.runtime.errors import DataError

FORMS = "--sft reads a column of chat messages, or a prompt and its answer, such as instruction, input and output"
CHOOSE = "name the fields to read with --column, the answer last, as in --column context,question,answer"
PREFERENCES = (
    "this is preference data; train on both answers with TRL's DPOTrainer and fusewright.patch, "
    "or choose one with --column, as in --sft --column prompt,chosen"
)
_REJECTED = ("rejected", "rejected_response")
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


def text_form(record: Record, column: str) -> Form:
    """Beside a text, a verdict is a class, and a `weight` other than 0 or 1 may be anything's."""
    filled = record.filled()
    switches = (name for name in filled.keys() & PLAIN_SWITCHES - {column} if setting(filled[name]) in (0, 1))
    return Form(chat=column, switches=tuple(sorted(switches)))


def chat_form(record: Record, column: str, chosen: bool, replies: Sequence[str] = ()) -> Form:
    """For a conversation in this field. Unless the user has `chosen` it, nothing that it lacks may stand beside it.

    The first of `replies` answers it, if it ends with a question.
    """
    filled = record.filled()
    form = _with_switches(Form(chat=column, companions=_among(_COMPANIONS, filled)), filled)
    if chosen or not is_chat(chat := parsed(filled.get(column))):
        return form
    _refuse_media(record.where, filled)
    if not (answered := is_answered(chat)):
        _refuse_preferences(record.where, filled, replies)
        form = replace(form, answers=tuple(replies[:1]))
    fields, asked, answer = _parted(record, replace(form, chat=None))
    del fields[column]
    if name := unread.beside_a_chat(fields, asked, answer, partial(to_messages, record.where, chat), answered):
        raise DataError(
            f"{record.where}: {name!r:.60} may bear on the answer, and {column!r} does not hold it; "
            f"put it in a message, or leave it out with --column {column}"
        )
    return form


def _parted(record: Record, form: Form) -> tuple[dict[str, Any], list[Any], list[Any]]:
    """The fields that are left out; the values that the model is given; and those that it learns to write."""
    fields = {name: parsed(value) for name, value in record.filled().items()}
    answer = [fields.pop(name) for name in (form.reasoning, *form.answers) if name in fields]
    asked = [fields.pop(name) for name in form.used if name in fields]
    return fields, asked, answer


def _with_switches(form: Form, filled: dict[str, Any]) -> Form:
    """A `label` that is a number is a switch only where all are 0 or 1, which `examples` checks."""
    found = [name for name in filled if name in SWITCHES and name not in form.used]
    found = [name for name in found if setting(filled[name]) is not None or isinstance(parsed(filled[name]), list)]
    return replace(form, switches=tuple(name for name in found if name != "label" or _judges(filled[name])))


def _refuse_media(where: str, filled: dict[str, Any]) -> None:
    if media := next((name for name, value in filled.items() if names.is_media(name, value)), None):
        raise DataError(f"{where}: this record has {media!r}, {NO_MEDIA}")


def _refuse_preferences(where: str, filled: dict[str, Any], answers: Sequence[str]) -> None:
    """An answer beside two candidates is the one to learn. Beside a rejected one, it is the other of the pair."""
    found = _among(names.PREFERENCES, filled)
    if (len(found) > 1 and not answers) or (len(found) == 1 and found[0] in _REJECTED):
        raise DataError(f"{where}: it has {list_names(found)}, so {PREFERENCES}")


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
    if picks and "correct" in filled and not _judges(filled["correct"]):  # as in AQuA
        answers.append("correct")
    replies = [name for name in answers if name != "label"]
    if known := _among(names.CHATS, chats) or _among(names.ALWAYS_CHATS, filled):
        return chat_form(record, known[0], chosen=False, replies=replies)
    _refuse_preferences(where, filled, replies)
    prompts = _among((*names.PROMPTS, *names.CONTEXTS), filled)
    answers = answers if replies else [*_among(names.ALWAYS_ANSWERS, present - set(picks)), *answers]
    if answers and (prompts or _among(names.PROMPTS, present)):
        _refuse_media(where, filled)
        return _pair_form(record, prompts, picks, answers)
    if len(others := [name for name in chats if name not in (*names.PROMPTS, *names.ANSWERS)]) == 1:
        return chat_form(record, others[0], chosen=False)
    if empty := _among(names.ALWAYS_CHATS, present):
        return Form(chat=empty[0])
    if prompts and (lacking := _among(names.ANSWERS, (name for one in usual for name in one.filled()))):
        record.field(lacking[0])
    remedy = "choose one with --column" if others else f"{CHOOSE}, or leave out --sft to train on whole texts"
    raise DataError(f"{where}: {FORMS}, but the columns are {list_columns([record, *usual])}; {remedy}")


def _pair_form(record: Record, prompts: tuple[str, ...], picks: tuple[str, ...], answers: list[str]) -> Form:
    filled = record.filled()
    if "text" in prompts and len(prompts) > 1 and _is_a_copy(record, prompts[0], answers[0]):
        prompts = prompts[:-1]
    if not _among(names.CONTEXTS, prompts):
        prompts += _among(names.TITLES, filled)
    worked = answers[0].endswith("solution") and filled.get("answer") not in ("proof", "notfound")  # NuminaMath's
    form = Form(
        prompts=prompts,
        choices=picks,
        reasoning=next((name for name in _among(names.REASONING, filled) if not _judges(filled[name])), None),
        answers=(answers[0], *_among(("answer", "final_answer", "expected_answer"), filled if worked else ())[:1]),
        companions=_among((*_COMPANIONS, *names.HISTORY), filled),
    )
    form = _with_switches(form, filled)
    if name := unread.beside_a_pair(*_parted(record, form)):
        raise may_bear(record.where, name, form)
    return form


def may_bear(where: str, name: str, form: Form) -> DataError:
    left = (*form.switches, *form.answers[1:])
    return DataError(
        f"{where}: {name!r:.60} may bear on the answer, and would be left out; {CHOOSE}. "
        f"Without it, that is --column {','.join(name for name in form.used if name not in left)}"
    )


def _is_a_copy(record: Record, prompt: str, answer: str) -> bool:
    """Whether `text` is the record written out whole, as in Alpaca, or a tag beside an `input`; and not a passage."""
    filled = record.filled()
    text = as_text(filled["text"]).strip()
    is_tag = text.isascii() and text.isalpha() and "input" in map(names.fold, record.fields)
    return is_tag or all(as_text(filled.get(name, "")).strip() in text for name in (prompt, answer))
