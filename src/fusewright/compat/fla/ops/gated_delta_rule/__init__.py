"""The gated delta rule, with FLA's order of arguments."""

from typing import Any

from torch import Tensor

import fusewright as fw
from fusewright.compat.fla.ops._gate import gate_options
from fusewright.compat.fla.ops.cp import FLACPContext

__all__ = ["chunk_gated_delta_rule", "chunk_gdn", "fused_recurrent_gated_delta_rule", "fused_recurrent_gdn"]


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: FLACPContext | None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Any:
    """`fusewright.chunk_gated_delta_rule`, which also gets the further keywords, such as `use_gate_in_kernel`."""
    return fw.chunk_gated_delta_rule(
        q, k, v, g, beta, scale=scale, initial_state=initial_state, output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval, state_v_first=state_v_first, cu_seqlens=cu_seqlens, cp_context=cp_context,
        return_intermediate_states=return_intermediate_states, **gate_options(**kwargs),
    )  # fmt: skip


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`fusewright.fused_recurrent_gated_delta_rule`. Without g nothing decays, and without beta it is 1."""
    if gk is not None or gv is not None:
        raise NotImplementedError(
            "gk or gv is given, but this rule has one gate for each head. Pass beta by name, and for a gate on each "
            "key channel call fused_recurrent_kda"
        )
    if g is None and use_gate_in_kernel:
        raise ValueError("g is None, but use_gate_in_kernel needs the raw gate; pass it")
    g, beta = v.new_zeros(v.shape[:3]) if g is None else g, v.new_ones(v.shape[:3]) if beta is None else beta
    return fw.fused_recurrent_gated_delta_rule(
        q, k, v, g, beta, scale=scale, initial_state=initial_state, output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval, state_v_first=state_v_first, cu_seqlens=cu_seqlens,
        **gate_options(use_gate_in_kernel, A_log, dt_bias, **kwargs),
    )  # fmt: skip


chunk_gdn, fused_recurrent_gdn = chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
