"""Which column holds the text."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fusewright.data.chat import is_chat

if TYPE_CHECKING:
    from fusewright.data.records import Record

CHAT_COLUMNS = ("messages", "conversations")
CONVENTIONAL = ("text", "content", *CHAT_COLUMNS)
NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*(e[-+]?\d+)?\s*", re.IGNORECASE)


def fold(name: str) -> str:
    return name.strip().casefold()


def is_empty(value: Any) -> bool:
    """NaN counts, because pandas writes it for a missing text."""
    return not value.strip() if isinstance(value, str) else value is None or value == [] or value != value


def list_columns(records: Sequence["Record"]) -> str:
    names = list(dict.fromkeys(name for record in records for name in record.fields))
    return ", ".join(f"{name!r:.40}" for name in names[:30]) + (", ..." if len(names) > 30 else "")


def choose_column(records: Sequence["Record"], column: str | None) -> str:
    folded = {fold(name): name for record in records for name in record.fields}
    where, from_csv = records[0].where, records[0].from_csv
    remedy = f"the columns are {list_columns(records)}; choose one with --column"
    if from_csv:
        remedy += ", or start the file with a header row if these are not column names"
    if column is not None:
        if fold(column) not in folded:
            raise ValueError(f"{where}: no column {column!r}; {remedy}")
        return column
    filled = {fold(name) for record in records for name, value in record.fields.items() if not is_empty(value)}
    if conventional := [name for name in CONVENTIONAL if name in folded]:
        return next((name for name in conventional if name in filled), conventional[0])
    textual = {fold(name) for r in records for name, value in r.fields.items() if _is_text(value, from_csv)}
    if len(textual) != 1:
        raise ValueError(f"{where}: {'several columns hold' if textual else 'no column holds'} text; {remedy}")
    # Only a name above a column of numbers shows that the first row is a header, and not a text that would be lost.
    if from_csv and (filled == textual or any(NUMBER.fullmatch(name) for name in filled - textual)):
        raise ValueError(f"{where}: the row above may be data, not a header; {remedy}")
    return folded[textual.pop()]


def _is_text(value: Any, from_csv: bool) -> bool:
    if isinstance(value, str):
        return not is_empty(value) and not (from_csv and NUMBER.fullmatch(value))
    return is_chat(value)
