"""Tokens written to disk in the order they are read, and a table of the documents they make."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

TOKEN = np.dtype("<u4")
PROMPT = 1 << 31  # Set in a stored token that is not trained on.
DOCUMENT = np.dtype([("length", "<i8"), ("labels", "<i8"), ("digest", "<i8")])
CHUNK = 1 << 14  # Documents looked at together.


class Spool:
    def __init__(self, tokens: IO[bytes], documents: IO[bytes], marker_ids: set[int]) -> None:
        self._marker_ids, self.markers_seen = marker_ids, set[int]()
        self._tokens, self._documents = tokens, documents
        self.tokens = self.documents = 0
        self._begin()

    def _begin(self) -> None:
        self._length, self._prompt, self._digest = 0, 0, hashlib.blake2b(digest_size=8)

    def extend(self, ids: list[int], trained: np.ndarray | None = None) -> None:
        stored = np.array(ids, TOKEN)
        self.markers_seen.update(self._marker_ids.intersection(ids))
        if trained is not None:
            stored[~trained] |= PROMPT
            self._prompt += int((~trained[1:]).sum())
        data = stored.tobytes()
        self._tokens.write(data)
        self._digest.update(data)
        self._length += len(stored)

    def end_document(self) -> None:
        digest = int.from_bytes(self._digest.digest(), "little", signed=True)
        self._documents.write(np.array((self._length, self._length - 1 - self._prompt, digest), DOCUMENT).tobytes())
        self.tokens, self.documents = self.tokens + self._length, self.documents + 1
        self._begin()


def document_chunks(path: Path) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        while data := file.read(CHUNK * DOCUMENT.itemsize):
            yield np.frombuffer(data, DOCUMENT)
