"""Where the documents of a packed batch begin, from any of the ways in which transformers says so."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.packing import check_bounds
from fusewright.ops.split import Pieces
from fusewright.runtime.device import is_capturing

KEYWORD = "fusewright_documents"
"""`Documents` travel in the model's own `**kwargs`, which a checkpoint keeps for its second run."""
BOUNDS_KEYWORDS = ("cu_seq_lens_q", "cu_seqlens")
INDEX_KEYWORD = "seq_idx"


class Documents(NamedTuple):
    """Exactly one of `bounds` and `starts` is given. A row's first document continues whatever a cache holds."""

    rows: int
    tokens: int
    bounds: Tensor | None = None
    """`cu_seqlens` of the rows laid end to end."""
    starts: Tensor | None = None
    """`[rows, tokens]`, True where a document follows another. It serves where they are many, or uncounted."""
    pieces: Pieces | None = None
    """If the rows are split over ranks."""

    def numbers(self) -> Tensor:
        """int32 `[rows, tokens]`: each token's document, counted from 0 in its row."""
        starts = self.starts
        if starts is None:
            assert self.bounds is not None
            places = torch.arange(self.rows * self.tokens, device=self.bounds.device, dtype=self.bounds.dtype)
            sequences = torch.searchsorted(self.bounds, places, right=True).view(self.rows, self.tokens)
            starts = starts_of(sequences)
        return starts.cumsum(1, dtype=torch.int32)

    def sequence_at(self, column: int, bounds: Tensor) -> Tensor:
        """For each row, the sequence of `bounds` that holds its token in this column."""
        places = torch.arange(self.rows, device=bounds.device, dtype=bounds.dtype) * self.tokens + column
        return (torch.searchsorted(bounds, places, right=True) - 1).clamp(0, bounds.shape[0] - 2)


def starts_of(numbers: Tensor) -> Tensor:
    """The reverse of `Documents.numbers`."""
    return F.pad(numbers[:, 1:] != numbers[:, :-1], (1, 0))


def _from_starts(later: Tensor, rows: int) -> Documents | None:
    """`later` covers each row from its second token on. None if no row holds two documents."""
    later, tokens = later.expand(rows, -1), later.shape[1] + 1
    if torch.compiler.is_compiling() or later.is_meta or is_capturing(later):
        return Documents(rows, tokens, starts=F.pad(later, (1, 0)))
    marks = F.pad(F.pad(later, (1, 0), value=True).flatten(), (0, 1), value=True)
    bounds = marks.nonzero()[:, 0]  # waits for the device, since the count of documents is a shape
    # Very many, as when padding repeats position 0. Each would cost a chunk.
    if bounds.shape[0] > rows + 32 + rows * tokens // 32:
        return Documents(rows, tokens, starts=F.pad(later, (1, 0)))
    return Documents(rows, tokens, bounds.int()) if bounds.shape[0] > rows + 1 else None


def from_keywords(kwargs: dict[str, Any], rows: int, tokens: int) -> Documents | None:
    if tokens < 2 or rows < 1:
        return None
    for name in BOUNDS_KEYWORDS:
        if (bounds := kwargs.get(name)) is None:
            continue
        if not isinstance(bounds, Tensor) or bounds.dim() != 1 or bounds.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} is {_describe(bounds)}; pass the boundaries as int32 or int64 [documents + 1]")
        check_bounds(bounds, rows * tokens)
        # No document runs on into the next row, and no token is left out.
        edges = torch.arange(rows + 1, device=bounds.device, dtype=bounds.dtype) * tokens
        return Documents(rows, tokens, torch.cat([bounds, edges]).sort().values)
    if (index := kwargs.get(INDEX_KEYWORD)) is None:
        return None
    if not _covers(index, rows, tokens):
        raise ValueError(f"{INDEX_KEYWORD} is {_describe(index)}; it must be a tensor of shape ({rows}, {tokens})")
    return _from_starts(index[:, 1:] != index[:, :-1], rows)


def from_positions(positions: Any, mask: Any, rows: int, tokens: int) -> Documents | None:
    """A document begins where the position is the row's lowest again. Other positions may repeat within one, as over
    an image, or come out of order. Without a mask, transformers takes any fall for a beginning, and so does this.
    Padding has made-up positions, which are passed over."""
    falls_count = mask is None
    if isinstance(positions, Tensor) and positions.dim() == 3:
        # The first of four axes is the text's own. An image's three are all at their lowest only where a text begins.
        positions, falls_count = (positions.amax(0), False) if len(positions) == 3 else (positions[0], falls_count)
    if tokens < 2 or rows < 1 or not _covers(positions, rows, tokens):
        return None
    if not _covers(mask, rows, tokens):
        restarts = _at_lowest(positions, positions, positions)
        return _from_starts(restarts | (positions[:, 1:] < positions[:, :-1]) if falls_count else restarts, rows)
    positions, real = positions.expand(rows, -1), mask.to(positions.device).expand(rows, -1) != 0
    restarts = _at_lowest(positions, positions.where(real, positions.max()), positions.where(real, positions.min()))
    return _from_starts(restarts & real[:, 1:] & (real.cumsum(1)[:, :-1] > 0), rows)


def _at_lowest(positions: Tensor, lows: Tensor, highs: Tensor) -> Tensor:
    """Positions that are all equal mark nothing."""
    lowest = lows.amin(1, keepdim=True)
    return (positions[:, 1:] == lowest) & (highs.amax(1, keepdim=True) > lowest)


def _covers(value: Any, rows: int, tokens: int) -> bool:
    if not isinstance(value, Tensor) or value.dim() != 2:
        return False
    return value.shape[1] == tokens and (value.shape[0] == 1 or value.shape[0] == rows)


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
