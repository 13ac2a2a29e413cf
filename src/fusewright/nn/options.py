"""Modules whose settings are a function's keyword options."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn


def options_of(function: Callable[..., Any], per_call: str = "") -> dict[str, Any]:
    """Its keyword-only defaults, without those named in `per_call`."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in per_call.split()}


class WithOptions(nn.Module):
    """Each option is an attribute, which may be changed between calls."""

    _defaults: dict[str, Any]

    def __init__(self, **options: Any) -> None:
        super().__init__()
        if unknown := sorted(options.keys() - self._defaults.keys()):
            raise TypeError(
                f"{type(self).__name__} has no option {unknown[0]}; it has {', '.join(self._defaults)}. "
                "Tensors and denominators come with each call"
            )
        self.__dict__.update(self._defaults | options)

    def _chosen(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def extra_repr(self) -> str:
        changed = self._chosen(self._defaults).items()
        return ", ".join(f"{name}={value!r}" for name, value in changed if value != self._defaults[name])
