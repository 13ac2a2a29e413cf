"""Stands in for `fla.ops.cp`: the `cp_context` of the delta rules and the convolution."""

from typing import TYPE_CHECKING

from torch import Tensor

from fusewright.ops import packing
from fusewright.ops.common import check_choice
from fusewright.ops.split import Pieces, Split

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = ["FLACPContext", "build_cp_context"]


class FLACPContext(Pieces):
    """`build_cp_context` makes one. `cu_seqlens` are those of this rank's share."""

    @property
    def group(self) -> "ProcessGroup":
        return self.split.group

    @property
    def cu_seqlens_cpu(self) -> Tensor:
        return self.cu_seqlens.cpu()


def build_cp_context(
    cu_seqlens: Tensor,
    group: "ProcessGroup",
    conv1d_kernel_size: int | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    use_tf32x3_affine_chain: bool = True,
    layout: str = "contiguous",
) -> FLACPContext:
    """For one row with these boundaries, in equal shares. The convolution finds its own width."""
    check_choice("layout", layout, ("contiguous",))
    edges = cu_seqlens.cpu() if cu_seqlens_cpu is None else cu_seqlens_cpu
    packing.check_bounds(edges, total := int(edges[-1]))
    if total % (ranks := group.size()):
        raise ValueError(f"cu_seqlens ends at {total}, which does not divide among {ranks} ranks; pad the row")
    split = Split(group, group.rank(), 1, (total // ranks,) * ranks)
    return FLACPContext(*Pieces.of(split, [edges.tolist()], cu_seqlens.device))
