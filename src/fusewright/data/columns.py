"""Which column holds the text."""

import re
from collections import Counter
from collections.abc import Sequence

from fusewright.data import forms, names
from fusewright.data.chat import is_chat
from fusewright.data.names import fold
from fusewright.data.record import Record, list_columns
from fusewright.data.switches import setting
from fusewright.data.unread import strings_in
from fusewright.runtime.errors import DataError

_SFT = ", or pass --sft to `train` to learn the answers"
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*(e[-+]?\d+)?\s*", re.IGNORECASE)


def choose_column(records: Sequence[Record], column: str | None) -> str:
    """`column`; or the first of `names.TEXTS` that holds anything; or the only one with more than ids, links or titles.

    In CSV that last rule takes a named column of numbers or ids beside it, as nothing else shows that the first row is
    a header. Case and surrounding spaces in names do not matter.
    """
    folded = {fold(name): name for record in records for name in record.fields}
    where, from_csv = records[0].where, records[0].from_csv
    remedy = f"the columns are {list_columns(records)}; choose one with --column"
    if from_csv:
        remedy += ", or start the file with a header row if these are not column names"
    if column is not None:
        if fold(column) not in folded:
            raise DataError(f"{where}: no column {column!r}; {remedy}")
        return column
    values = [item for record in records for item in record.filled().items()]
    filled = {name for name, _ in values}
    if conventional := [name for name in names.TEXTS if name in folded]:
        return next((name for name in conventional if name in filled), conventional[0])
    if len(filled.intersection(names.PREFERENCES)) > 1:
        raise DataError(f"{where}: {forms.PREFERENCES}; {remedy}")
    sizes = Counter[str]()
    for name, value in values:
        sizes[name] += 0 if names.is_about_the_record(name) else _text_in(value, from_csv)
    whole = {name for name, value in values if sizes[name] and (isinstance(value, str) or is_chat(value))}
    # A little text in a list or an object annotates the document. More may be the document.
    longest = max((sizes[name] for name in whole), default=0)
    textual = whole | {name for name, size in sizes.items() if 2 * size > longest}
    if len(textual) > 1:
        pairs = _SFT * bool(textual.intersection(names.ANSWERS))
        raise DataError(f"{where}: several columns hold text; {remedy}{pairs}")
    if whole.intersection(names.PROMPTS) and (answers := filled.intersection(names.ALWAYS_ANSWERS)):
        raise DataError(f"{where}: {min(answers)!r} would be left out; {remedy}{_SFT}")
    if all(names.is_a_heading(folded[name]) for name in whole):
        raise DataError(f"{where}: no column holds whole texts, and not only ids, links or titles; {remedy}")
    # Only a name above numbers or ids shows that the first row is a header, and not a text that would be lost.
    if from_csv and (filled == whole or not all(_is_a_name(folded[name]) for name in filled - whole)):
        raise DataError(f"{where}: the row above may be data, not a header; {remedy}")
    return folded[whole.pop()]


def _text_in(value: object, from_csv: bool) -> int:
    """The characters that are more than numbers, flags, ids and links."""
    texts = (text for text in strings_in(value) if not names.is_address(text))
    return sum(len(text) for text in texts if not from_csv or setting(text) is None)


def _is_a_name(cell: str) -> bool:
    return not _NUMBER.fullmatch(cell) and (cell.isidentifier() or not names.is_address(cell))
