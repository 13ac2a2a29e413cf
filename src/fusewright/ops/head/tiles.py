"""The loop over tiles of logits, for `linear_log_probs` and per-token `linear_cross_entropy` on every backend.

It splits each token's classes into a few picked ones and the rest. It returns the picked logits as they are, and a
summary of the rest, from which `distribution.py` has everything else.

The forward pass folds each tile into the summary. The backward pass makes the tile again, and turns it into its
gradient for any upstream gradient of each token. Since the summary is known by then, a tile need not hold whole rows.
So it holds many tokens instead, and usually finishes its part of the weight's gradient in one product.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.common import compute_dtype
from fusewright.ops.head.checks import SECOND_DERIVATIVE, refuse_transforms
from fusewright.ops.head.chunks import accumulate, tile_shape
from fusewright.ops.head.transform import LOW
from fusewright.runtime.autograd import Tensors, differentiable


class SplitOptions(NamedTuple):
    scale: float
    softcap: float
    """0 for none."""
    entropy: bool
    total: bool
    top1: bool
    budget: int


class Split(NamedTuple):
    """For each token. All but `picked` describe the rest, after scale and cap, and are junk unless asked for."""

    picked: Tensor
    """`[tokens, ids]`: the raw logits, or 0 for an id that is not one of these classes."""
    log_mass: Tensor
    """The logsumexp less `peak`, which counts as a constant. A large peak would round their sum."""
    entropy: Tensor
    total: Tensor
    """The sum of the logits, each times its class weight."""
    peak: Tensor
    top1: Tensor


class Running(NamedTuple):
    """The summary of the tiles so far. With d = logit - peak, `mass` is Σ exp(d), and `moment` is Σ d·exp(d)."""

    picked: Tensor
    peak: Tensor
    mass: Tensor
    moment: Tensor
    total: Tensor
    top1: Tensor


class Upstream(NamedTuple):
    """With d = logit - peak, one of the rest has the gradient exp(d)·(base - pull·d) + spread·class_weight."""

    picked: Tensor
    peak: Tensor
    base: Tensor
    pull: Tensor
    spread: Tensor


class Tile(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    ids: Tensor
    class_weight: Tensor | None
    rows: slice
    left: int
    """The id of its first class."""
    scratch: Tensor
    """A row for each token, aligned, and with room for at least one class more than the tile has."""

    @property
    def logits(self) -> Tensor:
        return self.scratch[:, : self.weight.shape[0]]

    def columns(self) -> tuple[Tensor, Tensor]:
        """Whether each id is in this tile, and its column. The others get the spare one."""
        column, width = self.ids - self.left, self.weight.shape[0]
        inside = column.clamp(0, width - 1) == column
        return inside, torch.where(inside, column, width)


class TileSteps(NamedTuple):
    """What a backend supplies."""

    fold: Callable[[SplitOptions, Tile, Running], None]
    differentiate: Callable[[SplitOptions, Tile, Upstream], Tensor]
    """Leaves the gradient of the raw logits in the tile's scratch. Returns it too, unrounded if it has that."""
    scratch: Callable[[SplitOptions, torch.dtype], int]
    """The bytes that the steps allocate for each logit."""


class _Grid:
    """Both passes use the same tiles, so that their products round alike."""

    def __init__(self, steps: TileSteps, options: SplitOptions, tensors: Sequence[Any]) -> None:
        x, weight, *vectors = tensors
        self._tensors: list[Any] = [x, weight, *(None if vector is None else vector.contiguous() for vector in vectors)]
        bytes_per_logit = x.element_size() + steps.scratch(options, x.dtype)
        height, width = tile_shape(x.shape[0], weight, bytes_per_logit, options.budget)
        self.rows = [slice(top, top + height) for top in range(0, x.shape[0], height)]
        self.columns = [slice(left, left + width) for left in range(0, weight.shape[0], width)]
        alignment = 16 if width < 1024 else 64
        self._scratch = x.new_empty(height, (width // alignment + 1) * alignment)

    def tile(self, rows: slice, columns: slice) -> Tile:
        x, weight, bias, ids, class_weight = self._tensors
        bias, class_weight = (None if vector is None else vector[columns] for vector in (bias, class_weight))
        x = x[rows]
        return Tile(x, weight[columns], bias, ids[rows], class_weight, rows, columns.start, self._scratch[: len(x)])


class _Gradient:
    """Sums each span's terms in float32, and rounds once. If they come one after another, one span's sum is enough."""

    def __init__(self, out: Tensor, spans: list[slice], terms: list[slice], consecutive: bool) -> None:
        self._out, self._terms, self._consecutive = out, terms, consecutive
        direct = len(terms) == 1 or out.dtype is compute_dtype(out.dtype)
        self._sums = None if direct else torch.empty_like(out[spans[0]] if consecutive else out, dtype=torch.float32)

    def add(self, span: slice, term: slice, a: Tensor, b: Tensor) -> None:
        out = self._out[span]
        total = out if self._sums is None else self._sums[: len(out)] if self._consecutive else self._sums[span]
        accumulate(total, a, b, first=term is self._terms[0])
        if term is self._terms[-1] and total is not out:
            out.copy_(total)


def _forward(steps: TileSteps, options: SplitOptions, tensors: Sequence[Any], dry: bool) -> Split:
    x, ids = tensors[0], tensors[3]
    tokens, wide = x.shape[0], compute_dtype(x.dtype)
    picked, peak = x.new_zeros(ids.shape, dtype=wide), x.new_full((tokens,), LOW, dtype=wide)
    # A class of logit LOW starts the sums, so that they are defined where the rest is empty.
    mass, moment, total = torch.ones_like(peak), torch.zeros_like(peak), torch.zeros_like(peak)
    running = Running(picked, peak, mass, moment, total, x.new_zeros(tokens, dtype=torch.int64))
    if not (dry or x.is_meta):
        grid = _Grid(steps, options, tensors)
        for rows, columns in product(grid.rows, grid.columns):
            steps.fold(options, grid.tile(rows, columns), running)
    log_mass = mass.log()
    entropy = log_mass - moment / mass if options.entropy else moment
    return Split(picked, log_mass, entropy, total, peak, running.top1)


def _backward(
    steps: TileSteps, options: SplitOptions, grads: Split, saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    *tensors, log_mass, entropy, peak = saved
    x, weight, bias = tensors[:3]
    empty = dry or x.is_meta or not (x.shape[0] and weight.shape[0])
    allocate = x.new_zeros if empty else x.new_empty
    dx, dweight = (allocate(t.shape) if needed else None for t, needed in zip((x, weight), needs, strict=False))
    dbias = x.new_zeros(bias.shape, dtype=peak.dtype) if needs[2] else None
    if not empty:
        share, base, pull = (-log_mass).exp(), grads.log_mass, grads.entropy
        if options.entropy:
            base, pull = base - pull * (entropy - log_mass), pull * share
        parts = grads.picked, peak, base * share, pull, grads.total
        upstream, grid = Upstream(*(part.contiguous() for part in parts)), _Grid(steps, options, tensors)
        # Only the gradient along the inner loop is summed whole, so that is the smaller or the frozen one.
        by_columns = dx is None or (dweight is not None and x.shape[0] <= weight.shape[0])
        inputs = None if dx is None else _Gradient(dx, grid.rows, grid.columns, not by_columns)
        weights = None if dweight is None else _Gradient(dweight, grid.columns, grid.rows, by_columns)
        order = [(r, c) for c in grid.columns for r in grid.rows] if by_columns else product(grid.rows, grid.columns)
        for rows, columns in order:
            tile = grid.tile(rows, columns)
            gradient = steps.differentiate(options, tile, upstream)
            if dbias is not None:
                dbias[columns] += gradient.sum(0, dtype=dbias.dtype)
            del gradient  # the budget has room for one
            if inputs:
                inputs.add(rows, columns, tile.logits, tile.weight)
            if weights:
                weights.add(columns, rows, tile.logits.t(), tile.x)
    return dx, dweight, None if dbias is None else dbias.to(x.dtype), None, None


Splitter = Callable[[SplitOptions, Tensor, Tensor, Tensor | None, Tensor, Tensor | None], Split]
"""(options, x, weight, bias, ids, class_weight). A token's ids are distinct, but for those outside the classes."""


def tiled_split(name: str, steps: TileSteps) -> Splitter:
    op = differentiable(
        name,
        inputs=5,
        options=SplitOptions,
        forward=lambda options, *tensors, dry: (list(_forward(steps, options, tensors, dry)), []),
        save=lambda inputs, outputs, extras: (*inputs, *outputs[1:3], outputs[4]),
        backward=lambda options, grads, saved, needs, dry: _backward(steps, options, Split(*grads), saved, needs, dry),
        second_derivative=SECOND_DERIVATIVE,
    )

    def split(options: SplitOptions, *tensors: Tensor | None) -> Split:
        refuse_transforms(name)
        found = Split(*op(options, *tensors))
        return found._replace(peak=found.peak.detach())

    return split
