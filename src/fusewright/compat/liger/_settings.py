"""The base of the loss modules, each of which is a function and its settings."""

from typing import Any

from torch import nn


class LossModule(nn.Module):
    """Each constructor argument is an attribute of the same name, as in Liger, and is read again at each call.

    So most bad settings raise at the first call, where Liger's constructors assert.
    """

    def _store_settings(self, arguments: dict[str, Any]) -> None:
        """Takes the constructor's `locals()`."""
        self._names = tuple(name for name in arguments if name not in ("self", "__class__"))
        for name in self._names:
            setattr(self, name, arguments[name])

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
