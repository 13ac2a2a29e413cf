"""Spans of tokens arranged in rows."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator

from fusewright.data.layout import Layout
from fusewright.data.split import Span

OPEN_ROWS = 512


def pack(spans: Iterable[Span], layout: Layout) -> Iterator[list[Span]]:
    if not layout.pack:
        return (row for span in spans for row in _fill([span], layout.tokens))
    return (_best_fit if layout.sft else _fill)(spans, layout.tokens)


def _fill(spans: Iterable[Span], length: int) -> Iterator[list[Span]]:
    """Every row but the last is full: a span that does not fit goes on in the next."""
    row, free = [], length
    for start, left, prompt in spans:
        while left:
            taken = min(left, free)
            row.append(Span(start, taken, prompt))
            start, left, free = start + taken, left - taken, free - taken
            if not free:
                yield row
                row, free = [], length
    if row:
        yield row


def _best_fit(spans: Iterable[Span], length: int) -> Iterator[list[Span]]:
    """Each span goes whole into the fullest row that has room. When too many rows are open, the fullest is closed."""
    rows: list[tuple[int, list[Span]]] = []  # Sorted by their room.
    for span in spans:
        index = bisect_left(rows, (span.length,))
        free, row = rows.pop(index) if index < len(rows) else (length, [])
        row.append(span)
        insort(rows, (free - span.length, row))
        if len(rows) > OPEN_ROWS:
            yield rows.pop(0)[1]
    yield from (row for _, row in rows)
