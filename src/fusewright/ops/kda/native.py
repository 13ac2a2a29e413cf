"""The delta rule's native backend: steps that call into csrc/, in place of the Triton ones."""

from typing import Any

import torch
from torch import Tensor

from fusewright.ops.kda import extensions
from fusewright.ops.kda.kernels.launchers import Gradients, Steps, Work, dense, token_rows
from fusewright.ops.kda.passes import backend_of

_GATES = {"given": 0, "softplus": 1, "bounded": 2}


def _matrix(x: Tensor) -> Tensor:
    """A row for each token, as the copy engine needs it: on 16 bytes, and clear of the next."""
    rows, stride = token_rows(x, constant=False)
    shape = x.shape[0] * x.shape[1], x.shape[2] * x.shape[3]
    if rows.data_ptr() % 16 or stride % 8 or stride < shape[1]:
        rows, stride = x.clone(memory_format=torch.contiguous_format), shape[1]
    return rows.as_strided(shape, (stride, 1))


def _floats(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.float().contiguous()


class NativeSteps(Steps):
    """The scans take every call that has tokens. The other two steps take the rule as models call it."""

    def _is_usual(self) -> bool:
        """A float32 gate for each channel is read as float16, which is too coarse for a raw one."""
        wide_gate = self.g.dtype is torch.float32 and (self.scalar or self.gate == "given")
        dtypes = (self.g.dtype is torch.bfloat16 or wide_gate) and self.beta.dtype is not torch.float16
        return dtypes and self.options.l2norm and self.v.numel() > 0

    def reads_output(self) -> bool:
        return super().reads_output() and not self._is_usual()

    def _inputs(self) -> tuple[Any, ...]:
        options, g = self.options, self.g
        g = g.contiguous().view(-1, self.heads) if self.scalar else _matrix(g if g.itemsize == 2 else g.half())
        return (
            _matrix(self.q), _matrix(self.k), g, self.beta.contiguous(), _floats(self.a_log), _floats(self.dt_bias),
            _GATES[self.gate], options.scale, options.lower_bound, options.beta_scale,
        )  # fmt: skip

    def _tokens(self) -> tuple[Any, ...]:
        return dense(self.bounds), self.tokens, self.sequences

    def _scan(self, x: Tensor, state: Tensor | None, work: Work, *results: Tensor | None, backward: bool) -> None:
        switches = backward, self.options.v_first, not self.has_few_heads()
        extensions.CUDA.load().scan.default(_matrix(x), _floats(state), *work[:3], *results, *switches, *self._tokens())

    def prepare(self, work: Work) -> None:
        if self.scalar or not self._is_usual():
            return super().prepare(work)
        extensions.CUDA.load().prepare.default(*self._inputs(), *work[:3], *self._tokens())

    def scan(self, work: Work, o: Tensor, final: Tensor | None) -> None:
        if not self.v.numel():
            return super().scan(work, o, final)
        self._scan(self.v, self.initial, work, o, final, work.states, work.errors, backward=False)

    def scan_backward(
        self, work: Work, do: Tensor, dfinal: Tensor | None, dinitial: Tensor | None, dstates: Tensor, dupdates: Tensor
    ) -> None:
        if not self.v.numel():
            return super().scan_backward(work, do, dfinal, dinitial, dstates, dupdates)
        self._scan(do, dfinal, work, dupdates, dinitial, dstates, None, backward=True)

    def gradients(self, work: Work, o: Any, do: Tensor, dstates: Tensor, dupdates: Tensor, into: Gradients) -> None:
        if not self._is_usual():
            return super().gradients(work, o, do, dstates, dupdates, into)
        dg = into.dg if self.scalar or into.dg.itemsize == 2 else torch.empty_like(into.dg, dtype=torch.bfloat16)
        extensions.CUDA.load().gradients.default(
            *self._inputs(), _matrix(do), work.vectors, work.states, work.errors, dstates, dupdates,
            *into._replace(dg=dg), *self._tokens(),
        )  # fmt: skip
        if dg is not into.dg:
            into.dg.copy_(dg)


delta_rule = backend_of("native_delta_rule", NativeSteps)
