"""The public delta rules, under FLA's argument names: validation, then dispatch."""

from typing import Any

import torch
from torch import Tensor

from fusewright.extensions.backends import extension_refusal
from fusewright.ops.kda import extensions
from fusewright.ops.kda.checks import MAX_KEY_SIZE, checked
from fusewright.ops.kda.options import DeltaOptions, needs_gradient
from fusewright.ops.kda.split import across_ranks
from fusewright.ops.packing import count_sequences
from fusewright.ops.split import Group, pieces_for
from fusewright.runtime.device import is_hopper
from fusewright.runtime.dispatch import Backend, Op
from fusewright.runtime.triton_support import opaque_refusal, triton_refusal


def _triton_refusal(options: DeltaOptions, *tensors: Any) -> str | None:
    if tensors[2].shape[3] > MAX_KEY_SIZE:
        return f"it takes value heads of up to {MAX_KEY_SIZE} channels, not {tensors[2].shape[3]}"
    if options.entry_states and torch.compiler.is_compiling():
        return "it does not return intermediate states under torch.compile"
    return triton_refusal(*tensors[:-1]) or opaque_refusal(tensors[-1])


def _native_refusal(options: DeltaOptions, *tensors: Any) -> str | None:
    q, k, v = tensors[:3]
    if not q.is_cuda or not is_hopper(q.device):
        return "it needs tensors on a Hopper GPU (sm_90)"
    if not q.dtype is k.dtype is v.dtype is torch.bfloat16 or q.shape[3] != 128 or v.shape[3] != 128:
        return "it takes bfloat16 q, k and v with heads of 128"
    if options.chunk_size != 64:
        return f"it takes chunks of 64, not {options.chunk_size}"
    return _triton_refusal(options, *tensors) or _extension_refusal(q)


_extension_refusal = extension_refusal(extensions.CUDA, "native")


def _op(name: str, native: bool = False) -> Op:
    return Op(
        name,
        *([Backend("native", 30, "fusewright.ops.kda.native:delta_rule", _native_refusal)] if native else []),
        Backend("triton", 20, "fusewright.ops.kda.passes:delta_rule", _triton_refusal),
        Backend("torch", 0, "fusewright.ops.kda.reference:delta_rule"),
    )


CHUNK, GATED_DELTA = _op("chunk_kda", native=True), _op("chunk_gated_delta_rule", native=True)
RECURRENT, RECURRENT_GATED_DELTA = _op("fused_recurrent_kda"), _op("fused_recurrent_gated_delta_rule")


def _run(
    op: Op, public: tuple[Any, ...], args: tuple[Any, ...], in_training: Op | None = None, group: Group = None
) -> Any:
    options, q, *_, initial, cu_seqlens = args
    if group is not None:
        pieces = pieces_for(group, q, cu_seqlens, initial is not None or options.final_state or options.entry_states)
        return across_ranks(in_training or op, pieces, *args[:-2]), None
    count_sequences(cu_seqlens, "q", q)
    if op.registered and (result := op.offer(public, *args)) is not None:
        return result
    o, final_state, entry_states = (in_training if in_training and needs_gradient(args[1:]) else op)(*args)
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
    recompute: bool = False,
    cp_context: Group = None,
    disable_recompute: bool = False,
    cu_seqlens_cpu: Tensor | None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    chunk_indices: Tensor | None = None,
    group: Group = None,
) -> Any:
    """Kimi Delta Attention. Returns `(o, final_state)`, with o shaped like v and in its dtype.

    For each head and token: `S = exp(g)[:, None] * S`, `S += beta * outer(k, v - k @ S)`, `o = scale * q @ S`.

    The state S is float32, `[K, V]`. Gradients reach q, k, v, g, beta, `A_log`, `dt_bias` and the initial state.

    Any decay is safe, however strong, and a gate that is not raw may be -inf. A decay below exp(-30) may count as
    exp(-30). Changing a later token to other finite values changes no bit of an earlier output. Any other NaN or
    infinity spoils its whole chunk, so mark such padding as padding.

    - The kernels' products take v's dtype if q and k have the same or are float32, and float32 otherwise. Their sums
      are float32. Autocast casts nothing, provided that `backward()` is called outside it.
    - The native backend is fastest with l2norm inside, and g and beta in bfloat16 or float32; a raw gate for each
      channel must be bfloat16. Otherwise only the two steps that walk along the sequence are CUDA, and Triton does
      the rest.
    - A new head count, head size or token stride compiles the Triton kernels again, but a token count does not. On
      the torch backend, `torch.compile` makes a few more graphs for short inputs, such as a single chunk.
    - For the backward pass the kernels keep the inputs, and buffers of seven times the size of v where K = V = 128
      in chunks of 64. Where Triton computes the gradients with l2norm inside, it keeps o too, so autograd then
      raises if o is changed in place.
    - The kernels' chunks have 32 tokens or fewer if the dtype is float32, a head has 32 channels or fewer, or the
      GPU is not a Hopper. The states, which are two of those seven, then take twice as much or more. Each sequence
      takes at least one whole chunk of buffers, so decode many short sequences with `fused_recurrent_kda`.
    - Long runs of one key with almost no decay magnify rounding. In bfloat16, runs of 64 with beta near 1 give the
      output a relative error of up to 0.03, about as in FLA. Gradients, and the output with beta at 1.9, reach 0.1.
      A gradient of a few numbers, such as `A_log`'s with one head, can be near zero and so have a large one.
    - Second derivatives and `torch.func` raise.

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
        cu_seqlens: `[N + 1]` boundaries of the sequences packed into a batch of 1. An empty sequence passes its state
            through. Tokens before the first boundary or after the last are padding: they may hold anything, and their
            outputs and gradients are zero.
        lower_bound: without `use_gate_in_kernel`, it is only a promise about g, as in FLA, and changes nothing.
        safe_gate: promises that g is at least -5, and is checked as FLA checks it. The result is the same without it.
        return_intermediate_states: under `no_grad`, a third result holds the state on entry to each chunk of
            `chunk_size` tokens: `[B, chunks, HV, K, V]`, in k's dtype. For packed sequences that waits for the
            device. Under `torch.compile` they come from the torch backend.
        recompute: the kernels keep only their inputs for the backward pass, which then repeats the forward pass.
            The results have the same bits. The torch backend does not use this option.
        group: the process group over which the sequences are split, in the order of its ranks. Each passes its own
            tokens, and `cu_seqlens` of the whole. No state is given or returned then.
        cp_context: FLA's name for it.
        disable_recompute, cu_seqlens_cpu, use_graph, max_num_seqs, chunk_indices: these only tune FLA, and change
            nothing here.
    """
    public = (
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, use_gate_in_kernel, A_log,
        dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, transpose_state_layout, cu_seqlens,
        lower_bound, safe_gate, return_intermediate_states, chunk_size, recompute, cp_context, disable_recompute,
        cu_seqlens_cpu, use_graph, max_num_seqs, chunk_indices, group,
    )  # fmt: skip
    args = checked(
        q, k, v, g, beta, A_log=A_log, dt_bias=dt_bias, scale=scale, initial_state=initial_state,
        output_final_state=output_final_state, l2norm=use_qk_l2norm_in_kernel, raw_gate=use_gate_in_kernel,
        raw_beta=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
        v_first=state_v_first or transpose_state_layout, cu_seqlens=cu_seqlens, lower_bound=lower_bound,
        safe_gate=safe_gate, entry_states=return_intermediate_states, chunk_size=chunk_size, recompute=recompute,
    )  # fmt: skip
    return _run(CHUNK, public, args, group=group or cp_context)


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
    cp_context: Group = None,
    cu_seqlens_cpu: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """`chunk_kda` for decoding, a token at a time in float32. If gradients are needed, it runs as `chunk_kda` does."""
    public = (
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, use_gate_in_kernel, A_log,
        dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, transpose_state_layout, cu_seqlens,
        lower_bound, safe_gate, cp_context, cu_seqlens_cpu,
    )  # fmt: skip
    args = checked(
        q, k, v, g, beta, A_log=A_log, dt_bias=dt_bias, scale=scale, initial_state=initial_state,
        output_final_state=output_final_state, l2norm=use_qk_l2norm_in_kernel, raw_gate=use_gate_in_kernel,
        raw_beta=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
        v_first=state_v_first or transpose_state_layout, cu_seqlens=cu_seqlens, lower_bound=lower_bound,
        safe_gate=safe_gate, recurrent=True,
    )  # fmt: skip
    return _run(RECURRENT, public, args, CHUNK, cp_context)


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
    recompute: bool = False,
    cp_context: Group = None,
    disable_recompute: bool = False,
    cu_seqlens_cpu: Tensor | None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    chunk_indices: Tensor | None = None,
    group: Group = None,
) -> Any:
    """`chunk_kda` with one gate for each head: g is `[B, T, HV]`, and dt_bias `[HV]`."""
    public = (
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, use_gate_in_kernel, A_log,
        dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, transpose_state_layout, cu_seqlens,
        return_intermediate_states, chunk_size, recompute, cp_context, disable_recompute, cu_seqlens_cpu, use_graph,
        max_num_seqs, chunk_indices, group,
    )  # fmt: skip
    args = checked(
        q, k, v, g, beta, A_log=A_log, dt_bias=dt_bias, scale=scale, initial_state=initial_state,
        output_final_state=output_final_state, l2norm=use_qk_l2norm_in_kernel, raw_gate=use_gate_in_kernel,
        raw_beta=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
        v_first=state_v_first or transpose_state_layout, cu_seqlens=cu_seqlens, scalar_gate=True,
        entry_states=return_intermediate_states, chunk_size=chunk_size, recompute=recompute,
    )  # fmt: skip
    return _run(GATED_DELTA, public, args, group=group or cp_context)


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
        v_first=state_v_first or transpose_state_layout, cu_seqlens=cu_seqlens, scalar_gate=True, recurrent=True,
    )  # fmt: skip
    return _run(RECURRENT_GATED_DELTA, public, args, in_training=GATED_DELTA)
