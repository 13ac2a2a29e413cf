"""Runs a function on each transformers model of a given type that is made from now on.

transformers has no hook for that, so three methods of `PreTrainedModel` are wrapped, on first use.
"""

import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import nn

_actions: dict[str, Callable[[nn.Module], None]] = {}


class _Loading(threading.local):
    made: list[nn.Module] | None = None
    """The models that the running loader has constructed, or None outside a loader."""


_loading = _Loading()


def for_new_models(model_type: str, action: Callable[[nn.Module], None]) -> None:
    """It replaces an earlier action for that type."""
    _wrap_transformers()
    _actions[model_type] = action


def _act_on(model: nn.Module) -> None:
    action = _actions.get(getattr(model.config, "model_type", ""))
    if action is not None and _loading.made is not None:
        _loading.made.append(model)
    elif action is not None:
        action(model)


def _deferring(load: Callable[..., Any]) -> Callable[..., Any]:
    """A loader goes on to quantise, shard or replace modules, so its models wait until it has finished."""

    @wraps(load)
    def loader(*args: Any, **kwargs: Any) -> Any:
        outer, made = _loading.made, list[nn.Module]()
        _loading.made = made
        try:
            result = load(*args, **kwargs)
        finally:
            _loading.made = outer
        for model in reversed(made):  # the outermost first, so that a whole model is seen at once
            _act_on(model)
        return result

    return loader


@cache
def _wrap_transformers() -> None:
    from transformers import PreTrainedModel

    finish = PreTrainedModel.post_init

    @wraps(finish)
    def post_init(self: nn.Module) -> None:
        finish(self)
        _act_on(self)

    PreTrainedModel.post_init = post_init
    for name in ("from_pretrained", "_from_config"):
        setattr(PreTrainedModel, name, classmethod(_deferring(getattr(PreTrainedModel, name).__func__)))
