"""The steps of the delta rule's passes, as launches of Triton kernels.

With G the running sum of the log-decay inside a chunk, G* its last row, and q and k normalised:

    Q̃ = Q ⊙ exp(G)    K̄ = K ⊙ exp(G)    K̃ = K ⊙ exp(G* - G)    D = exp(G*)
    A_ij = Σ_d Q_id K_jd exp(G_id - G_jd), j ≤ i      L_ij the same with K for Q, j < i      X = -L (I + βL)⁻¹
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.kda.kernels import tuning
from fusewright.ops.kda.kernels.gradients import delta_gradients
from fusewright.ops.kda.kernels.pair_gradients import delta_pair_gradients
from fusewright.ops.kda.kernels.prepare import delta_prepare
from fusewright.ops.kda.kernels.recurrent import delta_recurrence
from fusewright.ops.kda.kernels.scan import delta_scan, delta_scan_backward
from fusewright.ops.kda.kernels.tokens import clear_padding
from fusewright.ops.kda.options import DeltaOptions
from fusewright.runtime.device import read_facts
from fusewright.runtime.launch import Kernel, as_rows, ceil_div, next_power_of_2


class Work(NamedTuple):
    """The buffers between the steps. Each is `[slots, value heads, ...]`, with head sizes padded to powers of two."""

    decayed: Tensor
    """`[3, chunk, keys]`: Q̃, -K̄ and K̃."""
    mixing: Tensor
    """`[2, chunk, chunk]`: A and Xᵀ."""
    vectors: Tensor
    """In float32: β, 1 / |q| and 1 / |k| for each token, then D."""
    states: Any
    """`[keys, values]`: S on entry. None if nothing will read it."""
    errors: Any
    """`[values, chunk]`: E, by which v differs from the state's prediction. None without a backward pass."""


class Gradients(NamedTuple):
    dq: Tensor
    """For each value head, like dk."""
    dk: Tensor
    dv: Tensor
    dg: Tensor
    dbeta: Tensor
    partials: Tensor | None
    """`[slots, value heads, 2, gates]` in float32: each chunk's share for `dt_bias`, and by channel for `A_log`."""


def token_rows(x: Tensor, constant: bool = True) -> tuple[Tensor, int]:
    """A row of adjacent heads for each token. A `constant` spacing is compiled in, so it must not follow the tokens."""
    width = x.shape[2] * x.shape[3]
    if x.is_contiguous():
        return x, width
    rows, stride = as_rows(x.flatten(2))
    return (rows.contiguous(), width) if constant and stride > 16 * width else (rows, stride)


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _product_dtype(q: Tensor, k: Tensor, v: Tensor) -> torch.dtype:
    """v's, also if q and k are float32, as an l2norm leaves them under autocast. Any other mix takes float32."""
    return v.dtype if q.dtype in (v.dtype, torch.float32) and k.dtype in (v.dtype, torch.float32) else torch.float32


class Steps:
    """One call's inputs and sizes. Nothing is launched or copied until a step is asked for."""

    def __init__(self, options: DeltaOptions, tensors: Sequence[Any]) -> None:
        self.options = options
        self.q, self.k, self.v, self.g, self.beta, self.a_log, self.dt_bias, self.initial, self.bounds = tensors
        self.batch, self.tokens, self.heads, _ = self.v.shape
        self.key, self.value = int(self.q.shape[3]), int(self.v.shape[3])
        self.keys, self.values = max(16, next_power_of_2(self.key)), max(16, next_power_of_2(self.value))
        self.sequences = self.batch if self.bounds is None else self.bounds.shape[0] - 1
        self.dtype, self.scalar = _product_dtype(self.q, self.k, self.v), bool(self.g.shape[3] != self.key)
        self.gate = "given" if not options.raw_gate else "bounded" if options.lower_bound else "softplus"
        self.plan = tuning.plan(self.v.device, self.dtype.itemsize, self.keys, self.values, int(options.chunk_size))
        self.chunk = chunk = self.plan.chunk
        packed = self.tokens // chunk + self.sequences
        self.slots = self.batch * ((self.tokens + chunk - 1) // chunk) if self.bounds is None else packed

    def buffer(self, *sizes: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.v.new_empty((self.slots, self.heads, *sizes), dtype=dtype or self.dtype)

    def new_work(self, states: bool, errors: bool) -> Work:
        return Work(
            self.buffer(3, self.chunk, self.keys),
            self.buffer(2, self.chunk, self.chunk),
            self.buffer(3 * self.chunk + self.keys, dtype=torch.float32),
            self.buffer(self.keys, self.values) if states else None,
            self.buffer(self.values, self.chunk) if errors else None,
        )

    def new_state(self) -> Tensor:
        sizes = (self.value, self.key) if self.options.v_first else (self.key, self.value)
        return self.v.new_empty((self.sequences, self.heads, *sizes), dtype=torch.float32)

    def reads_output(self) -> bool:
        """Whether `gradients` needs o."""
        return self.options.l2norm

    def has_few_heads(self) -> bool:
        """Whether a scan with a program for each sequence and head would leave much of the GPU idle."""
        return bool(2 * self.sequences * self.heads <= read_facts(self.v.device).multiprocessors)

    def _activation(self) -> dict[str, Any]:
        return {
            "HEADS": self.heads, "GROUP": self.heads // self.q.shape[2], "KEY": self.key, "KEYS": self.keys,
            "GATE": self.gate, "SCALAR": self.scalar, "L2NORM": self.options.l2norm,
        }  # fmt: skip

    def _by_chunk(
        self, kernel: Kernel, cut: tuning.Cut, *tensors: Tensor | None, each: int = 1, **constants: Any
    ) -> None:
        (q, q_stride), (k, k_stride), (g, g_stride) = token_rows(self.q), token_rows(self.k), token_rows(self.g)
        kernel.configure(
            cut.warps, **self._activation(), CHUNK=self.chunk, LEVELS=self.chunk.bit_length() - 1,
            PRECISION=self.plan.precision, Q_STRIDE=q_stride, K_STRIDE=k_stride, G_STRIDE=g_stride, **constants,
            PTX=self.plan.ptx, SLICE=cut.slice, NUM_STAGES=cut.stages,
        )(
            self.slots * self.heads * each, q, k, g, *map(dense, (self.a_log, self.dt_bias, self.bounds)), *tensors,
            self.tokens, self.sequences, self.options.scale, self.options.lower_bound,
        )  # fmt: skip

    def _by_sequence(
        self, kernel: Kernel, x: Tensor, state: Tensor | None, work: Work, *results: Tensor | None
    ) -> None:
        (x, stride), cut = token_rows(x), self.plan.narrow_scan if self.has_few_heads() else self.plan.scan
        kernel.configure(
            cut.warps, HEADS=self.heads, KEY=self.key, KEYS=self.keys, VALUE=self.value, VALUES=self.values,
            CHUNK=self.chunk, PRECISION=self.plan.precision, V_FIRST=self.options.v_first, STRIDE=stride,
            SLICE=cut.slice, PTX=self.plan.ptx, NUM_STAGES=cut.stages,
        )(
            self.sequences * self.heads * (self.values // cut.slice),
            x, dense(state), dense(self.bounds), *work[:3], *results, self.tokens,
        )  # fmt: skip

    def prepare(self, work: Work) -> None:
        beta, beta_scale = self.beta.contiguous(), self.options.beta_scale
        mild = -5 <= self.options.lower_bound < 0 and self.options.l2norm and self.dtype is torch.bfloat16
        self._by_chunk(delta_prepare, self.plan.prepare, beta, *work[:3], BETA_SCALE=beta_scale, MILD=mild)

    def scan(self, work: Work, o: Tensor, final: Tensor | None) -> None:
        self._by_sequence(delta_scan, self.v, self.initial, work, o, final, work.states, work.errors)

    def scan_backward(
        self, work: Work, do: Tensor, dfinal: Tensor | None, dinitial: Tensor | None, dstates: Tensor, dupdates: Tensor
    ) -> None:
        self._by_sequence(delta_scan_backward, do, dfinal, work, dinitial, dstates, dupdates)

    def gradients(self, work: Work, o: Any, do: Tensor, dstates: Tensor, dupdates: Tensor, into: Gradients) -> None:
        (do, do_stride), (v, v_stride) = token_rows(do), token_rows(self.v)
        dpairs = None if self.scalar else self.buffer(self.chunk, self.chunk)
        # The log-decay's gradient waits for the second kernel in dg's memory, unless that would round it further.
        dlogs = into.dg if self.scalar or into.dg.dtype is self.dtype else torch.empty_like(into.dg, dtype=self.dtype)
        self._by_chunk(
            delta_gradients, self.plan.gradients, v, self.beta.contiguous(), o, do, *work[2:], dstates, dupdates,
            *into._replace(dg=dlogs), dpairs, BETA_SCALE=self.options.beta_scale, VALUE=self.value, VALUES=self.values,
            V_STRIDE=v_stride, DOUT_STRIDE=do_stride,
        )  # fmt: skip
        if not self.scalar:
            self._by_chunk(
                delta_pair_gradients, self.plan.pairs, work.vectors, dpairs, dlogs, into.dq, into.dk, into.dg,
                into.partials, each=ceil_div(self.key, self.plan.pairs.slice),
            )  # fmt: skip

    def decode(self, o: Tensor, final: Tensor | None) -> None:
        inputs, strides = zip(*(token_rows(x, constant=False) for x in (self.q, self.k, self.v, self.g)), strict=True)
        cut = tuning.recurrence(self.keys, self.values, self.options.v_first)
        delta_recurrence.configure(
            cut.warps, **self._activation(), VALUE=self.value, BETA_SCALE=self.options.beta_scale,
            V_FIRST=self.options.v_first, SLICE=cut.slice,
        )(
            self.sequences * self.heads * ceil_div(self.value, cut.slice),
            *inputs, *map(dense, (self.beta, self.a_log, self.dt_bias, self.initial, self.bounds)), o, final,
            self.tokens, *strides, self.options.scale, self.options.lower_bound,
        )  # fmt: skip

    def clear_padding(self, *tensors: Tensor) -> None:
        if self.bounds is not None and self.tokens:
            for x in tensors:
                programs, width = min(ceil_div(x.numel(), 4096), 256), x.numel() // self.tokens
                launch = clear_padding.configure(4, BLOCK=4096)
                launch(programs, x, dense(self.bounds), self.tokens, self.sequences, width)
