"""One record of a data file."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fusewright.data.names import fold, is_empty
from fusewright.runtime.errors import DataError


class Record(NamedTuple):
    where: str  # "FILE, line 3" or "FILE, row 3"
    fields: dict[str, Any]
    from_csv: bool = False  # Then every value is a string, and the names are whatever the first row held.
    rest: Iterator[str] | None = None  # In a plain text file, the blocks that follow the start held in "text".

    def filled(self) -> dict[str, Any]:
        """The fields that hold anything, by their folded names."""
        return {fold(name): value for name, value in self.fields.items() if not is_empty(value)}

    def is_blank(self) -> bool:
        return all(map(is_empty, self.fields.values()))

    def field(self, column: str) -> Any:
        fields = self.fields
        found = [column] if column in fields else [name for name in fields if fold(name) == fold(column)]
        if len(found) != 1:
            raise DataError(
                f"{self.where}: this record has [{list_columns([self])}], so "
                f"{'several fields' if found else 'no field'} named {column!r}; "
                "give each record exactly one, null to skip it, or choose another with --column"
            )
        return fields[found[0]]


def list_names(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in names[:30]) + (", ..." if len(names) > 30 else "")


def list_columns(records: Sequence[Record]) -> str:
    return list_names(list(dict.fromkeys(name for record in records for name in record.fields)))
