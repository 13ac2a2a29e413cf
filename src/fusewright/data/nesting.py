"""Public sets that nest their questions or their turns, as the flat records that most have."""

from collections.abc import Iterator
from typing import Any

from fusewright.data import names
from fusewright.data.json_values import parsed
from fusewright.data.record import Record


def flat_records(record: Record) -> Iterator[Record]:
    fields = record.fields
    for nest in ("paragraphs", "qas"):  # SQuAD has its questions in paragraphs, and those in an article.
        if isinstance(inner := fields.get(nest), list) and inner and all(isinstance(x, dict) for x in inner):
            outer = {name: value for name, value in fields.items() if name != nest}
            for part in inner:
                yield from flat_records(record._replace(fields=outer | part))
            return
    if isinstance(asked := parsed(fields.get("question")), dict) and "stem" in asked:  # ARC's own files
        fields = fields | {"question" if key == "stem" else key: value for key, value in asked.items()}
    for name in (*names.ALWAYS_CHATS, "conversation", "data"):
        if name in fields and (turns := _turns(parsed(fields[name]))) and not _has_answer(fields):
            fields = fields | {name: turns}
    yield record._replace(fields=fields)


def _has_answer(fields: dict[str, Any]) -> bool:
    """Then a list of texts is something to answer about."""
    return any(names.fold(name) in names.ANSWERS for name in fields)


def _turns(value: Any) -> list[dict[str, Any]]:
    """UltraChat and LIMA list what is said in turn, and Capybara each exchange."""
    if not isinstance(value, list):
        return []
    if all(isinstance(pair, dict) and pair.keys() == {"input", "output"} for pair in value):
        value = [pair[key] for pair in value for key in ("input", "output")]
    if not all(isinstance(text, str) for text in value):
        return []
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(value)]
