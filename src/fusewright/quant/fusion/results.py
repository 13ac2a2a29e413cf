"""Float results that so far exist only as int8. Whatever cannot read them so gets the floats."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright.hf.placeholder import Placeholder
from fusewright.nn.int8 import QuantizedLinear
from fusewright.quant.fusion.joint import joint_product


class Described(Placeholder):
    """It answers questions about its shape, dtype and device without being computed."""

    __slots__ = ("device", "dtype", "shape")

    def __init__(self, finish: Callable[[], Tensor], shape: Any, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(finish, None)
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        return self if like.to(*args, **kwargs) is like else self.compute().to(*args, **kwargs)


class Normed(Described):
    """A norm's result, made once for all the layers that read it. For int8 ones it is quantised."""

    __slots__ = ("attention_scale", "ints", "joins", "readers", "ready", "scale")

    def __init__(
        self,
        finish: Callable[[], Tensor],
        quantised: tuple[Tensor, Any],
        dtype: torch.dtype,
        readers: tuple[QuantizedLinear, ...],
        joins: bool,
    ) -> None:
        self.ints, self.scale = quantised
        super().__init__(finish, self.ints.shape, dtype, self.ints.device)
        self.readers, self.joins = readers, joins
        self.ready: dict[QuantizedLinear, Tensor] = {}
        self.attention_scale: Tensor | None = None
        """Set by an attention module that stays in int8 throughout: the scale of its own result."""

    def feed(self, layer: QuantizedLinear, **options: Any) -> Any:
        if not self.is_pending() or layer not in self.readers:
            return layer.product(self.compute(), layer.scale_argument, **options)
        if self.attention_scale is not None and layer.output_scales is not None:
            scale, rotated = layer.output_scales.split(1)
            ints = layer.product(self.ints, self.scale, output_scale=scale)
            return Static(ints, scale, self.dtype, (rotated, self.attention_scale))
        if self.joins and not options:
            self.ready, self.joins = joint_product(self.readers, self.ints, self.scale, self.dtype), False
        if layer in self.ready and not options:
            return self.ready.pop(layer)
        return layer.product(self.ints, self.scale, out_dtype=self.dtype, **options)


def real(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (values * scale.float()).to(dtype)


class Static(Described):
    """Int8 values under one calibrated scale, on their way through an attention module."""

    __slots__ = ("ints", "later", "scale")

    def __init__(self, ints: Tensor, scale: Tensor, dtype: torch.dtype, later: tuple[Tensor, ...] = ()) -> None:
        super().__init__(partial(real, ints, scale, dtype), ints.shape, dtype, ints.device)
        self.ints, self.scale = ints, scale
        self.later = later
        """The scales of the steps that may follow: the rotation, and attention."""

    def _moved(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if not self.is_pending():
            return getattr(self.compute(), name)(*args, **kwargs)
        return Static(getattr(self.ints, name)(*args, **kwargs), self.scale, self.dtype, self.later)

    def __getattr__(self, name: str) -> Any:
        if name in ("view", "reshape", "transpose", "contiguous"):
            return partial(self._moved, name)
        return super().__getattr__(name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not cls and issubclass(kind, Placeholder) for kind in types):
            return NotImplemented  # a cache's keys can read these integers
        return super().__torch_function__(func, types, args, kwargs)

    def feed(self, layer: QuantizedLinear) -> Tensor:
        if not self.is_pending():
            return layer.forward(self.compute())
        return layer.product(self.ints, self.scale, out_dtype=self.dtype)
