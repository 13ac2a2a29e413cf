"""The public delta rules, under FLA's argument names: validation, then dispatch."""

from typing import Any

from torch import Tensor

from fusewright.ops.kda.checks import checked
from fusewright.runtime.dispatch import Backend, Op


def _op(name: str) -> Op:
    return Op(name, Backend("torch", 0, "fusewright.ops.kda.reference:delta_rule"))


CHUNK, RECURRENT = _op("chunk_kda"), _op("fused_recurrent_kda")
GATED_DELTA, RECURRENT_GATED_DELTA = _op("chunk_gated_delta_rule"), _op("fused_recurrent_gated_delta_rule")


def _run(op: Op, public: tuple[Any, ...], args: tuple[Any, ...]) -> Any:
    if op.guests and (result := op.offer(public, *args)) is not None:
        return result
    o, final_state, entry_states = op(*args)
    return (o, final_state) if entry_states is None else (o, final_state, entry_states)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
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
    transpose_state_layout: bool = False,
    cu_seqlens: Tensor | None = None,
    lower_bound: float | None = None,
    safe_gate: bool = False,
    return_intermediate_states: bool = False,
    chunk_size: int = 64,
    cp_context: Any = None,
    disable_recompute: bool = False,
    cu_seqlens_cpu: Tensor | None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    chunk_indices: Tensor | None = None,
) -> Any:
    """Kimi Delta Attention. Returns `(o, final_state)`, with o shaped like v and in its dtype.

    For each head and token: `S = exp(g)[:, None] * S`, `S += beta * outer(k, v - k @ S)`, `o = scale * q @ S`.

    Args:
        q, k: `[B, T, H, K]`, with K up to 256.
        v: `[B, T, HV, V]`. Value head j reads head `j // (HV // H)` of q and k.
        g: `[B, T, HV, K]`, the logarithm of the decay, so zero or negative.
        beta: `[B, T, HV]`.
        scale: by default `K ** -0.5`.
        initial_state: `[N, HV, K, V]` for N sequences. The final state is float32, or None unless it is asked for.
        use_qk_l2norm_in_kernel: q and k become `x / sqrt(sum(x²) + 1e-6)`.
        use_gate_in_kernel: g is raw. With `z = g + dt_bias` and `a = exp(A_log)` it becomes `-a * softplus(z)`, or
            `lower_bound * sigmoid(a * z)` if there is a lower bound. A_log is `[HV]` and dt_bias `[HV * K]`; absent
            means zero.
        use_beta_sigmoid_in_kernel: beta becomes `sigmoid(beta)`, or twice that with `allow_neg_eigval`.
        state_v_first, transpose_state_layout: either makes the states `[N, HV, V, K]`.
        cu_seqlens: `[N + 1]` boundaries of the sequences packed into a batch of 1.
        safe_gate: promises that g is at least -5. The result is the same without it.
        return_intermediate_states: under `no_grad`, a third result holds the state on entry to each chunk of
            `chunk_size` tokens: `[B, chunks, HV, K, V]`, in k's dtype.
        cp_context: must be None.
        disable_recompute, cu_seqlens_cpu, use_graph, max_num_seqs, chunk_indices: these only tune FLA.
    """
    public = (
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, use_gate_in_kernel, A_log,
        dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, transpose_state_layout, cu_seqlens,
        lower_bound, safe_gate, return_intermediate_states, chunk_size, cp_context, disable_recompute, cu_seqlens_cpu,
        use_graph, max_num_seqs,
        chunk_indices,
    )  # fmt: skip
    args = checked(
        q, k, v, g, beta, A_log=A_log, dt_bias=dt_bias, scale=scale, initial_state=initial_state,
        output_final_state=output_final_state, l2norm=use_qk_l2norm_in_kernel, raw_gate=use_gate_in_kernel,
        raw_beta=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
        v_first=state_v_first or transpose_state_layout, cu_seqlens=cu_seqlens, lower_bound=lower_bound,
        safe_gate=safe_gate, entry_states=return_intermediate_states, chunk_size=chunk_size, cp_context=cp_context,
    )  # fmt: skip
    return _run(CHUNK, public, args)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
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
    transpose_state_layout: bool = False,
    cu_seqlens: Tensor | None = None,
    lower_bound: float | None = None,
    safe_gate: bool = False,
    cp_context: Any = None,
    cu_seqlens_cpu: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """`chunk_kda` for decoding a token or a few. Unlike FLA's, it has gradients too."""
    public = (
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, use_gate_in_kernel, A_log,
        dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, transpose_state_layout, cu_seqlens,
        lower_bound,
        safe_gate, cp_context, cu_seqlens_cpu,
    )  # fmt: skip
    args = checked(
        q, k, v, g, beta, A_log=A_log, dt_bias=dt_bias, scale=scale, initial_state=initial_state,
        output_final_state=output_final_state, l2norm=use_qk_l2norm_in_kernel, raw_gate=use_gate_in_kernel,
        raw_beta=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
        v_first=state_v_first or transpose_state_layout, cu_seqlens=cu_seqlens, lower_bound=lower_bound,
        safe_gate=safe_gate, cp_context=cp_context,
    )  # fmt: skip
    return _run(RECURRENT, public, args)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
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
    transpose_state_layout: bool = False,
    cu_seqlens: Tensor | None = None,
    return_intermediate_states: bool = False,
    chunk_size: int = 64,
    cp_context: Any = None,
    disable_recompute: bool = False,
    cu_seqlens_cpu: Tensor | None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    chunk_indices: Tensor | None = None,
) -> Any:
    """`chunk_kda` with one gate for each head: g is `[B, T, HV]`, and dt_bias `[HV]`."""
    public = (
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, use_gate_in_kernel, A_log,
        dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, transpose_state_layout, cu_seqlens,
        return_intermediate_states, chunk_size, cp_context, disable_recompute, cu_seqlens_cpu, use_graph, max_num_seqs,
        chunk_indices,
    )  # fmt: skip
    args = checked(
        q, k, v, g, beta, A_log=A_log, dt_bias=dt_bias, scale=scale, initial_state=initial_state,
        output_final_state=output_final_state, l2norm=use_qk_l2norm_in_kernel, raw_gate=use_gate_in_kernel,
        raw_beta=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
        v_first=state_v_first or transpose_state_layout, cu_seqlens=cu_seqlens, scalar_gate=True,
        entry_states=return_intermediate_states, chunk_size=chunk_size, cp_context=cp_context,
    )  # fmt: skip
    return _run(GATED_DELTA, public, args)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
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
    transpose_state_layout: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """`chunk_gated_delta_rule` for decoding a token or a few."""
    public = (
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, use_gate_in_kernel, A_log,
        dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, transpose_state_layout, cu_seqlens,
    )  # fmt: skip
    args = checked(
        q, k, v, g, beta, A_log=A_log, dt_bias=dt_bias, scale=scale, initial_state=initial_state,
        output_final_state=output_final_state, l2norm=use_qk_l2norm_in_kernel, raw_gate=use_gate_in_kernel,
        raw_beta=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
        v_first=state_v_first or transpose_state_layout, cu_seqlens=cu_seqlens, scalar_gate=True,
    )  # fmt: skip
    return _run(RECURRENT_GATED_DELTA, public, args)
