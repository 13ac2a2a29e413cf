"""From the joined projections to attention's q, k and v: the norms of q and k, and their rotation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.block.norm import Norm
from fusewright.ops.norm import launchers
from fusewright.ops.projection.tape import Gradients
from fusewright.ops.rope import kernels
from fusewright.ops.rope.norm_kernels import plan
from fusewright.ops.rope.reference import RopeOptions
from fusewright.runtime.launch import ceil_div

Tables = tuple[Any, Any]
"""cos and sin as `[rows or 1, length, width]`, or two Nones."""


class Turn(NamedTuple):
    """How the tables rotate a head."""

    interleaved: bool
    has_half_tables: bool
    width: int
    """The tables'."""


class Rotation(NamedTuple):
    """Llama's and Qwen3's forms take one kernel in each pass. The others are put together from the ops' own."""

    heads: int
    shared: int
    size: int
    turn: Turn | None
    by_head: bool
    norms: Sequence[Norm]
    """Those of q and k, or none."""

    @property
    def is_fused(self) -> bool:
        return self.turn == (False, False, self.size) and (not self.norms or (self.by_head and _are_alike(*self.norms)))

    def split(self, joined: Tensor) -> Sequence[Tensor]:
        heads = joined.view(joined.shape[0], -1, self.size)
        return heads.split_with_sizes([self.heads, self.shared, self.shared], 1)

    def _arguments(self, tables: Tables) -> tuple[Any, ...]:
        """For the fused kernels: pointers, the tables' layout, and the norms' settings."""
        (cos, sin), (q, k) = tables, self.norms or (_NONE, _NONE)
        rows, length, _ = cos.shape
        return (q.weight, k.weight, cos, sin), (length, length * self.size * (rows > 1)), (q.eps, q.offset)

    @property
    def works_in_place(self) -> bool:
        """Then `split` gives the same again. Otherwise `forward` does."""
        return not self.norms and (self.is_fused or self.turn is None)

    def forward(self, joined: Tensor, tables: Tables) -> Sequence[Tensor]:
        """Each as `[tokens, heads, size]`."""
        q, k, v = self.split(joined)
        if not self.is_fused:
            return *self._composed(q, k, tables, [tensor for norm in self.norms for tensor in norm[:2]]), v
        outputs = (q.new_empty(q.shape), k.new_empty(k.shape)) if self.norms else (None, None)
        early, tokens = bool(self.norms) and self.norms[0].cast_before_weight, joined.shape[0]
        launch, tile, groups, _ = plan(self.heads, self.shared, self.shared, self.size, early, None)
        pointers, layout, settings = self._arguments(tables)
        launch(ceil_div(tokens, tile) * groups, joined, None, *pointers, *outputs, tokens, *layout, *settings)
        return (*outputs, v) if self.norms else (q, k, v)  # type: ignore[arg-type]

    def _composed(self, q: Tensor, k: Tensor, tables: Tables, parameters: Sequence[Tensor | None]) -> Sequence[Tensor]:
        both, dtype = [q, k], q.dtype
        for index, norm in enumerate(self.norms):
            x, (weight, bias) = both[index], parameters[2 * index : 2 * index + 2]
            normed = launchers.norm(norm.options(dtype), x if self.by_head else x.flatten(1), None, None, weight, bias)
            both[index] = normed[0].view(x.shape)
        if self.turn is None:
            return both
        q, k = (x.unflatten(0, (-1, tables[0].shape[1])).transpose(1, 2) for x in both)
        rotated = kernels.rope(RopeOptions(*self.turn[:2], dtype, dtype), q, k, *tables)
        return [x.transpose(1, 2).flatten(0, 1).contiguous() for x in rotated]

    def backward(self, joined: Tensor, tables: Tables, dq: Tensor, dk: Tensor, dv: Tensor, grads: Gradients) -> Tensor:
        """From contiguous gradients, that of the joined projections."""
        if not self.is_fused:
            return torch.cat([*self._composed_backward(joined, tables, dq, dk, grads), dv], 1).flatten(1)
        pointers, layout, settings = self._arguments(tables)
        launch, tile, groups, most = plan(self.heads, self.shared, self.shared, self.size, False, dq.device)
        tokens, djoined = joined.shape[0], torch.empty_like(joined)
        programs, (q_row, k_row) = min(most, ceil_div(tokens, tile)) * groups, (dq.stride(0), dk.stride(0))
        partials: Any = dq.new_empty(2 * programs * self.size, dtype=torch.float32) if self.norms else None
        launch(
            programs, djoined, None, joined if self.norms else None, None, *pointers, dq, dk, dv, partials, tokens,
            *layout, layout[0] * q_row, q_row, self.size, layout[0] * k_row, k_row, self.size, *settings,
        )  # fmt: skip
        if any(map(grads.wants, pointers[:2])):
            found = [torch.empty_like(weight) for weight in pointers[:2]]
            launchers.sum_partials(partials, programs, self.size, *found)
            for weight, grad in zip(pointers, found, strict=False):
                grads.add(weight, grad)
        return djoined

    def _composed_backward(
        self, joined: Tensor, tables: Tables, dq: Tensor, dk: Tensor, grads: Gradients
    ) -> Sequence[Tensor]:
        """Without norms the function is linear, so it does not matter what `joined` holds."""
        q, k = (x.detach().requires_grad_() for x in self.split(joined)[:2])
        parameters = [tensor for norm in self.norms for tensor in norm[:2]]
        copies = [
            None if tensor is None else tensor.detach().requires_grad_(grads.wants(tensor)) for tensor in parameters
        ]
        trained: list[Any] = [pair for pair in zip(parameters, copies, strict=True) if grads.wants(pair[0])]
        with torch.enable_grad():
            rotated = self._composed(q, k, tables, copies)
            found = torch.autograd.grad(rotated, [q, k, *(pair[1] for pair in trained)], [dq, dk])
        for (parameter, _), grad in zip(trained, found[2:], strict=True):
            grads.add(parameter, grad)
        return found[:2]


_NONE = Norm(None, None, 0.0, False, 0.0, False)


def _are_alike(q: Norm, k: Norm) -> bool:
    """Whether both are one kind of RMSNorm, with weights."""
    if q.weight is None or k.weight is None or q.center:
        return False
    return q[2:] == k[2:] and q.weight.dtype is k.weight.dtype
