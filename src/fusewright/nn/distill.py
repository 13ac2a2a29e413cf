"""Distillation losses as modules."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fusewright.ops.distill.api import jsd, kl_div
from fusewright.ops.distill.linear import linear_jsd, linear_kl_div


class _Divergence(nn.Module):
    _function: Callable[..., Tensor]

    def __init__(self, **options: Any) -> None:
        """Takes the function's options. Tensors, such as a head's bias or `denominator`, come with each call."""
        super().__init__()
        inspect.signature(self._function).bind_partial(**options)
        self.options = options

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._function(*args, **self.options, **kwargs)


class KLDivLoss(_Divergence):
    """`fusewright.kl_div` as a module."""

    _function = staticmethod(kl_div)


class JSDLoss(_Divergence):
    """`fusewright.jsd` as a module."""

    _function = staticmethod(jsd)


class LinearJSDLoss(_Divergence):
    """`fusewright.linear_jsd` as a module."""

    _function = staticmethod(linear_jsd)


class LinearKLDivLoss(_Divergence):
    """`fusewright.linear_kl_div` as a module."""

    _function = staticmethod(linear_kl_div)
