"""Shapes and options at which the delta rules are tested and timed."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.case import Case, Draw, Use, describe, spans, widen
from fusewright.ops.kda.api import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)


def recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The definition, a token at a time."""
    dtype, group, transposed = v.dtype, v.shape[2] // q.shape[2], options.get("state_v_first")
    q, k, v, g, beta = map(widen, (q, k, v, g if g.dim() == 4 else g[..., None], beta))
    if options.get("use_qk_l2norm_in_kernel"):
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = q.repeat_interleave(group, 2) * options.get("scale", q.shape[3] ** -0.5), k.repeat_interleave(group, 2)
    if options.get("use_gate_in_kernel"):
        z = g + (0 if dt_bias is None else dt_bias.view(g.shape[2:]))
        rate, bound = 1 if A_log is None else A_log.exp().view(-1, 1), options.get("lower_bound")
        g = bound * (rate * z).sigmoid() if bound else rate * F.logsigmoid(-z)
    if options.get("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if options.get("allow_neg_eigval") else 1)

    outputs, finals = list(torch.zeros_like(v).unbind(1)), []
    for rows, start, end in spans(v, cu_seqlens):
        state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3])
        if initial_state is not None:
            state = widen(initial_state[rows].mT if transposed else initial_state[rows])
        for t in range(start, end):
            state = state * g[:, t, :, :, None].exp()
            error = v[:, t] - (k[:, t, :, :, None] * state).sum(2)
            state = state + k[:, t, :, :, None] * (beta[:, t, :, None] * error)[:, :, None]
            outputs[t] = (q[:, t, :, :, None] * state).sum(2)
        finals.append(state.mT if transposed else state)
    o = torch.stack(outputs, 1) if outputs else v
    return o.to(dtype), torch.cat(finals) if options.get("output_final_state") else None


def tolerance(name: str, dtype: torch.dtype) -> float:
    """FLA's in bfloat16, and a quarter of that in float16. It names none for `A_log`, which gets the gate's."""
    if dtype not in (torch.bfloat16, torch.float16):
        return 1e-5
    allowed = 0.005 if name.startswith("output") else 0.02 if name.split()[-1] in ("g", "beta", "A_log") else 0.008
    return allowed if dtype is torch.bfloat16 else allowed / 4


def delta_case(
    function: Any,
    *shape: int,
    use: Use = "test",
    values: tuple[int, int] | None = None,
    gate: str = "given",
    state: bool = False,
    bounds: tuple[int, ...] | None = None,
    forward_only: bool = False,
    **options: Any,
) -> Case:
    """`shape` is q's, and `values` v's heads and size. `gate` is "given", "softplus" or "bounded"."""
    batch, tokens, _, size = shape
    heads, width = values or shape[2:]
    channels = () if function in (chunk_gated_delta_rule, fused_recurrent_gated_delta_rule) else (size,)
    states = (
        len(bounds) - 1 if bounds else batch,
        heads,
        *((width, size) if "state_v_first" in options else (size, width)),
    )

    def inputs(draw: Draw) -> dict[str, Any]:
        made = {"q": draw.normal(*shape), "k": draw.normal(*shape), "v": draw.normal(batch, tokens, heads, width)}
        made |= {"g": draw.normal(batch, tokens, heads, *channels), "beta": draw.normal(batch, tokens, heads)}
        if gate == "given":
            made |= {"k": F.normalize(made["k"], dim=-1), "g": -(made["g"] - 3).exp(), "beta": made["beta"].sigmoid()}
        else:
            made["A_log"] = draw.normal(heads, std=0.5, dtype=torch.float32)
            made["dt_bias"] = draw.normal(heads * math.prod(channels), mean=-2.0, dtype=torch.float32)
        if state:
            made["initial_state"] = draw.normal(*states, dtype=torch.float32)
        made = {name: value.requires_grad_() for name, value in made.items()}
        return made | ({"cu_seqlens": torch.tensor(bounds, dtype=torch.int32, device=draw.device)} if bounds else {})

    shown: dict[str, Any] = {
        "values": values and "x".join(map(str, values)),
        "gate": gate != "given" and gate,
        "state": state,
    }
    shown |= {"bounds": bounds and ",".join(map(str, bounds)), **options, "forward": forward_only}
    if gate != "given":
        options |= dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
    options |= ({"lower_bound": -5.0} if gate == "bounded" else {}) | ({"output_final_state": True} if state else {})
    # Forward: q, k, v and g in, o out, and float32 states. Backward: those four and do in, and four gradients out.
    read, written = (
        batch * tokens * (2 * shape[2] * size + heads * (math.prod(channels) + width)),
        batch * tokens * heads * width,
    )
    elements = read + written + (4 * math.prod(states) if state else 0) + (0 if forward_only else 2 * read + written)
    label = describe(shape, {name: value for name, value in shown.items() if value})
    return Case(
        function, recurrence, label, inputs, options, use, elements, forward_only=forward_only, tolerance=tolerance
    )


_RACED: list[tuple[Any, dict[str, Any]]] = [
    (chunk_kda, {"gate": "softplus"}),
    (chunk_kda, {"gate": "bounded", "safe_gate": True}),
    (chunk_gated_delta_rule, {"gate": "softplus"}),
]
_LAYOUTS: list[dict[str, Any]] = [{}, {"state_v_first": True}]

CASES = [
    delta_case(chunk_kda, 2, 70, 2, 16, gate="softplus", state=True),
    delta_case(chunk_kda, 1, 130, 1, 64),
    delta_case(chunk_kda, 2, 37, 2, 12, values=(4, 20), gate="bounded", allow_neg_eigval=True, safe_gate=True),
    delta_case(chunk_kda, 1, 90, 2, 8, values=(2, 5), state=True, state_v_first=True, bounds=(0, 0, 4, 75, 75, 88)),
    delta_case(chunk_kda, 1, 40, 1, 256, values=(1, 64), gate="softplus", scale=0.5, chunk_size=16),
    delta_case(fused_recurrent_kda, 3, 1, 2, 16, values=(4, 8), gate="softplus", state=True, state_v_first=True),
    delta_case(fused_recurrent_kda, 1, 7, 2, 16, gate="bounded", state=True, bounds=(0, 1, 2, 2, 7)),
    delta_case(chunk_gated_delta_rule, 2, 70, 2, 16, values=(4, 24), state=True),
    delta_case(chunk_gated_delta_rule, 1, 50, 8, 8, gate="softplus", bounds=(2, 33, 50), chunk_size=32),
    delta_case(fused_recurrent_gated_delta_rule, 2, 3, 2, 12, values=(4, 20), gate="softplus", state=True),
    delta_case(chunk_kda, 2, 256, 4, 64, gate="softplus", use="cpu"),
    *(
        delta_case(function, *size, 32, 128, use="gpu", forward_only=forward_only, **options)
        for forward_only in (True, False)
        for size in ((4, 4096), (1, 16384))
        for function, options in _RACED
    ),
    *(
        delta_case(
            fused_recurrent_kda, 256, 1, 32, 128, gate="softplus", state=True, use="gpu", forward_only=True, **layout
        )
        for layout in _LAYOUTS
    ),
]
