"""The module form of `int8_linear`."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from fusewright.ops.common import check_choice
from fusewright.ops.int8.api import int8_linear

Activations = Literal["token", "tensor", "static"]
ACTIVATIONS = ("token", "tensor", "static")


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class QuantizedLinear(nn.Module):
    """What the layers of all schemes have. They have no gradient."""

    in_features: int
    out_features: int
    weight: nn.Parameter
    weight_scale: nn.Parameter
    bias: nn.Parameter | None
    input_scale: Any
    output_scales: Tensor | None
    """From static calibration: the output's scale, and one that also holds it after any rotation."""

    def __init__(self) -> None:
        super().__init__()
        for name in ("weight", "weight_scale", "bias", "input_scale"):
            self.register_parameter(name, None)
        self.register_buffer("output_scales", None, persistent=False)

    @property
    def format(self) -> str:
        """As `quant.formats` names it."""
        raise NotImplementedError

    @property
    def scale_argument(self) -> Any:
        """`multiply`'s `scale` for float input."""
        return self.input_scale if self.format == "static" else self.format

    @staticmethod
    def multiply(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, scale: Any, **options: Any) -> Tensor:
        raise NotImplementedError

    def product(self, x: Tensor, scale: Any, **options: Any) -> Tensor:
        return self.multiply(x, self.weight, self.weight_scale, self.bias, scale, **options)

    def forward(self, input: Tensor) -> Tensor:
        if feed := getattr(type(input), "feed", None):  # the step before has quantised it already
            return feed(input, self)  # type: ignore[no-any-return]
        return self.product(input, self.scale_argument)


class Int8Linear(QuantizedLinear):
    """A linear layer with int8 weights, which quantises its input. It has no gradient.

    It starts as zeros: `quantize` and `load_quantized` fill it, as does `load_state_dict`. Its tensors are `weight`,
    int8 `[out, in]`; `weight_scale`, `[out, 1]`; `bias`; and for static activations `input_scale`, `[1]`.

    Args:
        activations: "token" scales each row of the input by its largest magnitude, "tensor" all rows by theirs, and
            "static" by `input_scale`.
        dtype: the bias's.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        activations: Activations = "token",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("activations", activations, ACTIVATIONS)
        self.in_features, self.out_features, self.activations = in_features, out_features, activations
        self.weight = frozen(torch.zeros(out_features, in_features, dtype=torch.int8, device=device))
        self.weight_scale = frozen(torch.ones(out_features, 1, dtype=torch.float32, device=device))
        self.bias = frozen(torch.zeros(out_features, dtype=dtype, device=device)) if bias else None
        self.input_scale = (
            frozen(torch.ones(1, dtype=torch.float32, device=device)) if activations == "static" else None
        )

    @property
    def format(self) -> str:
        return self.activations

    @staticmethod
    def multiply(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, scale: Any, **options: Any) -> Tensor:
        return int8_linear(x, weight, scales, bias=bias, input_scale=scale, **options)

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, activations={self.activations!r}"
        )
