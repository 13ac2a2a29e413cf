"""The one autograd node that runs a block's passes, between the padded rows and the flat tokens."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.ops.block import passes
from fusewright.ops.block.batch import Batch
from fusewright.ops.block.passes import Part, Tensors
from fusewright.ops.block.row_kernels import take
from fusewright.ops.common import without_autocast
from fusewright.runtime.autograd import direct_apply, forbid_second_derivative
from fusewright.runtime.replay import Replays


class _Call:
    def __init__(self, parts: Sequence[Part], x: Tensor, batch: Batch | None, given: Tensors, replays: Any) -> None:
        self.parts, self.shape, self.given, fields = parts, x.shape, given, []
        self.order, self.places = (None, None) if batch is None else (batch.order, batch.places)
        for branch, before, after, scale in parts:
            fields += *branch.fields, *(before or (None,)), *(after or (None,)), scale
        self.tensors = [field for field in fields if isinstance(field, Tensor)]
        self.graphs = replays and replays.of(
            tuple([type(field) if isinstance(field, Tensor) else field for field in fields]), self.tensors
        )
        self.sizes: Hashable = None
        """All that the shapes and dtypes of either pass's inputs follow from."""

    def _eagerly(self, function: Callable[..., Tensors], option: Any, inputs: Tensors) -> Tensors:
        with without_autocast(self.tensors[0]):
            return function(self.parts, option, inputs)

    def forward(self, x: Tensor, keeps: str) -> tuple[tuple[Tensor, ...], Tensors]:
        """The results, and what the backward pass reads."""
        inputs, run = {"x": self._flat(x)} | self.given, partial(self._eagerly, passes.forward, keeps)
        if self.graphs:
            self.sizes = keeps, *[(tensor.shape, tensor.dtype) for tensor in inputs.values()]
        kept = self.graphs.run(self.sizes, run, inputs) if self.graphs else run(inputs)
        y, *cached = [kept.pop(name) for name in passes.RESULTS if name in kept]
        if keeps == "little":
            kept["x"] = inputs["x"]
        return (self._padded(y), *cached), kept

    def backward(self, dy: Tensor, dcached: Any, kept: Tensors, wanted: dict[int, int]) -> Tensors:
        more = {name: grad for name, grad in zip(("dkeys", "dvalues"), dcached, strict=False) if grad is not None}
        inputs = kept | self.given | more | {"dy": self._flat(dy)}
        run = partial(self._eagerly, passes.backward, wanted)
        if self.graphs and self.graphs.fit(self.tensors):
            found = self.graphs.run((self.sizes, "backward", *more, *wanted.values()), run, inputs)
        else:
            found = run(inputs)
        found["dx"] = self._padded(found["dx"])
        return found  # type: ignore[no-any-return]

    def _flat(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        return x.view(-1, x.shape[-1]) if self.order is None else take(x, self.order)

    def _padded(self, x: Tensor) -> Tensor:
        """No view, since autograd lets no caller write to one that a function returns."""
        rows = self.shape[:-1]
        return x.view(*rows, x.shape[1]).detach() if self.order is None else take(x, self.places, rows)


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
        (call, names, identities, dtype), saved, needs = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[3:]
        dy = saved[0].new_zeros(call.shape, dtype=dtype) if dy is None else dy
        wanted = {key: place for place, key in enumerate(identities) if needs[place]}
        found = call.backward(dy, dcached, dict(zip(names, saved, strict=False)), wanted)
        return None, None, found["dx"], *map(found.get, range(len(needs)))


_apply = direct_apply(FusedBlock)


def run(
    parts: Sequence[Part], x: Tensor, batch: Batch | None = None, given: Tensors | None = None,
    recomputes: bool = False, replays: Replays | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The result in the shape of x. If attention `caches`, its flat keys and values follow.

    `given` is what attention reads of the batch.
    """
    call = _Call(parts, x, batch, given or {}, replays)
    if torch.is_grad_enabled():
        parameters = {id(one): one for one in call.tensors if type(one) is nn.Parameter or one.requires_grad}.values()
        if x.requires_grad or any([tensor.requires_grad for tensor in parameters]):
            return _apply(call, recomputes, x, *parameters)  # type: ignore[no-any-return]
    return call.forward(x, "nothing")[0]
