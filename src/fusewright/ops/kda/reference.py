"""The delta rule in plain PyTorch, a chunk of tokens at a time: the backend of last resort.

With G the running sum of the log-decay g inside a chunk, G* its last row, and S the state on entry:

    L_ij = β_i Σ_d K_id K_jd exp(G_id - G_jd), j < i        [W, U] = (I + L)⁻¹ β [K ⊙ exp(G), V]
    A_ij =     Σ_d Q_id K_jd exp(G_id - G_jd), j ≤ i        R = U - W S
    O = (Q ⊙ exp(G)) S + A R                                S' = exp(G*) ⊙ S + (K ⊙ exp(G* - G))ᵀ R
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops import packing
from fusewright.ops.common import compute_dtype, without_autocast
from fusewright.ops.kda.options import DeltaOptions
from fusewright.ops.kda.scan import scan


def _decay(logarithm: Tensor) -> Tensor:
    """The floor is far below rounding, and keeps products out of the denormal range, where a CPU crawls."""
    return logarithm.clamp(min=-200.0 if logarithm.dtype is torch.float64 else -30.0).exp()


def _halves(x: Tensor, size: int) -> tuple[Tensor, ...]:
    """The first and the second halves of each block of `2 * size` rows."""
    return x.unflatten(-2, (x.shape[-2] // (2 * size), 2, size)).unbind(-3)


def _join(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first, second], -3).flatten(-4, -2)


def _scores(q: Tensor, k: Tensor, g: Tensor) -> tuple[Tensor, ...]:
    """A, L without β, G, and G* - G, of chunks `[..., C, K]`.

    Blocks of rows merge in pairs. Between the two halves the decay splits at their boundary, into sums of g that run
    up to it and on from it. So no exponent is positive, none holds a later token, and no sum is ever subtracted: a
    strong decay neither overflows, nor leaves the gate's gradient as the difference of large terms.
    """
    both = torch.stack([q, k])
    blocks = (both * k).sum(-1)[..., None, None]
    before, after, size = g, torch.zeros_like(g), 1
    while size < g.shape[-2]:
        (before1, before2), (after1, after2) = _halves(before, size), _halves(after, size)
        across = (_halves(both, size)[1] * _decay(before2)) @ (_halves(k, size)[0] * _decay(after1)).mT
        upper, lower = blocks.unflatten(-3, (blocks.shape[-3] // 2, 2)).unbind(-3)
        blocks = torch.cat([F.pad(upper, (0, size)), torch.cat([across, lower], -1)], -2)
        before = _join(before1, before2 + before1[..., -1:, :])
        after = _join(after1 + before2[..., -1:, :], after2)
        size *= 2
    return *blocks.squeeze(-3).unbind(0), before, after


def _chunked(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, starts: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs, the final states and the states on entry, of `[chunks, B, heads, C, ...]`."""
    scores, overlaps, before, after = _scores(q, k, g)
    from_entry, to_exit = _decay(before), k * _decay(after)
    sides = beta * torch.cat([k * from_entry, v], -1)
    solved = torch.linalg.solve_triangular(beta * overlaps, sides, upper=False, unitriangular=True)
    w, u = solved.split([k.shape[-1], v.shape[-1]], -1)
    whole = from_entry[..., -1, :, None]
    entries, residuals = scan(w, u, to_exit, whole, state, starts)
    parts = (to_exit, residuals, whole, entries)
    last = [part[-1] if starts is None else part[:, 0].index_select(0, starts[1:] - 1) for part in parts]
    return (q * from_entry) @ entries + scores @ residuals, last[0].mT @ last[1] + last[2] * last[3], entries


def _one_token(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The recurrence itself, on `[B, heads, 1, ...]`."""
    state = state * _decay(g).mT
    state = torch.addcmul(state, k.mT, beta * (v - k @ state))
    return q @ state, state


def _activated(
    options: DeltaOptions, tensors: list[Tensor], a_log: Tensor | None, dt_bias: Tensor | None
) -> list[Tensor]:
    q, k, v, g, beta = tensors
    if options.l2norm:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    if v.shape[2] != q.shape[2]:
        q, k = (x[:, :, :, None].expand(-1, -1, -1, v.shape[2] // q.shape[2], -1).flatten(2, 3) for x in (q, k))
    if options.raw_gate:
        z = g if dt_bias is None else g + dt_bias.to(g.dtype).reshape(g.shape[2:])
        rate = 1.0 if a_log is None else a_log.to(g.dtype).reshape(-1, 1).exp()
        if options.lower_bound:  # sigmoid's own derivative, y (1 - y), cancels where the gate nears its bound
            g = options.lower_bound * F.logsigmoid(rate * z).exp()
        else:
            g = -rate * F.softplus(z, threshold=40)
    return [q * options.scale, k, v, g, options.beta_scale * beta.sigmoid() if options.beta_scale else beta]


def _chunk_size(options: DeltaOptions, tokens: int, sequences: int) -> int:
    """Short sequences get short chunks, unless the caller sees the chunks or the compiler would specialise on them."""
    if options.entry_states or torch.compiler.is_compiling():
        return options.chunk_size
    return min(options.chunk_size, 1 << max(-(-tokens // sequences) - 1, 0).bit_length())


def delta_rule(
    options: DeltaOptions,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Returns the outputs, the final states or None, and the states on entry or None. g is `[B, T, HV, K or 1]`."""
    wide, (batch, length, heads, _) = compute_dtype(q.dtype, v.dtype), v.shape
    tensors, sequences = [x.to(wide) for x in (q, k, v, g, beta[..., None])], batch
    if cu_seqlens is not None:
        tokens, sequences = packing.locate(cu_seqlens, length), cu_seqlens.shape[0] - 1
        tensors = [tokens.only_real(x) for x in tensors]
    if initial is None:
        state = v.new_zeros((sequences, heads, k.shape[-1], v.shape[-1]), dtype=wide)
    else:
        state = (initial.mT if options.v_first else initial).to(wide)
    size, entries = _chunk_size(options, length, 1 if cu_seqlens is None else sequences), None

    with without_autocast(v):
        tensors = _activated(options, tensors, a_log, dt_bias)
        if cu_seqlens is None and length == 1 and not options.entry_states:
            o, final = _one_token(*(x.transpose(1, 2) for x in tensors), state)  # type: ignore[call-arg]
            o = o.transpose(1, 2)
        else:
            # Rows of zeros fill the chunks up. They leave the state as it is.
            if cu_seqlens is None:
                # The compiler would make one graph with padding and one without, so it always gets some.
                count, starts = (length if torch.compiler.is_compiling() else max(length - 1, 0)) // size + 1, None
                tensors = [F.pad(x, (0, 0, 0, 0, 0, count * size - length)) for x in tensors]
            else:
                count, starts, slots = packing.into_chunks(tokens, size)
                tensors = [x.new_zeros((1, count * size + 1, *x.shape[2:])).index_copy(1, slots, x) for x in tensors]
            tensors = [x[:, : count * size].unflatten(1, (count, size)).permute(1, 0, 3, 2, 4) for x in tensors]
            o, final, entries = _chunked(*(x.contiguous() for x in tensors), state, starts)  # type: ignore[call-arg]
            o = o.permute(1, 0, 3, 2, 4).flatten(1, 2)
            o = o[:, :length] if starts is None else F.pad(o, (0, 0, 0, 0, 0, 1)).index_select(1, slots)

    if entries is not None and options.entry_states:
        if starts is None:
            entries = entries[: (length + size - 1) // size]
        else:  # the chunks that hold a token. Their count is a shape, so this waits for the device.
            entries = entries[(slots[tokens.real] // size).unique()]
        entries = (entries.mT if options.v_first else entries).transpose(0, 1).to(k.dtype).contiguous()
    return (
        o.to(v.dtype).contiguous(),
        (final.mT if options.v_first else final).contiguous() if options.final_state else None,
        entries if options.entry_states else None,
    )
