"""The two passes of the gated delta rule, for code that wraps them in an autograd function of its own.

They pass each other no intermediate results. So `g` comes back as it was given, where FLA's is summed within chunks,
and `A` has FLA's shape but holds zeros. Hand both to the backward pass, and read neither.
"""

from typing import Any

import torch
from torch import Tensor

from fusewright.compat.fla._backward import gradients
from fusewright.compat.fla.ops.cp import FLACPContext
from fusewright.compat.fla.ops.gated_delta_rule import chunk_gated_delta_rule

__all__ = ["chunk_gated_delta_rule", "chunk_gated_delta_rule_bwd", "chunk_gated_delta_rule_fwd"]


def _refuse(**options: object) -> None:
    if given := [name for name, value in options.items() if value]:
        raise NotImplementedError(f"the two passes do not take {given[0]}; call chunk_gated_delta_rule, which does")


def chunk_gated_delta_rule_fwd(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float, initial_state: Tensor | None,
    output_final_state: bool, state_v_first: bool = False, cu_seqlens: Tensor | None = None,
    cp_context: FLACPContext | None = None, chunk_indices: Tensor | None = None, chunk_offsets: Tensor | None = None,
    use_gate_in_kernel: bool = False, A_log: Tensor | None = None, dt_bias: Tensor | None = None, chunk_size: int = 64,
    return_intermediate_states: bool = False, disable_recompute: bool = False, use_graph: bool = False,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """`g`, the result, `A`, the final and the initial state, and None for FLA's other four."""
    _refuse(
        cp_context=cp_context is not None, use_gate_in_kernel=use_gate_in_kernel,
        return_intermediate_states=return_intermediate_states,
    )  # fmt: skip
    o, state = chunk_gated_delta_rule(
        q, k, v, g, beta, scale, initial_state, output_final_state, state_v_first=state_v_first, cu_seqlens=cu_seqlens
    )
    kept = g.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return kept, o.contiguous(), k.new_zeros((*beta.shape, chunk_size)), state, initial_state, None, None, None, None


def chunk_gated_delta_rule_bwd(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, A: Tensor, scale: float, initial_state: Tensor | None,
    do: Tensor, dht: Tensor | None, state_v_first: bool = False, cu_seqlens: Tensor | None = None,
    cp_context: FLACPContext | None = None, chunk_indices: Tensor | None = None, use_gate_in_kernel: bool = False,
    g_input: Tensor | None = None, A_log: Tensor | None = None, dt_bias: Tensor | None = None, chunk_size: int = 64,
    w: Tensor | None = None, v_new: Tensor | None = None, h: Tensor | None = None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """The gradients of q, k, v, beta, g and the initial state, and None for those of the gate's two parameters."""
    _refuse(cp_context=cp_context is not None, use_gate_in_kernel=use_gate_in_kernel)

    def rule(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor, state: Tensor | None) -> Any:
        return chunk_gated_delta_rule(
            q, k, v, g, beta, scale, state, dht is not None, state_v_first=state_v_first, cu_seqlens=cu_seqlens
        )

    return *gradients(rule, (q, k, v, beta, g, initial_state), (do, dht)), None, None
