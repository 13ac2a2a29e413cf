"""A sublayer's result, put off until it is added to the residual stream."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright.hf.placeholder import Placeholder, computed

_ADDS = (Tensor.add, Tensor.__add__, torch.add)


class Branch(Placeholder):
    """`finish()`. Its first sum with `residual` is `summed()`."""

    __slots__ = ("residual", "summed")

    def __init__(self, finish: Callable[[], Tensor], residual: Tensor, summed: Callable[[], Tensor]) -> None:
        super().__init__(finish, None)
        self.residual: Tensor | None = residual
        self.summed = summed

    def __add__(self, other: Any) -> Any:
        if other is self.residual and other is not None and self.is_pending():
            self.residual = None
            return self.summed()
        return self.compute() + computed(other)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ADDS and not kwargs and len(args) == 2 and type(args[1]) is Branch and args[0] is args[1].residual:
            return args[1] + args[0]
        return super().__torch_function__(func, types, args, kwargs)
