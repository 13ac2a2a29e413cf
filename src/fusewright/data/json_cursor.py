"""JSON values taken one by one from text that arrives in blocks, with line numbers, which `json.load` lacks."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fusewright.data.files import lead

MARGIN = 16  # A number, a word or an escape that ends this near the end of a block may go on in the next.


class TooLong(Exception):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"an object repeats the key {max(keys, key=keys.count)!r}")
    return fields


DECODER = json.JSONDecoder(object_pairs_hook=_object)


class Cursor:
    def __init__(self, path: Path, blocks: Iterator[str], line: int = 1) -> None:
        self.path, self.line, self._blocks = path, line, blocks
        self._text, self._at, self._column = "", 0, 0  # The column is that of the text's first character.

    def skip(self, gap: re.Pattern[str]) -> str:
        """Moves past the gap, and gives the character that follows, or "" at the end."""
        while True:
            self._move(gap.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def step(self) -> None:
        self._move(self._at + 1)

    def value(self, limit: int | None = None) -> tuple[Any, str]:
        """The value at the cursor, and its text. `TooLong` leaves the cursor where it was."""
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos + MARGIN > len(self._text)
                if unfinished and limit and len(self._text) - self._at > limit:
                    raise TooLong from None
                if unfinished and self._read():
                    continue
                column = error.colno + (self._column if error.lineno == 1 else 0)
                raise self.error(f"{error.msg}: column {column}", error.pos) from error
            except (ValueError, RecursionError) as error:
                raise self.error(str(error)) from error
            if end + MARGIN <= len(self._text) or not self._read():
                text = self._text[self._at : end]
                self._move(end)
                return value, text

    def error(self, cause: str, position: int = 0) -> ValueError:
        at = self.line + self._text.count("\n", self._at, position)
        within = f" in the value that starts on line {self.line}" if at != self.line else ""
        return ValueError(f"{self.path}, line {at}: invalid JSON ({cause}){within}; repair or remove it")

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self) -> bool:
        """At least doubles what is unread, so that a long value is parsed only a few times."""
        if not (more := lead(self._blocks, len(self._text) - self._at + 1)):
            return False
        newline = self._text.rfind("\n", 0, self._at)
        self._column = self._at - newline - 1 + (self._column if newline < 0 else 0)
        self._text, self._at = self._text[self._at :] + more, 0
        return True
