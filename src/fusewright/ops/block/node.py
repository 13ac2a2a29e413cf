"""The one autograd node that runs a block's passes, between the padded rows and the flat tokens."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.ops.block import passes
from fusewright.ops.block.batch import Batch
from fusewright.ops.block.passes import Part
from fusewright.ops.block.row_kernels import take
from fusewright.ops.common import without_autocast
from fusewright.runtime.autograd import direct_apply, forbid_second_derivative, keeps_graph
from fusewright.runtime.replay import Loan, Placement, Replays, Tensors


class Program:
    """Parts, with what each call needs to know of them."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts, fields = parts, list[Any]()
        for branch, before, after, scale in parts:
            fields += *branch.fields, *(before or (None,)), *(after or (None,)), scale
        self.tensors = [field for field in fields if isinstance(field, Tensor)]
        self.form = tuple([type(field) if isinstance(field, Tensor) else field for field in fields])
        self.placement = Placement.of(self.tensors)
        trained = {id(one): one for one in self.tensors if type(one) is nn.Parameter or one.requires_grad}
        self.parameters = list(trained.values())
        projections = [projection for part in parts for projection in part.branch.projections]
        self.weights = sum([prod(projection.weight.shape) for projection in projections])
        self.has_adapters = any([projection.lora for projection in projections])
        self.has_fp8 = any([projection.in_fp8 for projection in projections])

    def is_current(self) -> bool:
        return Placement.of(self.tensors) == self.placement


def _run(
    function: Callable[..., Tensors], parts: Sequence[Part], option: Any, lent: Tensors, given: Tensors
) -> Tensors:
    with without_autocast(next(iter(given.values()))):
        return function(parts, option, lent | given)


class _Call:
    def __init__(self, program: Program, x: Tensor, batch: Batch | None, given: Tensors, replays: Any) -> None:
        self.parts, self.tensors, self.shape, self.given = program.parts, program.tensors, x.shape, given
        self.order: Any = batch and batch.order
        self.places: Any = batch and batch.places
        self.graphs = replays and replays.of(program.form, program.placement, x.device)
        self.replays = replays
        self.loan: Loan | None = None
        self.lent: Tensors = {}
        self.sizes: Hashable = None
        """All that the shapes and dtypes of either pass's inputs follow from."""

    def _replayed(self, run: Callable[[Tensors], Tensors], inputs: Tensors, keeps: str) -> Tensors:
        self.sizes = keeps, *[(tensor.shape, tensor.dtype) for tensor in inputs.values()]
        if keeps == "all" and self.order is None:
            if borrowed := self.replays.borrow(self.sizes, run, inputs, passes.RESULTS):
                results, self.lent, self.loan = borrowed
                return results  # type: ignore[no-any-return]
        elif keeps != "nothing":
            self.replays.unsettle()
        return self.graphs.run(self.sizes, run, inputs)  # type: ignore[no-any-return]

    def forward(self, x: Tensor, keeps: str) -> tuple[tuple[Tensor, ...], Tensors]:
        """The results, and what the backward pass reads."""
        inputs, run = {"x": self._flat(x)} | self.given, partial(_run, passes.forward, self.parts, keeps, {})
        kept = self._replayed(run, inputs, keeps) if self.graphs else run(inputs)
        y, *cached = [kept.pop(name) for name in passes.RESULTS if name in kept]
        if keeps == "little":
            kept["x"] = inputs["x"]
        return (self._padded(y), *cached), kept

    def backward(self, dy: Tensor, dcached: Any, kept: Tensors, wanted: dict[int, int]) -> Tensors:
        more = {name: grad for name, grad in zip(("dkeys", "dvalues"), dcached, strict=False) if grad is not None}
        inputs = kept | self.given | more | {"dy": self._flat(dy)}
        run = partial(_run, passes.backward, self.parts, wanted, self.lent)
        if self.graphs and self.graphs.fit(self.tensors):
            key = self.sizes, "backward", self.loan and self.loan.rank, *more, *wanted.values()
            found = self.graphs.run(key, run, inputs)
        else:
            found = run(inputs)
        found["dx"] = self._padded(found["dx"])
        return found  # type: ignore[no-any-return]

    def _flat(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        return x.view(-1, x.shape[-1]) if self.order is None else take(x, self.order)

    def _padded(self, x: Tensor) -> Tensor:
        """Of a new tensor. It is no view, since autograd lets no caller write to one that a function returns."""
        rows = self.shape[:-1]
        return x.resize_(*rows, x.shape[1]) if self.order is None else take(x, self.places, rows)


class FusedBlock(torch.autograd.Function):
    """It keeps each part's activations or, if it `recomputes`, only its flat input and the tape's small entries."""

    @staticmethod
    def forward(ctx: Any, call: _Call, recomputes: bool, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        results, kept = call.forward(x, "little" if recomputes else "all")
        ctx.set_materialize_grads(False)
        ctx.call = call, list(kept), list(map(id, parameters)), results[0].dtype
        # The parameters are read from the parts. Saving them lets autograd refuse one that has been written to.
        ctx.save_for_backward(*kept.values(), *parameters)
        return results

    @staticmethod
    def backward(ctx: Any, dy: Any, *dcached: Any) -> tuple[Tensor | None, ...]:
        forbid_second_derivative("a fused layer")
        saved, (call, names, identities, dtype), needs = ctx.saved_tensors, ctx.call, ctx.needs_input_grad[3:]
        if not keeps_graph():
            del ctx.call  # or a loss that is kept would keep the weights
        dy = call.tensors[0].new_zeros(call.shape, dtype=dtype) if dy is None else dy
        wanted = {key: place for place, key in enumerate(identities) if needs[place]}
        found = call.backward(dy, dcached, dict(zip(names, saved, strict=False)), wanted)
        return None, None, found["dx"], *map(found.get, range(len(needs)))


_apply = direct_apply(FusedBlock)


def run(
    program: Program, x: Tensor, batch: Batch | None = None, given: Tensors | None = None,
    recomputes: bool = False, replays: Replays | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The result in the shape of x. If attention `caches`, its flat keys and values follow.

    `given` is what attention reads of the batch.
    """
    call = _Call(program, x, batch, given or {}, replays)
    if torch.is_grad_enabled() and (x.requires_grad or any(program.placement.trained)):
        return _apply(call, recomputes, x, *program.parameters)  # type: ignore[no-any-return]
    return call.forward(x, "nothing")[0]
