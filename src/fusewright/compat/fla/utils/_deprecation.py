"""FLA's decorator for a keyword that is on its way out."""

import warnings
from collections.abc import Callable
from enum import Enum
from functools import wraps
from typing import Any

from fusewright.compat.fla.utils._environment import FLA_VERSION, at_least


class Action(Enum):
    NONE = "none"
    NOTIFY = "notify"
    NOTIFY_ALWAYS = "notify_always"
    RAISE = "raise"


def deprecate_kwarg(
    old_name: str,
    version: str,
    new_name: str | None = None,
    warn_if_greater_or_equal_version: bool = False,
    raise_if_greater_or_equal_version: bool = False,
    raise_if_both_names: bool = False,
    additional_message: str | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Passes the keyword `old_name` on as `new_name`, if there is one, and with both names keeps the new one's value.

    `version` is compared with FLA's. Before it, the old name gives a `FutureWarning`. From it on, the two
    `..._version` flags choose between silence, that warning and `ValueError`. Both names at once are never silent.
    """
    reached = at_least(FLA_VERSION, version)

    def action(both: bool) -> Action:
        if (reached and raise_if_greater_or_equal_version) or (both and raise_if_both_names):
            return Action.RAISE
        if both:
            return Action.NOTIFY_ALWAYS
        return Action.NOTIFY if not reached or warn_if_greater_or_equal_version else Action.NONE

    def message(function: str, both: bool) -> str:
        text = f"`{old_name}` of `{function}` is deprecated, and ends with version {version}."
        if both:
            text += f" It is given together with `{new_name}`, which takes precedence."
        elif new_name is not None:
            text += f" Pass `{new_name}` instead."
        return f"{text} {additional_message}" if additional_message else text

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(fn)
        def call(*args: Any, **kwargs: Any) -> Any:
            if old_name in kwargs:
                both = new_name in kwargs
                if action(both) is Action.RAISE:
                    raise ValueError(message(fn.__qualname__, both))
                if action(both) is not Action.NONE:
                    warnings.warn(message(fn.__qualname__, both), FutureWarning, stacklevel=2)
                if new_name is not None:
                    kwargs.setdefault(new_name, kwargs.pop(old_name))
            return fn(*args, **kwargs)

        return call

    return decorate
