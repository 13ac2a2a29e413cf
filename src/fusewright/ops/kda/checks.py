"""Validation for the delta rule's entry points."""

import math
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.common import check_choice, check_companion, check_device, check_float
from fusewright.ops.kda.options import DeltaOptions
from fusewright.ops.packing import count_sequences

MAX_KEY_SIZE = 256


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_float(name, tensor)
        if tensor.dim() != 4 or 0 in tensor.shape[2:]:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be [batch, tokens, heads, head size]")
    check_companion("k", k, q.shape, "q", q)
    check_device("v", v, "q", q)
    if v.shape[:2] != q.shape[:2] or v.shape[2] % q.shape[2]:
        raise ValueError(
            f"v has shape {tuple(v.shape)}; it must have the batch and tokens of q, {tuple(q.shape)}, "
            "and a multiple of its heads"
        )
    if q.shape[3] > MAX_KEY_SIZE:
        raise ValueError(f"q has shape {tuple(q.shape)}; its head size may be at most {MAX_KEY_SIZE}")


def _check_gate_parameter(name: str, tensor: Tensor | None, count: int, raw_gate: bool, v: Tensor) -> None:
    if tensor is None:
        return
    if not raw_gate:
        raise ValueError(f"{name} is given, but only use_gate_in_kernel=True applies it; set that, or leave it out")
    check_float(name, tensor, 0)
    if tensor.numel() != count:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; for v of shape {tuple(v.shape)} it must be ({count},)"
        )
    check_device(name, tensor, "v", v)


def check_bound(lower_bound: float | None, safe_gate: bool) -> None:
    if lower_bound is not None and not -math.inf < lower_bound < 0:
        raise ValueError(f"lower_bound is {lower_bound}; it must be finite and negative, or None")
    if safe_gate and (lower_bound is None or lower_bound < -5):
        raise ValueError(f"lower_bound is {lower_bound}; safe_gate needs one in [-5, 0)")


def checked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scalar_gate: bool = False,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    l2norm: bool,
    raw_gate: bool,
    raw_beta: bool,
    allow_neg_eigval: bool,
    v_first: bool,
    cu_seqlens: Tensor | None,
    lower_bound: float | None = None,
    safe_gate: bool = False,
    entry_states: bool = False,
    chunk_size: int = 64,
    recurrent: bool = False,
    recompute: bool = False,
) -> tuple[Any, ...]:
    """Returns the arguments of a backend. The values of `cu_seqlens` are yet to be checked."""
    _check_heads(q, k, v)
    heads, size, width = v.shape[2], q.shape[3], v.shape[3]
    check_float("g", g)
    check_float("beta", beta)
    check_companion("g", g, v.shape[:3] if scalar_gate else (*v.shape[:3], size), "v", v)
    check_companion("beta", beta, v.shape[:3], "v", v)
    _check_gate_parameter("A_log", A_log, heads, raw_gate, v)
    _check_gate_parameter("dt_bias", dt_bias, heads if scalar_gate else heads * size, raw_gate, v)
    sequences = count_sequences(cu_seqlens, "q", q, check_values=False)
    states = (sequences, heads, width, size) if v_first else (sequences, heads, size, width)
    check_companion("initial_state", initial_state, states, "v", v)

    if isinstance(scale, Tensor):
        raise TypeError("scale is a tensor, which would get no gradient; pass a number, or multiply q by it")
    if scale is not None and not -math.inf < scale < math.inf:
        raise ValueError(f"scale is {scale}; it must be finite, or None")
    if allow_neg_eigval and not raw_beta:
        raise ValueError("allow_neg_eigval doubles beta's sigmoid, so it needs use_beta_sigmoid_in_kernel=True")
    if raw_gate:
        check_bound(lower_bound, safe_gate)
    check_choice("chunk_size", chunk_size, (16, 32, 64))
    if entry_states and torch.is_grad_enabled():
        raise ValueError("return_intermediate_states is for inference; call it under torch.no_grad()")
    options = DeltaOptions(
        scale=size**-0.5 if scale is None else float(scale),
        l2norm=bool(l2norm),
        raw_gate=bool(raw_gate),
        lower_bound=float(lower_bound or 0) if raw_gate else 0.0,
        beta_scale=(2.0 if allow_neg_eigval else 1.0) if raw_beta else 0.0,
        v_first=bool(v_first),
        final_state=bool(output_final_state),
        entry_states=bool(entry_states),
        chunk_size=int(chunk_size),
        recurrent=recurrent,
        recompute=bool(recompute),
    )
    return options, q, k, v, g[..., None] if scalar_gate else g, beta, A_log, dt_bias, initial_state, cu_seqlens
