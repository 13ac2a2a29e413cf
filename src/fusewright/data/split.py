"""Which tokens are held out for evaluation. Documents are drawn by a hash of their tokens, so copies stay on one side.

If they are too long to draw whole, the end of the data is held out, and repeated text can then be on both sides. With
`--sft`, fewer than 20 different records give no held-out data.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fusewright.data.layout import Layout
from fusewright.data.spool import document_chunks

MOST_HELD_OUT = 1 << 18  # Tokens. More would make evaluation slower, and hardly more exact.
FEWEST_EXAMPLES = 20  # With fewer, each is needed for teaching.


class Span(NamedTuple):
    start: int
    length: int
    prompt: int = 0  # The tokens after the first that are not trained on.


class Split:
    """Of text it holds out at least one row, or a tenth of the tokens if that is less.

    Documents too long or too often repeated to draw whole give way to the end of the data, so repeated text can then be
    on both sides. With `sft` it holds out at least one record, or none if fewer than `FEWEST_EXAMPLES` differ.
    """

    def __init__(self, table: Path, documents: int, tokens: int, layout: Layout) -> None:
        self._table, self._digests, self._tail = table, set[int](), tokens
        if not layout.held_out:
            return
        least = 0 if layout.sft else min(layout.tokens, tokens // 10)
        budget = max(min(int(layout.held_out * tokens), MOST_HELD_OUT), least)
        sizes, left = self._draw(1000 + 4 * budget * documents // tokens), budget
        if layout.sft and len(sizes) < FEWEST_EXAMPLES:
            return
        for digest, size in sizes.items():
            if size <= left:
                self._digests.add(digest)
                left -= size
        if layout.sft:
            self._digests = self._digests or {min(sizes, key=sizes.__getitem__)}
        elif 2 * left > budget:  # The documents are too long to hold out whole.
            self._digests, self._tail = set(), tokens - (budget if budget > 1 else 0)

    def _draw(self, count: int) -> dict[int, int]:
        """The `count` lowest digests in order, each with the tokens of all its copies."""
        digests, sizes = np.empty(0, np.int64), np.empty(0, np.int64)
        for chunk in document_chunks(self._table):
            digests, groups = np.unique(np.concatenate([digests, chunk["digest"]]), return_inverse=True)
            digests, sizes = digests[:count], np.bincount(groups, np.concatenate([sizes, chunk["length"]]))[:count]
        return dict(zip(digests.tolist(), map(int, sizes), strict=True))

    def spans(self, held_out: bool) -> Iterator[Span]:
        """One side's documents, or parts of them."""
        start = 0
        for chunk in document_chunks(self._table):
            for length, labels, digest in chunk.tolist():
                kept = 0 if digest in self._digests else min(max(self._tail - start, 0), length)
                span = Span(start + kept, length - kept) if held_out else Span(start, kept)
                if span.length:
                    yield span._replace(prompt=length - 1 - labels)
                start += length
