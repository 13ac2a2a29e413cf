"""The records of a JSON document of any size: a list of them, an object around such a list, or columns."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import json_stream

from fusewright.data import limits, names
from fusewright.data.chat import is_chat
from fusewright.data.json_values import invalid, unique
from fusewright.runtime.errors import DataError

Placed = tuple[int, Any]
"""A value with the line it starts on."""
_LISTS_OF_TEXTS = frozenset("data texts documents docs examples samples items lines sentences paragraphs".split())
_LISTS_OF_RECORDS = frozenset("data records rows examples samples items".split())
_SHARED = frozenset({*names.SYSTEM, *names.TOOLS, "instruction", "instructions"})
"""Beside a list of records, these belong to each of them."""
_THREADS = frozenset("parent_id conversation_id message_tree_id thread_id chat_id session_id dialogue_id".split())
"""Messages that have one of these are the rows of many conversations, as in OpenAssistant."""
_END = object()


class _Feed:
    """Gives the parser at most a line at a time, so that the line of each value is known."""

    def __init__(self, path: Path, blocks: Iterable[str]) -> None:
        self.path, self._blocks, self._block, self._at = path, iter(blocks), "", 0
        self.line, self.began, self.taken, self._ended = 1, 1, 0, False
        self.failure: ValueError | None = None
        """The parser would bury it in an error of its own."""

    def read(self, size: int) -> str:
        if not size:
            return ""
        try:
            while (piece := self._piece(size)) == "":
                pass
            if self.taken > limits.LONGEST_RECORD:
                raise limits.too_long(f"{self.path}, line {self.began}")
        except ValueError as error:
            self.failure = error
            raise
        return piece or ""

    def _piece(self, size: int) -> str | None:
        if self._at == len(self._block):
            if (block := next(self._blocks, None)) is None:
                return None
            self._block, self._at = block, 0
        end = self._block.find("\n", self._at, self._at + size) + 1 or self._at + size
        piece, self._at = self._block[self._at : end], min(end, len(self._block))
        if self._ended:
            self.line, piece = self.line + 1, piece.removeprefix("\ufeff")  # Joined files keep their marks.
        self._ended = piece.endswith("\n")
        self.taken += 0 if piece.isspace() else len(piece)
        return piece

    def seekable(self) -> bool:
        return False

    def begin(self) -> int:
        """A record or one of its parts."""
        self.began, self.taken = self.line, 0
        return self.line


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _whole(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return unique((key, _whole(item)) for key, item in value.items())
    return [_whole(item) for item in value] if _is_list(value) else value


class _Member(NamedTuple):
    """Of the outermost object. What it is for shows only at that object's end, so it waits in a temporary file."""

    line: int
    kind: type | None
    """list, dict, or None for a single value."""
    start: int
    end: int
    length: int


class _Object:
    def __init__(self, feed: _Feed, streamed: Any, file: IO[bytes]) -> None:
        self.path, self.line, self._file = feed.path, feed.line, file
        file.seek(0)
        self.members = unique((key, self._stored(feed, value)) for key, value in streamed.items())

    def _stored(self, feed: _Feed, value: Any) -> _Member:
        kind = dict if isinstance(value, Mapping) else list if _is_list(value) else None
        line, start, count = feed.line, self._file.tell(), 0
        for key, item in value.items() if kind is dict else enumerate(value if kind else [value]):
            self._file.write(json.dumps([feed.begin(), key, _whole(item)], ensure_ascii=False).encode() + b"\n")
            count += 1
        return _Member(line, kind, start, self._file.tell(), count)

    def items(self, key: str) -> Iterator[tuple[int, Any, Any]]:
        at, end = self.members[key].start, self.members[key].end
        while at < end:
            self._file.seek(at)
            at += len(entry := self._file.readline())
            yield json.loads(entry)

    def first(self, key: str) -> Any:
        return next(self.items(key), [None])[-1]

    def value(self, key: str) -> Any:
        member = self.members[key]
        if member.kind is dict:
            return unique(item[1:] for item in self.items(key))
        return [item[2] for item in self.items(key)] if member.kind else self.first(key)

    def record(self, keys: Iterable[str]) -> dict[str, Any]:
        keys = list(keys)
        if sum(self.members[key].end - self.members[key].start for key in keys) > 4 * limits.LONGEST_RECORD:
            raise limits.too_long(f"{self.path}, line {self.line}")
        return {key: self.value(key) for key in keys}

    def records(self) -> Iterator[Placed]:
        """If it is the file's only value."""
        members = self.members
        lists = [key for key, member in members.items() if member.kind is list and not is_chat([self.first(key)])]
        lists = [key for key in lists if names.fold(key) not in (*names.TOOLS, *names.HISTORY, *names.CHOICES)]
        holders = set(lists) | {key for key, member in members.items() if member.kind is dict}
        others = [key for key in members if key not in holders]
        if any(names.fold(key) in (*names.TEXTS, *names.ANSWERS) and self.first(key) is not None for key in others):
            for key in lists:
                if names.fold(key) in _LISTS_OF_RECORDS and isinstance(self.first(key), (dict, list, str)):
                    raise DataError(
                        f"{self.path}, line {members[key].line}: this may be one record, or a wrapper around the "
                        f"records in {key!r}; save that list on its own, or put the one record in a list"
                    )
            yield self.line, self.record(members)
            return
        tables = [key for key in lists if isinstance(self.first(key), (dict, list))]
        if members and not others and len(tables) in (0, len(lists)) and self._are_columns(bool(tables)):
            for row in zip(*map(self.items, members), strict=True):
                yield row[0][0], {key: item[2] for key, item in zip(members, row, strict=True)}
            return
        tables = tables or [key for key in lists if names.fold(key) in (*_LISTS_OF_TEXTS, *names.TEXTS)]
        if len(tables) > 1:
            raise DataError(
                f"{self.path}, line {members[tables[1]].line}: several lists of records, {tables!s:.200}; "
                "save the one to use on its own"
            )
        if tables:
            shared = self.record(key for key in members if names.fold(key) in _SHARED and key != tables[0])
            for line, _, item in self.items(tables[0]):
                yield line, shared | item if isinstance(item, dict) else item
        elif len(members) > 1 and not others and not lists and not names.KNOWN.intersection(map(names.fold, members)):
            yield from ((member.line, self.record([key])[key]) for key, member in members.items())  # named by ids
        else:
            yield self.line, self.record(members)

    def _are_columns(self, nested: bool) -> bool:
        """`{"text": ["a", "b"]}`, or pandas' `{"text": {"0": "a", "1": "b"}}`."""
        if nested and not all(names.fold(key) in names.KNOWN for key in self.members):
            return False
        if len({member.length for member in self.members.values()}) > 1:
            return False
        rows = ({str(item[1]) for item in row} for row in zip(*map(self.items, self.members), strict=True))
        return all(len(row) == 1 and row.pop().isdigit() for row in rows)


def _listed(feed: _Feed, streamed: Any) -> Iterator[Placed]:
    start, items = feed.line, iter(streamed)
    for number, item in enumerate(items):
        line, value = feed.begin(), _whole(item)
        if not number and is_chat([value]) and not _THREADS.intersection(value):
            yield start, [value, *map(_whole, items)]
            return
        yield line, value


def _tokens(feed: _Feed) -> Iterator[tuple[int, Any]]:
    """The parser would pass over a missing comma, which is how an unescaped quote may look."""
    depth, ended = 0, False
    for kind, token in json_stream.loader.default_tokenizer(feed, correct_cursor=False):
        sign = token if kind == json_stream.tokenizer.TokenType.OPERATOR else None
        if ended and depth and sign in (None, "[", "{"):
            raise DataError("Expecting ',' delimiter")
        depth += (sign in ("[", "{")) - (sign in ("]", "}"))
        ended = sign in (None, "]", "}")
        yield kind, token


def _records(feed: _Feed, file: IO[bytes], lines: bool) -> Iterator[Placed]:
    values = json_stream.load_many(feed, tokenizer=_tokens)
    value = next(values, _END)
    if isinstance(value, Mapping):
        first = _Object(feed, value, file)
        if (value := next(values, _END)) is _END and (not lines or "data" in first.members):
            yield from first.records()
        else:
            yield first.line, first.record(first.members)
    while value is not _END:
        yield from _listed(feed, value) if _is_list(value) else [(feed.begin(), _whole(value))]
        value = next(values, _END)


def records_of(path: Path, blocks: Iterable[str], lines: bool) -> Iterator[Placed]:
    feed = _Feed(path, blocks)
    with tempfile.SpooledTemporaryFile(1 << 20) as file:
        try:
            yield from _records(feed, file, lines)
        except (ValueError, OSError, RecursionError) as error:
            if feed.failure or str(error).startswith(f"{path}, line") or getattr(error, "errno", None):
                raise feed.failure or error from None
            within = f", in the value that starts on line {feed.began}" if feed.began != feed.line else ""
            raise invalid(path, feed.line, str(error).partition(" at index")[0] + within) from error
