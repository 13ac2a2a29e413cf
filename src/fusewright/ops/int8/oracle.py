"""Judges the int8 ops element by element against float64. It shares no code with a backend.

Each check takes an op's result and then its arguments. It returns the worst error as a share of what is allowed, and
raises `AssertionError` above 1.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FLOAT32 = 2.0**-24


def _number(scale: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(scale, device=like.device).detach().float().double()


def _per_row(scale: Any, x: Tensor) -> Tensor:
    """The scale of each row, as `[..., 1]` or one number."""
    if isinstance(scale, str):
        absmax = F.pad(x.abs(), (0, 1)).amax(-1, keepdim=True)
        absmax = absmax if scale == "token" else F.pad(absmax.flatten(), (0, 1)).max()
        return (absmax.clamp(min=float(torch.tensor(1e-5))) / 127).float().double()
    scale = _number(scale, x)
    return scale.reshape(()) if scale.numel() == 1 else scale.reshape(*x.shape[:-1], 1)


def _within(what: str, found: Tensor, wanted: Tensor, allowed: Tensor | float) -> float:
    if found.shape != wanted.shape:
        raise AssertionError(f"{what} has shape {tuple(found.shape)}, not {tuple(wanted.shape)}")
    shares = ((found.detach().double() - wanted).abs() / allowed).nan_to_num(torch.inf).flatten()
    if not shares.numel():
        return 0.0
    worst, at = shares.max(0)
    if worst > 1:
        raise AssertionError(
            f"{what} is wrong at {int((shares > 1).sum())} of {shares.numel()} elements; "
            f"element {int(at)} is {found.flatten()[at].item()}, not {wanted.flatten()[at].item()}"
        )
    return float(worst)


def _rounded(found: Tensor, steps: Tensor, slack: Tensor | float) -> float:
    """Only a value within `slack` of a tie may go either way."""
    if found.dtype is not torch.int8:
        raise AssertionError(f"the result is {found.dtype}, not int8")
    return _within("the int8 result", found, steps.clamp(-128, 127), 0.5 + slack)


def linear(
    found: Tensor,
    x: Tensor,
    weight: Tensor,
    weight_scale: Any,
    bias: Tensor | None = None,
    activation: str | None = None,
    input_scale: Any = "token",
    output_scale: Any = None,
    out_dtype: torch.dtype | None = None,
) -> float:
    values = x.detach().double()
    x_scale = _per_row(input_scale, values)
    if x.is_floating_point():
        values = (values / x_scale).float().round().clamp(-128, 127).double()
    y = values @ weight.double().T * x_scale * _number(weight_scale, x).flatten()
    slack = 8 * _FLOAT32 * (y.abs() if bias is None else y.abs() + bias.detach().abs()) + 1e-30
    y = y if bias is None else y + bias.detach()
    y = F.silu(y) if activation else y
    if output_scale is not None:
        return _rounded(found, y / _number(output_scale, x), 2 * slack / _number(output_scale, x))
    kind = torch.finfo(found.dtype)
    return _within("the result", found, y, y.abs().clamp(min=kind.tiny) * (kind.eps / 2) + 2 * slack)


def producer(formula: Callable[..., Tensor]) -> Callable[..., float]:
    """The check for an op that quantises `formula` of its arguments."""

    def check(found: tuple[Tensor, Tensor], scale: Any = "token", **arguments: Any) -> float:
        y = formula(**{name: t.detach().double() if isinstance(t, Tensor) else t for name, t in arguments.items()})
        wanted = _per_row(scale, y)
        flat = wanted[..., 0] if wanted.dim() else wanted
        return max(_within("the scale", found[1], flat, 1e-5 * flat), _rounded(found[0], y / wanted, 2e-3))

    return check


def rope(
    found: Tensor,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    input_scale: Any,
    output_scale: Any,
    interleaved: bool = False,
    half_tables: bool = False,
) -> float:
    pairs = cos.shape[-1] if half_tables else cos.shape[-1] // 2
    index = torch.arange(pairs, device=x.device)
    first, second = (2 * index, 2 * index + 1) if interleaved else (index, index + pairs)
    one, two = (index, index) if half_tables else (first, second)
    real, cos, sin = x.double() * _number(input_scale, x), cos.double().unsqueeze(-3), sin.double().unsqueeze(-3)
    y = real.clone()
    y[..., first] = real[..., first] * cos[..., one] - real[..., second] * sin[..., one]
    y[..., second] = real[..., second] * cos[..., two] + real[..., first] * sin[..., two]
    return _rounded(found, y / _number(output_scale, x), 1e-3)


def attention(
    found: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_scale: Any,
    v_scale: Any,
    causal: bool = False,
    mask: Tensor | None = None,
    starts: Tensor | None = None,
    lengths: Tensor | None = None,
    scale: float | None = None,
    q_scale: Any = 1.0,
    output_scale: Any = None,
    out_dtype: torch.dtype | None = None,
) -> float:
    """One sequence and head at a time. Unless the result is float32, the weights may be rounded to bfloat16."""
    (batch, heads, tokens, size), keys = q.shape, k.shape[2]
    queries = q.detach().double() * _number(q_scale, q) * (size**-0.5 if scale is None else scale)
    k, v = k.double() * _per_row(k_scale, k), v.double() * _per_row(v_scale, v)
    y, spread = queries.new_zeros(2, batch, heads, tokens, v.shape[3])
    for b, h in itertools.product(range(batch), range(heads)):
        start = 0 if starts is None else max(int(starts.expand(batch)[b]), 0)
        end = keys if lengths is None else min(max(int(lengths.expand(batch)[b]), 0), keys)
        shared = b, h // (heads // k.shape[1]), slice(start, end)
        logits = queries[b, h] @ k[shared].T
        if mask is not None:
            given = mask.expand(batch, heads, tokens, keys)[b, h, :, start:end]
            logits = logits + (given.double().log() if mask.dtype is torch.bool else given.double())
        if causal:
            logits = logits + torch.full_like(logits, -torch.inf).triu(end - start - tokens + 1)
        weights = logits.softmax(1).nan_to_num(0)
        y[b, h], spread[b, h] = weights @ v[shared], weights @ v[shared].abs()
    slack = spread * (2e-5 if torch.float32 in (q.dtype, found.dtype) else 2.0**-8) + 1e-30
    if output_scale is not None:
        return _rounded(found, y / _number(output_scale, q), slack / _number(output_scale, q))
    kind = torch.finfo(found.dtype)
    return _within("the result", found, y, y.abs().clamp(min=kind.tiny) * (kind.eps / 2) + slack)


def ternary_matmul(found: Tensor, x: Tensor, packed: Tensor) -> float:
    if found.dtype is not torch.int32:
        raise AssertionError(f"the result is {found.dtype}, not int32")
    weight = torch.cat([packed.double() // 4**quarter % 4 - 1 for quarter in range(4)])
    return _within("the result", found, x.double() @ weight[: x.shape[-1]], 0.5)
