"""What one pass of a block hands to a later one, and the gradients that it gathers."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

Key = tuple[object, str]
"""The object that wrote an entry, and its name for it."""


class Tape:
    def __init__(self, keeps: bool, small: dict[Key, Any] | None = None) -> None:
        self.keeps = keeps
        """Whether the backward pass will read this pass's activations."""
        self.activations: dict[Key, Any] = {}
        self.small = small or {}
        """Tensors that are cheaper to keep than to make again, even under checkpointing."""
        self.brief: dict[Key, Any] | None = None
        """Where the backward pass follows at once: what is worth keeping only for so long, such as expanded weights."""
        self.cached: Sequence[Any] = ()
        """Attention's keys and values, for a cache. In the backward pass, their gradients."""

    def keep(self, owner: object, name: str, value: Any) -> None:
        if self.keeps:
            self.activations[owner, name] = value

    def take(self, owner: object, name: str) -> Any:
        return self.activations.pop((owner, name))

    def lend(self, owner: object, name: str, value: Any) -> None:
        if self.brief is not None:
            self.brief[owner, name] = value

    def borrow(self, owner: object, name: str) -> Any:
        """None if it must be made again."""
        return self.brief.pop((owner, name), None) if self.brief else None


class Gradients:
    def __init__(self, wanted: Collection[int]) -> None:
        self._wanted = wanted
        self.found: dict[int, Tensor] = {}
        """By the `id` of each parameter."""

    def wants(self, parameter: Tensor | None) -> bool:
        return id(parameter) in self._wanted

    def add(self, parameter: Tensor | None, grad: Any) -> None:
        if (key := id(parameter)) in self._wanted:
            self.found[key] = self.found[key] + grad if key in self.found else grad
