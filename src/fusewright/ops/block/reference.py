"""The gated MLP in plain PyTorch: its definition, and the backend of last resort."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewright.ops.activation.reference import GluOptions, glu
from fusewright.ops.projection.description import Projection


def gated_mlp(x: Tensor, projections: Sequence[Projection], dtype: torch.dtype, activation: str) -> Tensor:
    gate, up, *_ = *[projection.of(x) for projection in projections[:-1]], None
    return projections[-1].of(glu(GluOptions(activation), gate, up))  # type: ignore[arg-type]
