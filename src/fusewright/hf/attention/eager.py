"""Finds a soft cap and sinks in a model's eager attention function, which is their definition. SDPA has neither."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import nn

from fusewright.hf import probe, rebind
from fusewright.hf.recipe import Declined
from fusewright.ops.attention import reference
from fusewright.ops.attention.options import AttentionOptions
from fusewright.ops.attention.pattern import Pattern

_TENSORS = ["module", "query", "key", "value", "attention_mask"]
_SIGNS = frozenset({"tanh", "cat", "logsumexp"})
"""A function that names none of these has nothing that SDPA lacks."""
_KNOWN = frozenset({*_TENSORS, "dropout", "scaling", "softcap", "s_aux"})
_OPERATORS = "bmm tanh _softmax max amax logsumexp sigmoid repeat repeat_interleave"
_CAP, _SCALE = 1.7, 0.6


class Source(NamedTuple):
    name: str
    is_argument: bool
    """Or else an attribute of the module."""


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    softcap: Source | None
    sinks: Source | None
    others: frozenset[str]
    """The names of any other arguments that it may read."""

    def options(self, module: nn.Module, given: dict[str, Any]) -> list[Any]:
        """A call's soft cap and sinks."""
        return [
            None if source is None else given.get(source.name) if source.is_argument else getattr(module, source.name)
            for source in (self.softcap, self.sinks)
        ]

    def unknown(self, given: dict[str, Any]) -> str | None:
        return next(iter([name for name in given if name in self.others and given[name] is not None]), None)


def _agrees(found: Definition, module: nn.Module, heads: int, groups: int, is_set: bool, scale: float) -> bool:
    """On a stand-in, in which each possible source has a value of its own."""
    copy = probe.stand_in(module, lambda name, child: probe.shell(child)).eval()
    q, k, v = (probe.random_leaf(2, count, 5, 8, scale=scale) for count in (heads, heads // groups, heads // groups))
    given: dict[str, Any] = {"softcap": _CAP, "s_aux": probe.random_leaf(heads)} if is_set else {}
    if found.softcap and not found.softcap.is_argument:
        setattr(copy, found.softcap.name, 2 * _CAP)
    if not probe.takes_keywords(found.function):
        given = {name: value for name, value in given.items() if name in probe.parameter_names(found.function)[0]}
    softcap, sinks = found.options(copy, given)
    seen = (torch.rand(2, 1, 5, 5) < 0.6) | torch.eye(5, dtype=torch.bool)
    seen[0, 0, 0] &= sinks is None  # With sinks, a query that sees nothing must give zeros.
    mask = torch.where(seen, 0, torch.finfo(torch.float32).min)
    with probe.Trace() as trace:
        y = found.function(copy, q, k, v, mask, dropout=0.0, scaling=_SCALE, **given)[0]
    trace.require_only(_OPERATORS)
    pattern = Pattern((2, 5, 5), q.device, False, seen)
    wanted = reference.attention(AttentionOptions(_SCALE, 0.0, softcap or 0.0), pattern, q, k, v, sinks)
    return probe.same_function(y, wanted.transpose(1, 2), [q, k, v, *([] if sinks is None else [sinks])])


def _guesses(function: Callable[..., Any], module: nn.Module) -> Iterator[Definition]:
    code = inspect.unwrap(function).__code__
    read = {*inspect.signature(function).parameters, *(one for one in code.co_consts if isinstance(one, str))}
    numbers = [name for name, value in probe.settings(module).items() if type(value) in (int, float)]
    caps = [Source(name, False) for name in numbers if name in code.co_names]
    sinks = [Source(name, False) for name, one in module._parameters.items() if one is not None and one.dim() == 1]
    for pair in product((None, Source("softcap", True), *caps), (None, Source("s_aux", True), *sinks)):
        yield Definition(function, *pair, frozenset(read - _KNOWN))


def _holds(guess: Definition, module: nn.Module) -> bool:
    groups = getattr(module, "num_key_value_groups", 1)
    heads = next((len(one) for one in module._parameters.values() if one is not None and one.dim() == 1), 2 * groups)
    try:
        return all(_agrees(guess, module, heads, groups, *trial) for trial in ((True, 1.0), (True, 3.0), (False, 1.0)))
    except Declined:
        raise
    except Exception:  # the model's own code, on inputs that it was not written for
        return False


def definition_of(module: nn.Module) -> Definition | None:
    """None for plain attention. It declines what it cannot prove."""
    for function in rebind.globals_used(type(module).forward).values():
        if inspect.isfunction(function) and probe.parameter_names(function)[0][:5] == _TENSORS:
            if _SIGNS.intersection(inspect.unwrap(function).__code__.co_names):
                if (found := next((one for one in _guesses(function, module) if _holds(one, module)), None)) is None:
                    raise Declined("it computes more than a softmax with a soft cap or sinks")
                return found if found.softcap or found.sinks else None
    return None
