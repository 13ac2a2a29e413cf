"""What one pass of a block hands to a later one, and the gradients that it gathers."""

from collections.abc import Collection, Hashable
from typing import Any

from torch import Tensor


class Tape:
    """An entry's key is its writer's name and its own. Names, unlike objects, are the same in each call."""

    def __init__(self, given: dict[Hashable, Tensor], keeps: bool) -> None:
        self.entries = dict(given)
        """The pass's inputs and kept activations, and what is so small that even a checkpoint keeps it."""
        self.keeps = keeps
        """Whether the backward pass will read this pass's activations."""
        self.brief: dict[Hashable, Any] | None = None
        """Where the backward pass follows at once: what is worth keeping only for so long, such as expanded weights."""

    def keep(self, owner: str, name: str, value: Any) -> None:
        if self.keeps:
            self.entries[owner, name] = value

    def take(self, owner: str, name: str) -> Tensor:
        return self.entries.pop((owner, name))

    def lend(self, owner: str, name: str, value: Any) -> None:
        if self.brief is not None:
            self.brief[owner, name] = value

    def borrow(self, owner: str, name: str) -> Any:
        """None if it must be made again."""
        return self.brief.pop((owner, name), None) if self.brief else None


class Gradients:
    def __init__(self, wanted: Collection[int]) -> None:
        self.wanted = wanted
        self.found: dict[int, Tensor] = {}
        """By the `id` of each parameter."""

    def wants(self, parameter: Tensor | None) -> bool:
        return id(parameter) in self.wanted

    def add(self, parameter: Tensor | None, grad: Any) -> None:
        if (key := id(parameter)) in self.wanted:
            self.found[key] = self.found[key] + grad if key in self.found else grad
