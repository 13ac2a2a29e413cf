"""Rows on disk. `NAME.pieces` holds each piece's start and length in `tokens`, `NAME.rows` each row's first piece."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.data.split import Span
from fusewright.data.spool import PROMPT, TOKEN

IGNORE = -100
INDEX = np.dtype("<i8")


def write_rows(folder: Path, name: str, rows: Iterable[list[Span]]) -> dict[str, int]:
    counts = Counter(rows=0, pieces=0, tokens=0, labels=0, lone=0)
    with (folder / f"{name}.pieces").open("wb") as pieces, (folder / f"{name}.rows").open("wb") as starts:
        starts.write(np.array(0, INDEX).tobytes())
        for row in rows:
            tokens = sum(span.length for span in row)
            if not (labels := tokens - sum(1 + span.prompt for span in row)):  # Its mean loss would be 0 / 0.
                counts["lone"] += tokens
                continue
            counts.update(rows=1, pieces=len(row), tokens=tokens, labels=labels)
            pieces.write(np.array([span[:2] for span in row], INDEX).tobytes())
            starts.write(np.array(counts["pieces"], INDEX).tobytes())
    return dict(counts)


class Rows:
    """A map-style dataset. Each item holds `input_ids`, `position_ids` and unshifted `labels`.

    Positions restart at each document and each row, and no token is predicted across either boundary.
    """

    def __init__(self, folder: Path, name: str, count: int, length: int, padding: int) -> None:
        self._folder, self._name, self._count, self._length, self._padding = folder, name, count, length, padding

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        index = range(self._count)[index]
        tokens, pieces, starts = self._maps
        ids, labels = np.full(self._length, self._padding, np.int64), np.full(self._length, IGNORE, np.int64)
        positions, at = np.empty(self._length, np.int64), 0
        for start, length in pieces[starts[index] : starts[index + 1]].tolist():
            stored, end = tokens[start : start + length].astype(np.int64), at + length
            ids[at:end], positions[at:end] = stored & (PROMPT - 1), np.arange(length)
            labels[at + 1 : end] = np.where(stored < PROMPT, stored, IGNORE)[1:]
            at = end
        positions[at:] = np.arange(self._length - at)
        return {"input_ids": ids, "position_ids": positions, "labels": labels}

    def length(self, index: int) -> int:
        """The tokens of a row that come before its padding."""
        index, (_, pieces, starts) = range(self._count)[index], self._maps
        return int(pieces[starts[index] : starts[index + 1], 1].sum())

    def __getstate__(self) -> dict[str, Any]:
        """A pickled map would be a copy of the whole file."""
        return {name: value for name, value in vars(self).items() if name != "_maps"}

    @cached_property
    def _maps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        pieces, starts = (np.memmap(self._folder / f"{self._name}.{part}", INDEX, "r") for part in ("pieces", "rows"))
        return np.asarray(np.memmap(self._folder / "tokens", TOKEN, "r")), pieces.reshape(-1, 2), starts
