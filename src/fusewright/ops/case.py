"""A row of a family's case table, which feeds both the tests and `fusewright bench`."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

Use = Literal["test", "gpu", "cpu"]


class Draw:
    """Seeded random inputs of one device and dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, std: float = 1.0, mean: float = 0.0, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.empty(shape, device=self.device).normal_(mean, std, generator=self.generator)
        return values.to(dtype or self.dtype)

    def leaf(self, *shape: int, std: float = 1.0, mean: float = 0.0, dtype: torch.dtype | None = None) -> Tensor:
        return self.normal(*shape, std=std, mean=mean, dtype=dtype).requires_grad_()

    def labels(self, tokens: int, classes: int, ignored: float = 0.0) -> Tensor:
        labels = torch.randint(classes, (tokens,), device=self.device, generator=self.generator)
        labels[torch.randperm(tokens, device=self.device, generator=self.generator)[: int(ignored * tokens)]] = -100
        return labels


@dataclass(frozen=True)
class Inference:
    """What a case adds when its op has no gradient, and rounds to int8."""

    check: Callable[..., float]
    """Takes the result, then the arguments, and raises `AssertionError`. It is the oracle in place of the baseline."""
    float_product: Callable[[dict[str, Any], Draw], Callable[[], Tensor]] | None = None
    """For a product: prepares the one in floats that it replaces."""
    int8_bytes: int = 0
    """Moved beside the case's float `elements`."""


@dataclass(frozen=True)
class Case:
    function: Callable[..., Any]
    baseline: Callable[..., Any]
    """The same call as a PyTorch user would write it. In float64 it is the oracle; it shares no code with a backend."""
    label: str
    inputs: Callable[[Draw], dict[str, Any]]
    options: dict[str, Any] = field(default_factory=dict)
    use: Use = "test"
    """Tested on every device, or benchmarked on a GPU or on a CPU."""
    elements: int = 0
    """The fewest elements that the forward and backward passes move through memory."""
    flops: int = 0
    forward_only: bool = False
    inference: Inference | None = None
    tolerance: Callable[[str, torch.dtype], float] | None = None
    """For an op that must round between its products: the error that a result may have, whatever PyTorch's is."""

    @property
    def op(self) -> str:
        return self.function.__name__

    def __str__(self) -> str:
        return f"{self.op} {self.label}"


def widen(x: Tensor) -> Tensor:
    """`x.float()`, except that float64 stays."""
    return x if x.dtype is torch.float64 else x.float()


def describe(shape: tuple[int, ...], options: dict[str, Any]) -> str:
    settings = (name if value is True else f"{name}={value}" for name, value in options.items())
    return " ".join(["x".join(map(str, shape)), *settings])


def spans(x: Tensor, cu_seqlens: Tensor | None) -> list[tuple[slice, int, int]]:
    """Runs of tokens, with the rows of the states that they use."""
    if cu_seqlens is None:
        return [(slice(None), 0, x.shape[1])]
    return [(slice(i, i + 1), *pair) for i, pair in enumerate(itertools.pairwise(cu_seqlens.tolist()))]
