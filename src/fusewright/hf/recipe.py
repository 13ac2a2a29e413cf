"""What a recogniser returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Declined(Exception):
    """The module looks like something fusewright fuses, but fusing it could change its behaviour."""


class Recipe(ABC):
    """How to run a recognised module. It holds no module, so equal modules and copies share one."""

    @abstractmethod
    def __str__(self) -> str:
        """What the report says."""

    @abstractmethod
    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Replaces `module.forward`. A call unlike those that were probed goes to `stock_forward`."""

    def trace(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Replaces `module.forward` under `torch.compile`, which fuses across modules if it sees their own code."""
        return stock_forward(module, *args, **kwargs)


def stock_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


_FUSED_DTYPES = (torch.bfloat16, torch.float32, torch.float16)


def is_plain(value: Any) -> bool:
    """An ordinary tensor of a dtype that the kernels take: no DTensor, quantised tensor or tracing proxy."""
    return (type(value) is Tensor or type(value) is nn.Parameter) and value.dtype in _FUSED_DTYPES


class DtypeMemo(dict[tuple[Any, ...], torch.dtype]):
    """The stock code's result dtype for each mix of dtypes and autocast, learnt by running it once on one row."""

    def learn(self, key: tuple[Any, ...], run_stock: Callable[[], Tensor]) -> torch.dtype:
        with torch.no_grad():
            self[key] = run_stock().dtype
        return self[key]
