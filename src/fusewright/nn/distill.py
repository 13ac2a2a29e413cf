"""Distillation losses as modules. Tensors, such as a head's bias or `denominator`, come with each call."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusewright.nn.options import WithOptions, options_of
from fusewright.ops.distill.api import jsd, kl_div
from fusewright.ops.distill.linear import linear_jsd, linear_kl_div

_PER_CALL = "denominator student_bias teacher_bias teacher_log_probs teacher_ids"


class _Divergence(WithOptions):
    _function: Callable[..., Tensor]

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._function(*args, **self._chosen(self._defaults), **kwargs)


class KLDivLoss(_Divergence):
    """`fusewright.kl_div` as a module."""

    _function, _defaults = staticmethod(kl_div), options_of(kl_div)


class JSDLoss(_Divergence):
    """`fusewright.jsd` as a module."""

    _function, _defaults = staticmethod(jsd), options_of(jsd, _PER_CALL)


class LinearJSDLoss(_Divergence):
    """`fusewright.linear_jsd` as a module."""

    _function, _defaults = staticmethod(linear_jsd), options_of(linear_jsd, _PER_CALL)


class LinearKLDivLoss(_Divergence):
    """`fusewright.linear_kl_div` as a module."""

    _function = staticmethod(linear_kl_div)
    _defaults = options_of(linear_kl_div) | options_of(linear_jsd, f"{_PER_CALL} beta")
