"""Adapters that share their launches: they read one input, and have one rank, scale, dropout and dtype."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.ops.projection import lora_kernels as kernels
from fusewright.ops.projection.description import Lora
from fusewright.runtime.device import read_facts
from fusewright.runtime.launch import Kernel, Launch, ceil_div


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


NARROW, WIDEN, ADD, GRADIENT = Tile(64, 128, 4, 4), Tile(64, 64, 4, 1), Tile(64, 128, 4, 1), Tile(128, 64, 4, 5)
"""For rank 16 in 16 bits, measured on an H200. ADD is not tuned."""
_PROGRAMS, _SUMMED = 512, 512
"""As many as fill a large GPU, and the elements that one program of the sum takes."""


class _Plan(NamedTuple):
    launches: tuple[Launch, Launch]
    """For the down and the up matrices."""
    rows: int
    columns: int


@cache
def _plans(block: int, itemsize: int, device: torch.device) -> list[_Plan]:
    def plan(kernel: Kernel, tile: Tile, **more: bool) -> _Plan:
        room = (read_facts(device).shared_memory or 0) * (itemsize == 2)
        stages = min(tile.stages, 5 if room > 200_000 else 2 if room > 2**16 else 1)
        sizes = {"RANK": block, "ROWS": tile.rows, "COLS": tile.columns, "NUM_STAGES": stages} | more
        return _Plan(
            (kernel.configure(tile.warps, UP=False, **sizes), kernel.configure(tile.warps, UP=True, **sizes)), *tile[:2]
        )

    narrow = NARROW._replace(columns=max(64, NARROW.columns * 32 // (block * itemsize)))
    widen = plan(kernels.lora_widen, WIDEN, ADDS=False), plan(kernels.lora_widen, ADD, ADDS=True)
    return [plan(kernels.lora_narrow, narrow), plan(kernels.lora_gradient, GRADIENT), *widen]


def _three(tensors: list[Tensor]) -> list[Tensor]:
    return (tensors * 3)[:3]


class Adapters:
    """`low` is `dropout(x) @ down.T` of each, and `dlow` is its gradient. The scale goes with the up matrices."""

    def __init__(self, name: str, loras: Sequence[Lora], starts: list[int], dtype: torch.dtype) -> None:
        """`starts` are their first columns in the joined result."""
        (rank, width), count = loras[0].down.shape, len(loras)
        self.downs, self.ups = [lora.down for lora in loras], [lora.up for lora in loras]
        self.name, (self.scale, self.dropout) = name, loras[0][2:]
        block = 16 if rank <= 16 else 32 if rank <= 32 else 64
        self._narrow, self._gradient, *self._widen = _plans(block, dtype.itemsize, self.ups[0].device)
        self._slots, self._block, self._width = count * ceil_div(rank, block), block, width
        self._outputs, spare = [up.shape[0] for up in self.ups], [0] * (3 - count)
        threshold = min(round(self.dropout * 2**32), 2**32 - 1)
        self._of_downs = count, rank, 0, 0, 0, width, width, width, threshold, 1 / (1 - self.dropout)
        self._of_ups = count, rank, *starts, *spare, *self._outputs, *spare, 0, self.scale

    def draw(self, x: Tensor) -> Tensor:
        """The seeds of dropout. They come from the device's generator, which checkpoints and CUDA graphs follow."""
        return torch.randint(2**31, (8,), dtype=torch.int32, device=x.device)

    def _narrowed(self, wide: Tensor, up: bool, seeds: Tensor | None) -> Tensor:
        (rows, stride), plan = wide.shape, self._narrow
        low = wide.new_empty((rows, self._slots * self._block))
        tiles, width = ceil_div(rows, plan.rows) * self._slots, max(self._outputs) if up else self._width
        splits = min(ceil_div(_PROGRAMS, tiles), ceil_div(width, 2 * plan.columns))
        shares = wide.new_empty((splits, low.numel()), dtype=torch.float32)
        plan.launches[up](
            tiles * splits, shares, wide, *_three(self.ups if up else self.downs), seeds,
            splits, rows, stride, *(self._of_ups if up else self._of_downs),
        )  # fmt: skip
        kernels.lora_sum.configure(4, BLOCK=_SUMMED)(ceil_div(low.numel(), _SUMMED), low, shares, splits, low.numel())
        return low

    def low(self, x: Tensor, seeds: Tensor | None) -> Tensor:
        return self._narrowed(x, False, seeds)

    def dlow(self, grad: Tensor) -> Tensor:
        return self._narrowed(grad, True, None)

    def write_results(self, low: Tensor, out: Tensor, adds: bool = False) -> None:
        """Into their own columns."""
        (rows, stride), plan = out.shape, self._widen[adds]
        programs = ceil_div(rows, plan.rows) * sum([ceil_div(width, plan.columns) for width in self._outputs])
        plan.launches[1](programs, low, out, *_three(self.ups), None, rows, stride, *self._of_ups)

    def grad_input(self, dlow: Tensor, seeds: Tensor | None, onto: Tensor | None = None) -> Tensor:
        rows, plan = dlow.shape[0], self._widen[onto is not None]
        dx = dlow.new_empty((rows, self._width)) if onto is None else onto
        programs = ceil_div(rows, plan.rows) * ceil_div(self._width, plan.columns)
        plan.launches[0](programs, dlow, dx, *_three(self.downs), seeds, rows, self._width, *self._of_downs)
        return dx

    def _gradients(self, wide: Tensor, low: Tensor, up: bool, seeds: Tensor | None) -> list[Tensor]:
        grads, plan = [torch.empty_like(matrix) for matrix in (self.ups if up else self.downs)], self._gradient
        programs = ceil_div(max(self._outputs) if up else self._width, plan.columns) * self._slots
        settings = self._of_ups if up else self._of_downs
        plan.launches[up](programs, low, wide, *_three(grads), seeds, *wide.shape, *settings)
        return grads

    def grad_downs(self, x: Tensor, dlow: Tensor, seeds: Tensor | None) -> list[Tensor]:
        return self._gradients(x, dlow, False, seeds)

    def grad_ups(self, grad: Tensor, low: Tensor) -> list[Tensor]:
        return self._gradients(grad, low, True, None)
