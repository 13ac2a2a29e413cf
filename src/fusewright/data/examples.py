"""Records as conversations, for supervised fine-tuning. A prompt's fields are joined by blank lines."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from fusewright.data import choices, forms, names
from fusewright.data.chat import OFF, REASONING, Chat, Message, is_chat, to_messages
from fusewright.data.documents import check_characters, to_document, with_companions
from fusewright.data.files import Progress
from fusewright.data.forms import Form
from fusewright.data.json_values import as_list, as_text, parsed
from fusewright.data.nesting import flat_records
from fusewright.data.record import Record, list_columns
from fusewright.data.records import sample_records
from fusewright.data.switches import setting, switched_off
from fusewright.data.tally import Tally
from fusewright.runtime.errors import DataError

_LEAST_REPEAT = 20
"""A shorter part of a prompt may be inside another by chance."""
_PYTHON = re.compile(r"\[\{'(role|from|content)': |\{'(text|stem|label|spans|aliases|answer_start)': ")
_PYTHON_LIST = re.compile(r"[\[{]+'")
_ABOUT_AN_ANSWER = frozenset("answer_start answer_end start end types aliases".split())


class Example(NamedTuple):
    where: str
    chat: Chat
    """Empty if the record is."""


def stream_examples(
    path: str | os.PathLike[str], column: str | None, tally: Tally, progress: Progress | None = None
) -> Iterator[Example]:
    sample, records = sample_records(path, progress)
    sample = [part for record in sample for part in flat_records(record)]
    columns = named_columns(sample, column)

    def form_of(record: Record) -> Form:
        return forms.named_form(record, columns) if columns else forms.found_form(record, sample)

    formed = [(record, form_of(record)) for record in sample]
    _check_labels(formed, bool(columns))
    if not columns:
        _check_prompts(formed)
    naming = _naming(formed)
    for record in (part for whole in records for part in flat_records(whole)):
        tally.records += 1
        if record.is_blank():
            tally.note("dropped", "empty", record.where)
            continue
        form, filled = form_of(record), record.filled()
        tally.use(record, form.used)
        if switch := switched_off(record.where, {name: filled[name] for name in form.switches}):
            tally.note("dropped", f"switched off by {switch!r}", record.where)
            continue
        messages = _chat(record, form) if form.chat else _pair(record, form, naming, tally)
        chat = with_companions(record, form, messages)
        check_characters(record.where, chat)
        yield Example(record.where, chat)


def named_columns(sample: Sequence[Record], column: str | None) -> list[str]:
    if column is None:
        return []
    present = {names.fold(name) for record in sample for name in record.fields}
    columns = [names.fold(name) for name in ([column] if names.fold(column) in present else column.split(","))]
    for name in columns:
        if name not in present:
            raise DataError(
                f"{sample[0].where}: no column {name!r}; the columns are {list_columns(sample)}; choose with --column"
            )
    return columns


def _check_labels(formed: Sequence[tuple[Record, Form]], named: bool) -> None:
    labels = [(record, setting(record.filled().get("label"))) for record, form in formed if "label" not in form.used]
    if not named and {label for _, label in labels} <= {0, 1, None}:
        for record, label in labels:
            if label == 0:
                raise DataError(
                    f"{record.where}: 'label' is 0, which may mark a bad answer or a class; write true and false to "
                    f"leave the bad ones out, or {forms.CHOOSE}"
                )


def _check_prompts(formed: Sequence[tuple[Record, Form]]) -> None:
    """Where every record asks the same and the answers differ, what else differs is the question, even a flag."""
    (record, form), rows = formed[0], [record.filled() for record, _ in formed]

    def varies(name: str) -> bool:
        return any(row.get(name) != rows[0].get(name) for row in rows)

    asked = (*form.companions, *form.prompts, *form.choices)
    if form.chat or any(other != form for _, other in formed) or any(map(varies, asked)):
        return
    for name in rows[0] if varies(form.answers[0]) else ():
        aside = names.is_about_the_record(name) and name not in ("subject", "topic")
        if not (aside or name in form.used or name in names.ANSWERS) and varies(name):
            raise forms.may_bear(record.where, name, form)


def _check_spelling(record: Record, form: Form) -> None:
    """pandas writes a list into CSV as Python prints it, and an array with no commas."""
    for name, value in record.filled().items() if record.from_csv else ():
        pattern = _PYTHON_LIST if name in (*names.CHOICES, "answers") else _PYTHON
        if name in form.used and isinstance(value, str) and pattern.match(value):
            raise DataError(f"{record.where}: {name!r} is {value!r:.60}, not JSON; save the data as JSON Lines")


def _choices(record: Record, form: Form) -> dict[str, Any] | str:
    """An empty column between others keeps its letter."""
    filled, fields = record.filled(), form.choices
    if len(fields) > 1:
        present = {name for name in map(names.fold, record.fields) if name[:-1] == fields[0][:-1]}
        last = max(filled.keys() & fields, default="")
        fields = tuple(name for name in choices.choice_fields(present) if name in fields or name not in filled)
        fields = tuple(name for name in fields if name <= last)
    return choices.read_choices([filled.get(name, "") for name in fields] or [""])


def _naming(formed: Sequence[tuple[Record, Form]]) -> choices.Naming:
    chosen = [(record, form) for record, form in formed if form.choices]
    cases = [(_choices(record, form), record.filled().get(form.answers[0])) for record, form in chosen]
    cases = [(options, one) for options, answer in cases for one in as_list(answer)]
    return choices.find_naming(cases, all(len(form.choices) == 1 for _, form in chosen))


def _chat(record: Record, form: Form) -> list[Message]:
    assert form.chat is not None
    messages = to_document(record, form.chat, may_be_json=True) or []
    if isinstance(messages, str):
        raise DataError(
            f"{record.where}: {form.chat!r} is text, which does not show where the answer is; {forms.FORMS}; "
            "correct it, or leave out --sft to train on whole texts"
        )
    if messages and form.answers:
        return [*messages, *_turns(record, record.field(form.answers[0]), "assistant")]
    return messages


def _turns(record: Record, value: Any, role: str) -> list[Message]:
    value = found if record.from_csv and is_chat(found := parsed(value)) else value
    if is_chat(value) or is_chat([value]):
        return to_messages(record.where, value if isinstance(value, list) else [value])
    return [{"role": role, "content": "" if names.is_empty(value) else as_text(value)}]


def _as_context(messages: list[Message]) -> list[Message]:
    return [message | {OFF: True} if message["role"] == "assistant" else message for message in messages]


def _pair(record: Record, form: Form, naming: choices.Naming, tally: Tally) -> list[Message]:
    _check_spelling(record, form)
    filled, prompt, parts = record.filled(), list[Message](), list[str]()
    for name in form.prompts:
        if name not in filled:
            continue
        if is_chat(value := parsed(filled[name]) if record.from_csv else filled[name]):
            prompt += to_messages(record.where, value)
        else:
            parts.append(_passage(filled[name]))
    parts = _without_repeats(parts, [message["content"] for message in prompt])
    answer = _answer(record, form, tally)
    if form.choices:
        parts.append(choices.listed(options := _choices(record, form)))
        answer = choices.answer_line(record.where, options, answer, naming)
    if parts and prompt and prompt[-1]["role"] == "user":
        prompt[-1] = prompt[-1] | {"content": "\n\n".join([prompt[-1]["content"], *parts])}
    elif parts:
        prompt.append({"role": "user", "content": "\n\n".join(parts)})
    prompt = [*_history(record, form), *prompt] if prompt else []
    turns = _calls(record, form, answer) or _turns(record, answer, "assistant")
    if turns[0]["role"] != "assistant" and any(turn["role"] == "user" for turn in turns):
        return turns  # The answer repeats the whole conversation, as `chosen` often does.
    for name in form.answers[1:]:
        if (result := as_text(filled[name])) not in turns[-1]["content"]:
            turns[-1]["content"] += f"\n\n{result}"
    if form.reasoning in filled and (reasoning := as_text(filled[form.reasoning])) not in turns[0]["content"]:
        turns[0][REASONING] = reasoning
    return _as_context(prompt) + turns


def _passage(value: Any) -> str:
    is_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return "\n\n".join(value) if is_texts else as_text(value)


def _without_repeats(parts: list[str], said: list[str]) -> list[str]:
    """A `prompt` often holds the record's other fields already."""
    parts = list(dict.fromkeys(parts))

    def repeats(part: str) -> bool:
        others = (other for other in (*parts, *said) if other is not part)
        return any(part == other or (len(part) >= _LEAST_REPEAT and part in other) for other in others)

    return [part for part in parts if not repeats(part)]


def _answer(record: Record, form: Form, tally: Tally) -> Any:
    """Sets for reading comprehension list each annotator's answer, with its place in the passage."""
    name = form.answers[0]
    value = record.field(name)
    if not name.startswith(("answer", "targets")) or set(form.companions) & set(names.TOOLS):
        return value
    found = parsed(value) if record.from_csv else value
    if form.choices and isinstance(found, list):  # all of them are right
        return found
    for _ in range(3):
        if isinstance(found, dict) and (len(found) == 1 or found.keys() & _ABOUT_AN_ANSWER):
            found = next((found[key] for key in ("text", "spans", "value") if key in found), found)
        elif isinstance(found, list) and not is_chat(found):
            if name == "answer" and len(found) > 1 and not all(isinstance(item, str) for item in found):
                return value  # The list is the answer.
            if len({as_text(item.get("text") if isinstance(item, dict) else item) for item in found}) > 1:
                tally.note("kept", "only the first of several answers is trained on", record.where)
            found = found[0] if found else None
    return value if isinstance(found, dict) else found


def _calls(record: Record, form: Form, answer: Any) -> list[Message]:
    """Where there are tools, an answer may be a list of calls."""
    if set(form.companions) & set(names.TOOLS) and isinstance(calls := parsed(answer), (list, dict)) and calls:
        with suppress(ValueError):
            return to_messages(record.where, [{"role": "assistant", "tool_calls": calls}])
    return []


def _history(record: Record, form: Form) -> list[Message]:
    """Alpaca's earlier turns: pairs of a question and its answer."""
    name = next((name for name in form.companions if name in names.HISTORY), "")
    if not is_chat(history := parsed(record.filled().get(name, []))):
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise DataError(f"{record.where}: {name!r} is {history!r:.60}; make it a list of [question, answer]")
        roles = ("user", "assistant")
        history = [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
    return to_messages(record.where, history)
