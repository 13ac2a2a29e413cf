"""The products of projections that read one matrix. Their results lie side by side in another."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.projection.description import Dense, Lora, Projection
from fusewright.ops.projection.lora import Adapters
from fusewright.ops.projection.tape import Gradients, Tape

_LEAST_ROWS, _MOST_BYTES = 1024, 2**24
"""Where copying the weights together costs less than the launches and the part-filled waves that it saves."""
_LIGHT_ROWS, _LIGHT_BYTES = 2048, 2**26
"""With fewer rows, expanded weights past this size would be most of a step's own memory."""


class Products:
    """All matrices are contiguous, and of `dtype`. The adapters write first, so that the large products add to them
    in float32 and hide their read of the result."""

    in_fp8 = False

    def __init__(self, name: str, projections: Sequence[Projection], dtype: torch.dtype) -> None:
        self.name, self.projections, self.dtype = name, projections, dtype
        self.widths = [projection.weight.shape[0] for projection in projections]
        alike: dict[tuple[Any, ...], tuple[list[Lora], list[int]]] = {}
        start = 0
        for (_, _, lora, _), width in zip(projections, self.widths, strict=True):
            if lora is not None:
                loras, starts = alike.setdefault((lora.down.shape[0], lora.down.dtype, *lora[2:]), ([], []))
                loras.append(lora), starts.append(start)  # type: ignore[func-returns-value]
            start += width
        self.width = start
        self.adapters = [Adapters(f"{name} {starts[0]}", loras, starts, dtype) for loras, starts in alike.values()]
        self.has_bias = any([projection.bias is not None for projection in projections])
        self.reads_float_gradient = self.has_bias or bool(self.adapters)
        """Even where the weights' products are in FP8."""

    def matrices(self, x: Tensor, tape: Tape, stacks: bool = True) -> list[Tensor]:
        """The weights, one each or stacked. Those that are not stored in `dtype` last only as long as the list."""
        if (found := tape.borrow(self.name, "matrices")) is not None:
            return found  # type: ignore[no-any-return]
        weights, inputs = [projection.weight for projection in self.projections], self.projections[0].weight.shape[1]
        if ready := [
            weight.matrix for weight in weights if type(weight) is Dense and weight.matrix.dtype is self.dtype
        ]:
            if len(ready) == len(weights):
                pays = x.shape[0] >= _LEAST_ROWS and self.width * inputs * x.itemsize <= _MOST_BYTES
                return [torch.cat(ready)] if stacks and pays and len(ready) > 1 else ready
        stacked = x.new_empty((self.width, inputs))
        for weight, rows in zip(weights, self._split(stacked, 0), strict=True):
            weight.write(rows)
        return [stacked]

    def _each(self, x: Tensor, tape: Tape, joined: Tensor, lends: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Each matrix with its columns of `joined`. It holds only until the next is asked for."""
        weights, inputs = [projection.weight for projection in self.projections], self.projections[0].weight.shape[1]
        is_large = x.shape[0] < _LIGHT_ROWS and self.width * inputs * x.itemsize > _LIGHT_BYTES
        if is_large and not any([type(one) is Dense and one.matrix.dtype is self.dtype for one in weights]):
            room = x.new_empty((max(self.widths), inputs))
            for weight, part in zip(weights, self._split(joined, 1), strict=True):
                weight.write(matrix := room[: weight.shape[0]])
                yield matrix, part
            return
        matrices = self.matrices(x, tape)
        if lends:
            tape.lend(self.name, "matrices", matrices)
        yield from zip(matrices, self._split(joined, 1) if len(matrices) > 1 else (joined,), strict=True)

    def _split(self, joined: Tensor, axis: int) -> Sequence[Tensor]:
        return (joined,) if len(self.widths) == 1 else joined.split_with_sizes(self.widths, axis)

    def lower(self, x: Tensor, tape: Tape) -> None:
        """The adapters' first halves, unless an earlier pass has left them."""
        for adapters in self.adapters:
            if (adapters.name, "low") not in tape.entries:
                if adapters.dropout:
                    tape.entries[adapters.name, "seeds"] = adapters.draw(x)
                tape.entries[adapters.name, "low"] = adapters.low(x, tape.entries.get((adapters.name, "seeds")))

    def forward(self, x: Tensor, tape: Tape, onto: Tensor | None = None) -> Tensor:
        """`onto` gets the result added to it. It takes no adapters, whose small share it would round away."""
        out, begun = onto if onto is not None else x.new_empty((x.shape[0], self.width)), onto is not None
        if self.adapters:
            self.lower(x, tape)
            for adapters in self.adapters:
                adapters.write_results(tape.entries[adapters.name, "low"], out)
            begun = True
            if sum([len(adapters.ups) for adapters in self.adapters]) < len(self.widths):
                for projection, part in zip(self.projections, self._split(out, 1), strict=True):
                    if projection.lora is None:
                        part.zero_()
        bias = self._bias(x) if self.has_bias else None
        for matrix, part in self._each(x, tape, out, lends=True):
            if bias is not None:
                if not begun and part is out:
                    return torch.addmm(bias, x, matrix.t(), out=out)
                out, begun, bias = out.add_(bias) if begun else out.copy_(bias), True, None
            part.addmm_(x, matrix.t(), beta=begun)
        return out

    def _bias(self, x: Tensor) -> Tensor:
        pairs = zip(self.projections, self.widths, strict=True)
        parts = [x.new_zeros(width) if one.bias is None else one.bias for one, width in pairs]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).to(self.dtype)

    def grad_input(self, grad: Tensor, tape: Tape) -> Tensor:
        dx: Any = None
        for adapters in self.adapters:
            dlow = tape.entries[adapters.name, "dlow"] = adapters.dlow(grad)
            share = adapters.grad_input(dlow, tape.entries.get((adapters.name, "seeds")))
            dx = share if dx is None else dx.add_(share)
        for matrix, part in self._each(grad, tape, grad, lends=False):
            dx = torch.mm(part, matrix) if dx is None else dx.addmm_(part, matrix)
        return dx  # type: ignore[no-any-return]

    def reads_input(self, grads: Gradients) -> bool:
        return any([grads.wants(one.weight.matrix) for one in self.projections]) or self.adapters_read_input(grads)

    def adapters_read_input(self, grads: Gradients) -> bool:
        return any([grads.wants(down) for adapters in self.adapters for down in adapters.downs])

    def grad_weight(self, grad: Tensor, x: Any, tape: Tape, grads: Gradients) -> None:
        """After `grad_input`. `x` may be None unless `reads_input`."""
        self._grad_others(grad, x, tape, grads)
        weights: list[Any] = [projection.weight.matrix for projection in self.projections]
        if all(wanted := list(map(grads.wants, weights))):
            for weight, rows in zip(weights, self._split(_outer(grad, x, weights[0].dtype), 0), strict=True):
                grads.add(weight, rows)
        elif any(wanted):
            for weight, part, is_wanted in zip(weights, self._split(grad, 1), wanted, strict=True):
                grads.add(weight, _outer(part, x, weight.dtype) if is_wanted else None)

    def _grad_others(self, grad: Tensor, x: Any, tape: Tape, grads: Gradients) -> None:
        """The adapters' and the biases'."""
        for adapters in self.adapters:
            low, dlow = tape.take(adapters.name, "low"), tape.take(adapters.name, "dlow")
            if any(map(grads.wants, adapters.ups)):
                for up, found in zip(adapters.ups, adapters.grad_ups(grad, low), strict=True):
                    grads.add(up, found)
            if any(map(grads.wants, adapters.downs)):
                downs = adapters.grad_downs(x, dlow, tape.entries.get((adapters.name, "seeds")))
                for down, found in zip(adapters.downs, downs, strict=True):
                    grads.add(down, found)
        if self.has_bias and any([grads.wants(projection.bias) for projection in self.projections]):
            for projection, part in zip(
                self.projections, self._split(grad.sum(0, dtype=torch.float32), 0), strict=True
            ):
                grads.add(projection.bias, part)


def _outer(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """A float32 weight under autocast gets the product's own float32 sum, where the device can write that."""
    if dtype is torch.float32 and x.dtype is not dtype and x.is_cuda and not torch.version.hip:
        return torch.mm(grad.t(), x, out_dtype=dtype)  # type: ignore[call-overload, no-any-return]
    return torch.mm(grad.t(), x)
