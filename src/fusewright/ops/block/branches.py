"""What a residual branch computes between its norms. `first` reads the branch's input, and `last` gives its result.

`forward` gives the input of `last`. `backward` takes the gradient of the result, and gives that of `first`'s results.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.activation import kernels as activations
from fusewright.ops.activation.reference import GluOptions
from fusewright.ops.attention import intervals
from fusewright.ops.attention.options import AttentionOptions
from fusewright.ops.attention.split import by_heads, by_tokens, copies_of_keys, own_heads
from fusewright.ops.block import gated_products
from fusewright.ops.block.rotation import Rotation
from fusewright.ops.block.span_products import NativeGradients, SpanProducts
from fusewright.ops.fp8 import gated
from fusewright.ops.fp8.products import Scaled
from fusewright.ops.projection.description import Projection
from fusewright.ops.projection.fp8_products import Fp8Products
from fusewright.ops.projection.products import Products
from fusewright.ops.projection.tape import Gradients, Tape
from fusewright.ops.split import Split


@dataclass
class Branch(ABC):
    name: ClassVar[str]
    projections: Sequence[Projection]
    """Those that read the input, which may be joined in one, and then the output's."""
    dtype: torch.dtype

    @property
    def fields(self) -> list[Any]:
        """All the tensors and settings that it computes with, flat. A CUDA graph is found by them."""
        found: list[Any] = [self.name, self.dtype]
        for weight, bias, lora, in_fp8 in self.projections:
            found += type(weight), *weight, bias, in_fp8, *(lora or (None,))  # type: ignore[misc]
        return found

    @cached_property
    def first(self) -> Products:
        return self._products("in", self.projections[:-1])

    @cached_property
    def last(self) -> Products:
        return self._products("out", self.projections[-1:])

    def _products(self, side: str, projections: Sequence[Projection]) -> Products:
        return (self._in_fp8 if projections[0].in_fp8 else Products)(f"{self.name} {side}", projections, self.dtype)

    @property
    @abstractmethod
    def _in_fp8(self) -> type[Fp8Products]: ...


@dataclass
class Attention(Branch):
    """It keeps the joined projections, its own result, and each query's log-sum-exp.

    It reads the tape's "cos", "sin" and "bounds". If it `caches`, it leaves "keys" and "values" there.
    """

    name = "attention"
    rotation: Rotation
    options: AttentionOptions
    sinks: Tensor | None
    caches: bool
    on_cudnn: intervals.CausalRows | None
    is_native: bool
    has_native_gradients: bool
    """Of its weights in FP8."""

    @property
    def fields(self) -> list[Any]:
        *form, norms = self.rotation
        own = self.options, self.sinks, self.caches, self.on_cudnn, self.is_native, self.has_native_gradients
        return [*super().fields, *form, *chain(*norms), *own]

    @property
    def _in_fp8(self) -> type[Fp8Products]:
        return NativeGradients if self.has_native_gradients else Fp8Products

    def _call(self, heads: Any, tape: Tape, sinks: Tensor | None) -> intervals.Call:
        q, k, v = heads
        seen = self.on_cudnn or tape.entries["bounds"]
        return intervals.Call(self.options, seen, q, k, v, sinks, None, self.is_native)

    def _attend(self, heads: Sequence[Tensor], tape: Tape) -> Tensor:
        out, lse = self._call(heads, tape, self.sinks).forward()
        tape.keep(self.name, "lse", lse)
        tape.lend(self.name, "heads", heads)
        return out

    def _attend_backward(self, joined: Tensor, tables: Any, out: Tensor, dout: Tensor, tape: Tape) -> list[Any]:
        """The gradients of q, k, v and the sinks."""
        rotation = self.rotation
        heads = tape.borrow(self.name, "heads") or (
            rotation.split(joined) if rotation.works_in_place else rotation.forward(joined, tables)
        )
        return self._call(heads, tape, self.sinks).backward(out, tape.take(self.name, "lse"), dout)

    def forward(self, x: Tensor, tape: Tape, is_read: bool) -> Tensor:
        tables: Any = tape.entries.get("cos"), tape.entries.get("sin")
        _, k, v = heads = self.rotation.forward(joined := self.first.forward(x, tape), tables)
        out = self._attend(heads, tape)
        tape.keep(self.name, "joined", joined)
        tape.keep(self.name, "out", out)
        if self.caches:
            tape.entries.update(keys=k.detach(), values=v.detach())
        return out.flatten(1)

    def backward(self, grad: Tensor, tape: Tape, grads: Gradients) -> Tensor:
        tables: Any = tape.entries.get("cos"), tape.entries.get("sin")
        joined, out = tape.take(self.name, "joined"), tape.take(self.name, "out")
        dout = self.last.grad_input(grad, tape).view(out.shape)
        self.last.grad_weight(grad, out.flatten(1), tape, grads)
        dq, dk, dv, dsinks = self._attend_backward(joined, tables, out, dout, tape)
        grads.add(self.sinks, dsinks)
        del out, dout
        for total, name in ((dk, "dkeys"), (dv, "dvalues")):
            if name in tape.entries:
                total.add_(tape.entries[name])
        return self.rotation.backward(joined, tables, dq, dk, dv, grads)


@dataclass
class SplitAttention(Attention):
    """On one rank's share of each row. It also keeps what it has traded for: its own heads of every token."""

    split: Split
    _TRADED = "traded q", "traded k", "traded v", "traded out", "lse"

    @property
    def fields(self) -> list[Any]:
        return [*super().fields, self.split]

    @property
    def _copies(self) -> tuple[int, int, int]:
        return 1, *[copies_of_keys(self.split, self.rotation.heads, self.rotation.shared)] * 2  # type: ignore[return-value]

    def _attend(self, heads: Sequence[Tensor], tape: Tape) -> Tensor:
        heads = [by_heads(self.split, x, copies) for x, copies in zip(heads, self._copies, strict=True)]
        out, lse = self._call(heads, tape, own_heads(self.split, self.sinks)).forward()
        for name, tensor in zip(self._TRADED, (*heads, out, lse), strict=True):
            tape.keep(self.name, name, tensor)
        return by_tokens(self.split, out)

    def _attend_backward(self, joined: Tensor, tables: Any, out: Tensor, dout: Tensor, tape: Tape) -> list[Any]:
        split, (*heads, out, lse) = self.split, (tape.take(self.name, name) for name in self._TRADED)
        *found, own = self._call(heads, tape, own_heads(split, self.sinks)).backward(out, lse, by_heads(split, dout))
        del heads, out
        dsinks = None if own is None else F.pad(own[None], (0, 0, split.rank, split.ranks - 1 - split.rank)).flatten()
        return [*[by_tokens(split, found.pop(0), copies) for copies in self._copies], dsinks]


@dataclass
class Mlp(Branch):
    """`down(activation(gate) * up)`. In 16 bits it keeps only gate and up."""

    name = "mlp"
    options: GluOptions
    is_native: bool

    @property
    def fields(self) -> list[Any]:
        return [*super().fields, self.options, self.is_native]

    @property
    def _in_fp8(self) -> type[Fp8Products]:
        return SpanProducts if self.is_native else Fp8Products

    def forward(self, x: Tensor, tape: Tape, is_read: bool) -> Any:
        hidden: Any
        if isinstance(self.last, Fp8Products):
            return self._forward_in_fp8(self.last, x, tape, is_read)
        if self.is_native and is_read and (found := gated_products.forward(self.options, self.first, x, tape)):
            parts, hidden = found
        else:
            parts = self.first.forward(x, tape)
            hidden = activations.forward(self.options, parts, None, False)[0][0] if is_read else None
        tape.keep(self.name, "parts", parts)
        return hidden

    def backward(self, grad: Tensor, tape: Tape, grads: Gradients) -> Any:
        if isinstance(self.last, Fp8Products):
            return self._backward_in_fp8(self.last, grad, tape, grads)
        parts = tape.take(self.name, "parts")
        hidden = parts.new_empty((parts.shape[0], parts.shape[1] // 2)) if self.last.reads_input(grads) else None
        dparts: Any = gated_products.backward(self.options, self.last, grad, parts, hidden, tape, self.is_native)
        if dparts is None:
            dhidden = [self.last.grad_input(grad, tape)]
            dparts = activations.backward(self.options, dhidden, (parts, None), (True, False), False, hidden)[0]
            del dhidden
        del parts
        self.last.grad_weight(grad, hidden, tape, grads)
        return dparts

    def _forward_in_fp8(self, last: Fp8Products, x: Tensor, tape: Tape, is_read: bool) -> Scaled:
        """All its products are in FP8, or none. It keeps the rounded activation and its slopes, and not gate and up."""
        first, activation = self.first, self.options.activation
        if isinstance(first, SpanProducts):
            hidden, slopes = first.activate(activation, x, tape)
        else:
            parts = first.forward(x, tape)
            hidden, slopes = gated.forward(activation, parts, is_read and bool(last.adapters), tape.keeps)
        if slopes:
            tape.keep(self.name, "slopes", slopes.values)
            tape.keep(self.name, "slopes' scales", slopes.scales)
        return last.keep(hidden, tape)

    def _backward_in_fp8(self, last: Fp8Products, grad: Tensor, tape: Tape, grads: Gradients) -> Scaled:
        slopes, floats = Scaled(tape.take(self.name, "slopes"), tape.take(self.name, "slopes' scales")), None
        if isinstance(last, SpanProducts):
            dparts = last.chain(grad, slopes, tape)
        else:
            dhidden = last.grad_input(grad, tape)
            floats = torch.empty_like(dhidden) if last.adapters_read_input(grads) else None
            kept = last.operand(tape)._replace(floats=floats)
            dparts = gated.backward(dhidden, slopes, self.first.reads_float_gradient, kept)
            del dhidden, kept
        del slopes
        last.grad_weight(grad, floats, tape, grads)
        return dparts
