"""Replaces a function `f(q, k, v, g, beta, ...) -> (o, state)` that is found to compute the delta rule."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.hf import probe
from fusewright.hf.delta.documents import Documents
from fusewright.hf.delta.function import FusedFunction, parameters, unusual
from fusewright.hf.delta.gate import DeferredGate
from fusewright.hf.recipe import Declined
from fusewright.ops.kda import api
from fusewright.ops.kda.checks import MAX_KEY_SIZE
from fusewright.ops.packing import end_to_end

_TENSORS = ("q", "k", "v", "g", "beta")
_FORGET = -30.0
"""A log-decay that leaves 1e-13 of the state, far below float32's rounding."""


def is_rule(value: Any) -> bool:
    return parameters(value)[3:5] == ["g", "beta"] and not value.__module__.startswith("fusewright.")


class _Case(NamedTuple):
    tokens: int
    key_scale: float
    value_scale: float
    gate_scale: float
    l2norm: bool = True
    initial: bool = True
    group: int = 1


_CASES = (
    _Case(67, 1.0, 1.0, 0.1),  # longer than a chunk
    _Case(5, 1e-3, 1e4, 8.0, initial=False),  # shows the l2norm's epsilon, and clamps
    _Case(1, 0.3, 1e-3, 1.0, l2norm=False),
    _Case(3, 100.0, 1.0, 1.0, group=2),
)


class FusedRule(FusedFunction):
    what = "delta rule"
    understood = ("initial_state", "output_final_state", "use_qk_l2norm_in_kernel", "chunk_size")
    foreign = (
        *("scale", "cu_seqlens", "cp_context", "state_v_first", "transpose_state_layout"),
        *("use_gate_in_kernel", "use_beta_sigmoid_in_kernel"),
    )

    def __init__(self, stock: Callable[..., Any]) -> None:
        super().__init__(stock, _TENSORS)
        for per_channel in (False, True):
            self.per_channel = per_channel
            if all(map(self._agrees, _CASES)):
                return
        raise Declined(f"its {self.definition.__name__} computes neither KDA nor the gated delta rule on a CPU")

    def __str__(self) -> str:
        return "chunk_kda" if self.per_channel else "chunk_gated_delta_rule"

    def _agrees(self, case: _Case) -> bool:
        shape, size, width = (2, case.tokens, 2 * case.group), 8, 6
        q, k = (probe.random_leaf(2, case.tokens, 2, size, scale=case.key_scale) for _ in range(2))
        v = probe.random_leaf(*shape, width, scale=case.value_scale)
        g = (-case.gate_scale * torch.rand((*shape, size) if self.per_channel else shape).float()).requires_grad_()
        beta = (2 * torch.rand(shape).float()).requires_grad_()
        state = probe.random_leaf(2, shape[2], size, width, scale=case.value_scale) if case.initial else None
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": case.l2norm}
        try:
            found = self.definition(q, k, v, g=g, beta=beta, **options)
        except Exception:
            return case.group > 1  # then the layer repeats the heads itself
        wanted = self.run({"q": q, "k": k, "v": v, "g": g, "beta": beta, **options}, None)
        leaves = [x for x in (q, k, v, g, beta, state) if x is not None]
        return len(found) == 2 and all(map(probe.same_function, found, wanted, [leaves] * 2))

    def refusal(self, given: dict[str, Any], documents: Documents | None) -> str | None:
        q, k, v, g, beta = [given[name] for name in _TENSORS]
        g = g.raw if isinstance(g, DeferredGate) else g
        if reason := unusual([q, k, v, g, beta, given.get("initial_state")], documents):
            return reason
        if q.dim() != 4 or v.dim() != 4 or q.shape != k.shape or beta.shape != v.shape[:3]:
            return "its tensors are not [batch, tokens, heads, ...]"
        if g.shape != ((*beta.shape, q.shape[3]) if self.per_channel else beta.shape):
            return "its gate is broadcast"
        if q.shape[3] > MAX_KEY_SIZE:
            return f"its keys have more than {MAX_KEY_SIZE} channels"
        if documents is not None and (q.shape[0] != documents.rows or q.shape[1] != documents.tokens):
            return "it is given only some of the tokens, as in speculative decoding"
        return None

    def run(self, given: dict[str, Any], documents: Documents | None) -> tuple[Tensor, Any]:
        q, k, v, g, beta = [given[name] for name in _TENSORS]
        starts, bounds = (None, None) if documents is None else (documents.starts, documents.bounds)
        options: dict[str, Any] = {
            "output_final_state": bool(given.get("output_final_state")),
            "use_qk_l2norm_in_kernel": bool(given.get("use_qk_l2norm_in_kernel")),
        }
        if isinstance(g, DeferredGate) and starts is None and g.is_pending():
            options, g = options | g.options, g.raw
        elif isinstance(g, DeferredGate):
            g = g.compute()
        if starts is not None:
            g = g.masked_fill(starts.to(g.device).reshape(*starts.shape, *[1] * (g.dim() - 2)), _FORGET)
        state = given.get("initial_state")
        if state is not None and torch.is_grad_enabled():
            state = state.clone()  # the cache overwrites it before the backward pass

        op: Callable[..., Any]
        if documents is not None and documents.pieces is not None:
            options, bounds = options | {"group": documents.pieces}, None
        if q.shape[1] == 1 and "group" not in options:
            op = api.fused_recurrent_kda if self.per_channel else api.fused_recurrent_gated_delta_rule
        else:
            op = api.chunk_kda if self.per_channel else api.chunk_gated_delta_rule
        if documents is None or bounds is None:
            o, final = op(q, k, v, g, beta, initial_state=state, **options)
            return o.to(q.dtype), final

        # A cache holds a state for each row, and the op one for each document.
        bounds = bounds.to(q.device)
        if state is not None:
            empty = state.new_zeros((bounds.shape[0] - 1, *state.shape[1:]))
            state = empty.index_copy(0, documents.sequence_at(0, bounds), state)
        o, final = op(*map(end_to_end, (q, k, v, g, beta)), initial_state=state, cu_seqlens=bounds, **options)
        if final is not None:
            final = final.index_select(0, documents.sequence_at(documents.tokens - 1, bounds))
        return o.reshape(v.shape).to(q.dtype), final
