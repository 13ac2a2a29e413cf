"""Attention functions with the signature of transformers' `AttentionInterface`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import watchers
from fusewright.hf.attention.eager import Definition
from fusewright.hf.attention.long_mask import LongMask
from fusewright.hf.attention.masks import Runs, runs_of, without_blind_queries
from fusewright.hf.placeholder import computed
from fusewright.hf.recipe import UNUSUAL, is_plain
from fusewright.hf.sharded import engine_of
from fusewright.ops.attention import choice, cudnn_faults
from fusewright.ops.attention.api import attention
from fusewright.ops.attention.options import LARGEST_HEAD
from fusewright.ops.attention.split import across_ranks
from fusewright.ops.common import autocast_operands
from fusewright.runtime.decisions import note
from fusewright.runtime.device import may_wait
from fusewright.runtime.dispatch import forced_backend, trace_constant, under_transform
from fusewright.runtime.errors import PatchError

EAGER = "attention, in the model's eager code"
_BLIND = "under a mask of floats, a query that sees no key gets the mean of all values"
_LEAST_QUERIES = 256
"""With fewer, the host's time to read a mask is more than the hidden keys cost."""


def _first_given(options: dict[str, Any], *names: str) -> str | None:
    """Of these, or of the arguments that change the result and that `attention` lacks."""
    given = [name for name, value in options.items() if value is not None]
    return next(iter([name for name in given if name in (*names, "cache") or name.endswith("indices")]), None)


def _is_readable(q: Any, k: Any, v: Any) -> bool:
    return is_plain(q) and is_plain(k) and is_plain(v) and q.is_cuda == k.is_cuda and not under_transform()


def _read(q: Any, k: Any, v: Any, mask: Any, has_sdpa: bool) -> Runs | str:
    """The mask as runs of keys, or why it is better kept whole."""
    if not (_is_readable(q, k, v) and may_wait(q)):
        return "the mask cannot be read in traced code"
    if has_sdpa and forced_backend() in ("torch", "sdpa"):
        return f"the {forced_backend()} backend is forced"
    if has_sdpa and (reason := choice.device_refusal(autocast_operands(q[:0])[0])):
        return f"skipping hidden keys takes our kernel, and {reason}"
    if q.shape[2] < _LEAST_QUERIES or (has_sdpa and max(q.shape[3], v.shape[3]) > LARGEST_HEAD):
        return f"skipping hidden keys pays from {_LEAST_QUERIES} tokens a row, with heads of up to {LARGEST_HEAD}"
    return runs_of(mask, q, k) or "the mask does not show each query one run of keys"


def _attended(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """`[batch, queries, heads, head size]`."""
    return attention(q, k, v, **options).transpose(1, 2).contiguous()


def _past_cudnn_faults(stock: Callable[..., Any], q: Any, k: Any, v: Any, mask: Any, kwargs: dict[str, Any]) -> Any:
    """The stock function. A query that sees no key gets zeros, as in float32, where cuDNN would show it every key."""
    if not (_is_readable(q, k, v) and cudnn_faults.may_reach_cudnn(q)):
        return stock(q, k, v, mask, **kwargs)
    opened = without_blind_queries(mask, q) if q.shape[2] > 1 and may_wait(q) else None
    if torch.is_grad_enabled():
        kwargs["dropout"] = cudnn_faults.with_own_plans(kwargs.get("dropout", 0.0))
    y, weights = stock(q, k, v, opened[0] if opened else mask, **kwargs)
    y = cudnn_faults.with_dense_gradient(y)
    return y.masked_fill(opened[1], 0) if opened else y, weights


def _positional(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return (*args, kwargs.pop("attention_mask")) if len(args) == 3 and "attention_mask" in kwargs else args


def instead_of_sdpa(stock: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Without a mask, the stock function already calls the fastest kernel."""
    if len(args := _positional(args, kwargs)) != 4:
        note("attention, in PyTorch's SDPA", "the model passes it other arguments than usual")
        return stock(module, *args, **kwargs)
    q, k, v, mask = args
    if mask is None:
        note("attention, in PyTorch's SDPA")
    else:
        lacking = _first_given(kwargs, "softcap", "s_aux", "position_bias")
        runs = f"the meaning of {lacking} is not known" if lacking else _read(q, k, v, mask, True)
        if isinstance(runs, Runs) and (mask.dtype is torch.bool or runs.blind is None):
            return _attended(
                q, k, v, plan=runs.plan, dropout=kwargs.get("dropout", 0.0), scale=kwargs.get("scaling")
            ), None
        note("attention, in PyTorch's SDPA with the whole mask", runs if isinstance(runs, str) else _BLIND)
    return _past_cudnn_faults(partial(stock, module), q, k, v, mask, kwargs)


@trace_constant
def is_context_parallel() -> bool:
    """Inside PyTorch's `context_parallel`, which Accelerate uses. It replaces SDPA for the whole process."""
    return engine_of(torch.nn.functional.scaled_dot_product_attention) == "torch.distributed"


def in_replaced_sdpa(
    definition: Definition | None, stock: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """Other code has put its function in SDPA's place, which may reach other ranks. So no call goes past it."""
    has_options = definition is not None and any(one is not None for one in definition.options(module, kwargs))
    if has_options and is_context_parallel():
        raise PatchError(
            "PyTorch's context parallelism takes only plain SDPA, with no soft cap or sinks; use DeepSpeed's sequence "
            "parallelism, or sequence_group="
        )
    if definition is not None and has_options:
        return as_defined(definition, stock, module, *args, **kwargs)
    note("attention, in the function that has replaced PyTorch's SDPA")
    return stock(module, *args, **kwargs)


def with_whole_mask(function: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = computed((args, kwargs))
    return function(module, *args, **kwargs)


def over_long_rows(
    definition: Definition | None, function: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """Takes a call with a `LongMask`, and leaves any other to `function`."""
    if not isinstance(mask := args[3] if len(args) > 3 else kwargs.get("attention_mask"), LongMask):
        return function(module, *args, **kwargs)
    args, config = _positional(args, kwargs), getattr(module, "config", None)
    if definition is None:
        softcap, sinks, lacking = None, None, _first_given(kwargs, "softcap", "s_aux", "position_bias")
    else:
        (softcap, sinks), lacking = definition.options(module, kwargs), definition.unknown(kwargs)
    is_read = getattr(config, "_attn_implementation", None) == "eager" and wants_weights(config, kwargs)
    if lacking or is_read or len(args) != 4 or mask.value is not None or not _is_readable(*args[:3]):
        return with_whole_mask(function, module, *args, **kwargs)
    options = {"dropout": kwargs.get("dropout", 0.0), "scale": kwargs.get("scaling"), "softcap": softcap}
    return across_ranks(mask.split, *args[:3], sinks, plan=mask.plan, **options).transpose(1, 2).contiguous(), None


def as_defined(definition: Definition, sdpa: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Takes SDPA's masks. transformers' own function for it would drop a soft cap and sinks."""
    softcap, sinks = definition.options(module, kwargs)
    if (softcap is None and sinks is None) or definition.unknown(kwargs):
        return sdpa(module, *args, **kwargs)
    return attention_forward(module, *args, **kwargs | {"softcap": softcap, "s_aux": sinks})


def wants_weights(config: Any, given: dict[str, Any]) -> bool:
    return bool(given.get("output_attentions") or getattr(config, "output_attentions", False))


def instead_of_eager(definition: Definition, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    args, (softcap, sinks) = _positional(args, kwargs), definition.options(module, kwargs)
    runs: Runs | str
    if wants_weights(getattr(module, "config", None), kwargs) or watchers.must_call(module):
        runs = "the call or a hook may read its weights"
    elif len(args) != 4 or kwargs.get("dropout") or not kwargs.get("scaling") or definition.unknown(kwargs):
        runs = "it has dropout, or other arguments than usual"
    elif not (is_plain(args[3]) and (sinks is None or is_plain(sinks))):
        runs = UNUSUAL
    else:
        runs = _read(*args, has_sdpa=False)
    if isinstance(runs, str):
        note(EAGER, runs)
        return definition.function(module, *args, **kwargs)
    q, k, v, mask = args
    y = _attended(q, k, v, plan=runs.plan, scale=kwargs["scaling"], softcap=softcap, sinks=sinks)
    if sinks is None and runs.blind is not None:
        note(f"{EAGER}, for padding on the left", _BLIND)
        count = runs.blind.shape[1]
        own = definition.function(module, q[:, :, :count], k, v, mask[:, :, :count], **kwargs)[0]
        y = torch.cat([own.where(runs.blind, y[:, :count]), y[:, count:]], 1)
    return y, None


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The implementation named "fusewright". It takes the masks that transformers makes for SDPA."""
    if name := _first_given(kwargs):
        raise NotImplementedError(
            f"fusewright's attention has no {name}; load this model with another attn_implementation"
        )
    mask, queries = attention_mask, query.shape[2]
    options: dict[str, Any] = {"dropout": dropout, "scale": scaling, "softcap": softcap, "sinks": s_aux}
    if mask is not None and position_bias is None:
        if isinstance(runs := _read(query, key, value, mask, softcap is None and s_aux is None), Runs):
            return _attended(query, key, value, plan=runs.plan, **options), None
    causal = (
        mask is None and queries > 1 and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    )
    if causal and key.shape[2] > queries:  # a static cache's first call: its later slots are empty
        key, value = key[:, :, :queries], value[:, :, :queries]
    if position_bias is not None:
        bias = position_bias[..., : key.shape[2]]
        mask = (
            bias if mask is None else torch.where(mask, bias, -torch.inf) if mask.dtype is torch.bool else bias + mask
        )
    if mask is not None and mask.is_floating_point():
        mask = autocast_operands(mask)[0]
    return _attended(query, key, value, causal=causal, mask=mask, **options), None
