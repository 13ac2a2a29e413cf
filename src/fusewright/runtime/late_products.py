"""Weight gradients that a CUDA graph leaves for its caller to compute.

A graph writes to fixed memory, so its results must be copied out. A product that runs after it needs no copy.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

LEAST_ELEMENTS = 2**22
"""Of a gradient. A small one is copied sooner than the host launches a product. On an H200 this beat 2**23."""


class Product(NamedTuple):
    """`left @ right`. Its rows, in runs of `sizes`, are gradients of the leaves at `places`."""

    left: Tensor
    right: Tensor
    places: list[int]
    sizes: list[int]

    def add_to(self, grads: list[Tensor | None]) -> None:
        joined = self.left.new_empty((self.left.shape[0], self.right.shape[1]))
        torch.mm(self.left, self.right, out=joined)  # autocast leaves this form alone
        parts = [joined] if len(self.sizes) == 1 else joined.split_with_sizes(self.sizes)
        for place, part in zip(self.places, parts, strict=True):
            grads[place] = part if (earlier := grads[place]) is None else earlier + part


class _Local(threading.local):
    collector: tuple[dict[int, int], list[Product]] | None = None


_local = _Local()


@contextmanager
def collected(leaves: Sequence[Tensor]) -> Iterator[list[Product]]:
    """Around a backward pass on this thread: the products that are missing from the gradients of `leaves`."""
    products: list[Product] = []
    _local.collector = {id(leaf): place for place, leaf in enumerate(leaves)}, products
    try:
        yield products
    finally:
        _local.collector = None


def put_off(weights: Sequence[Tensor], left: Tensor, right: Tensor) -> bool:
    """Whether `left @ right`, the weights' stacked gradients, was collected. Neither may then be written to."""
    if _local.collector is None or left.shape[0] * right.shape[1] < LEAST_ELEMENTS:
        return False
    places, products = _local.collector
    if not all(id(weight) in places for weight in weights):  # such as a cast, whose node needs the gradient
        return False
    products.append(Product(left, right, [places[id(weight)] for weight in weights], [len(w) for w in weights]))
    return True
