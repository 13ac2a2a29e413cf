"""Losses as modules."""

from typing import Any

from torch import Tensor, nn

from fusewright.ops.cross_entropy.api import cross_entropy, linear_cross_entropy
from fusewright.ops.head.targets import Reduction


class _Loss(nn.Module):
    weight: Tensor | None

    def __init__(
        self,
        *,
        weight: Tensor | None = None,
        reduction: Reduction = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
        logit_scale: float = 1.0,
        return_metrics: bool = False,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.reduction, self.ignore_index, self.label_smoothing = reduction, ignore_index, label_smoothing
        self.z_loss, self.softcap, self.logit_scale, self.return_metrics = z_loss, softcap, logit_scale, return_metrics

    def _settings(self) -> dict[str, Any]:
        return {
            "weight": self.weight,
            "reduction": self.reduction,
            "ignore_index": self.ignore_index,
            "label_smoothing": self.label_smoothing,
            "z_loss": self.z_loss,
            "softcap": self.softcap,
            "logit_scale": self.logit_scale,
            "return_metrics": self.return_metrics,
        }


class CrossEntropyLoss(_Loss):
    """`fusewright.cross_entropy` as a module."""

    def forward(self, input: Tensor, target: Tensor, *, denominator: Tensor | float | None = None) -> Any:
        return cross_entropy(input, target, denominator=denominator, **self._settings())


class LinearCrossEntropyLoss(_Loss):
    """`fusewright.linear_cross_entropy` as a module. The head's parameters come with each call."""

    def __init__(self, *, memory_budget: int | None = None, **options: Any) -> None:
        """Takes `CrossEntropyLoss`'s options too."""
        super().__init__(**options)
        self.memory_budget = memory_budget

    def forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        *,
        linear_bias: Tensor | None = None,
        denominator: Tensor | float | None = None,
    ) -> Any:
        return linear_cross_entropy(
            input,
            linear_weight,
            target,
            linear_bias=linear_bias,
            denominator=denominator,
            memory_budget=self.memory_budget,
            **self._settings(),
        )
