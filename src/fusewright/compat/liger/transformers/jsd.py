"""Liger's module for the Jensen-Shannon divergence of log-probabilities."""

from torch import Tensor

from fusewright.compat.liger._settings import LossModule
from fusewright.compat.liger.transformers.functional import liger_jsd

__all__ = ["LigerJSD"]


class LigerJSD(LossModule):
    """`liger_jsd` as a module. q is the student, and p the teacher."""

    def __init__(self, beta: float = 0.5, ignore_index: int = -100) -> None:
        super().__init__()
        self._store_settings(locals())

    def forward(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return liger_jsd(log_q, log_p, shift_labels, **self._settings())
