"""How large one record may be."""

from fusewright.runtime.errors import DataError

LONGEST_RECORD = 1 << 26
"""In characters. Without a limit, an unclosed quote would pull the rest of a file into memory."""
MOST_SEARCHES = 1000
"""The texts of a record that are looked for inside its prompt. Each costs a pass over it. More count as not found."""


def too_long(where: str) -> DataError:
    return DataError(
        f"{where}: this record has more than {LONGEST_RECORD:,} characters, or an unclosed quote; "
        "split it, or save a long text as a plain text file, which may have any size"
    )
