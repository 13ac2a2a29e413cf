"""What the backends of `linear_jsd` share: its options, and a chunk of the teacher's logits."""

from typing import NamedTuple

from torch import Tensor

from fusewright.ops.head.chunks import padded, project
from fusewright.ops.head.rows import Chunk


class DistillOptions(NamedTuple):
    beta: float
    scale: float
    softcap: float
    """0 for none."""
    teacher_scale: float
    teacher_softcap: float
    teacher_itemsize: int


def teacher_logits(chunk: Chunk, rows: slice = slice(None)) -> Tensor:
    """With rows padded as the student's are."""
    hidden, classes = chunk.target[rows], chunk.weight.shape[0]
    logits = hidden.new_empty(hidden.shape[0], padded(classes))[:, :classes]
    project(hidden, chunk.shared[0], chunk.shared[1], logits)
    return logits
