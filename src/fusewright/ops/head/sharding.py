"""A head whose classes are spread over ranks. The ranks exchange a few numbers for each token, never the weight."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusewright.runtime.device import may_wait

_DIFFERENT_TOKENS = (
    "the head's weight is sharded over ranks that hold different tokens; a sharded vocabulary needs the same input and "
    "target on each. Under FSDP, take the loss inside the module's forward, where the weight is whole"
)


class Shard(NamedTuple):
    group: ProcessGroup
    rank: int
    ranks: int
    first: int
    """The id of this rank's first class."""
    classes: int
    """Over all ranks."""


def is_distributed(tensor: Tensor | None) -> bool:
    if tensor is None or type(tensor) is Tensor or type(tensor) is torch.nn.Parameter:
        return False
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and without it there is no DTensor
    return module is not None and isinstance(tensor, module.DTensor)


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if is_distributed(tensor) else tensor


def spread(part: Tensor, mesh: Any, dim: int, classes: int) -> Any:
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor import Shard as Placement

    shape = list(part.shape)
    shape[dim] = classes
    like = torch.empty(shape, device="meta")
    return DTensor.from_local(part, mesh, [Placement(dim % part.dim())], shape=like.shape, stride=like.stride())


def first_class(mesh: Any, classes: int, axis: int = 0) -> int:
    return int(mesh.get_local_rank(axis) * -(-classes // mesh.size(axis)))


def all_reduce(tensor: Tensor, group: ProcessGroup) -> Tensor:
    from torch.distributed import _functional_collectives as collectives

    return collectives.wait_tensor(collectives.all_reduce(tensor.contiguous(), "sum", group))  # type: ignore[no-any-return]


class _Sum(torch.autograd.Function):
    """Every rank goes on to take the same loss, so each already has the whole gradient of the sum."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: ProcessGroup) -> Tensor:
        return all_reduce(part, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return all_reduce(grad.to(torch.promote_types(grad.dtype, torch.float32)), ctx.group).to(grad.dtype), None


def summed(part: Tensor, shard: Shard) -> Tensor:
    return _Sum.apply(part, shard.group)  # type: ignore[no-any-return]


def side_by_side(part: Tensor, shard: Shard) -> Tensor:
    """`[..., 1]` on each rank to `[..., ranks]`."""
    return summed(torch.nn.functional.pad(part, (shard.rank, shard.ranks - 1 - shard.rank)), shard)


def replicated(x: Tensor, shard: Shard) -> Tensor:
    """An input that every rank holds, and of whose gradient each finds a part."""
    return _SumGradient.apply(x, shard.group)  # type: ignore[no-any-return]


def local_head(weight: Any, bias: Any, name: str = "linear_weight") -> tuple[Tensor, Tensor | None, Shard | None]:
    """This rank's rows of the weight and the bias."""
    if not is_distributed(weight):
        return weight, whole(bias), None
    from torch.distributed.tensor import Shard as Placement

    mesh, placements = weight.device_mesh, weight.placements
    axes = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
    if not axes:
        return weight.to_local(), whole(bias), None
    if len(axes) > 1 or weight.dim() != 2 or type(placements[axes[0]]) is not Placement or placements[axes[0]].dim:
        raise ValueError(
            f"{name} is a DTensor of shape {tuple(weight.shape)} with placements {placements}; it must be a matrix "
            "with Shard(0) on one mesh dimension and Replicate() on any other, so redistribute it"
        )
    axis, classes, rows = axes[0], weight.shape[0], weight.to_local()
    shard = Shard(
        mesh.get_group(axis), mesh.get_local_rank(axis), mesh.size(axis), first_class(mesh, classes, axis), classes
    )
    if is_distributed(bias):
        bias = bias.redistribute(mesh, placements).to_local()
    elif bias is not None:
        bias = replicated(bias, shard)[shard.first : shard.first + rows.shape[0]]
    return rows, bias, shard


def check_same_tokens(x: Tensor, labels: Sequence[Tensor], shard: Shard) -> None:
    """FSDP's weights look the same as a sharded vocabulary, but each of its ranks has its own batch.

    It compares all the labels, and the first token's hidden state, which may differ by rounding.
    """
    flat = torch.cat([part.reshape(-1).long() for part in labels])
    checksum = ((flat + 2) * torch.arange(1, flat.shape[0] + 1, device=flat.device)).sum()
    sample = x.detach()[:1].float().nan_to_num(0, 0, 0).sum(0)
    checksums, samples = side_by_side(checksum[None], shard), side_by_side(sample[:, None], shard)
    same = (checksums == checksums[0]).all() & ((samples - samples[:, :1]).norm() <= 0.1 * samples.norm())
    if not may_wait(x):
        torch._assert_async(same, _DIFFERENT_TOKENS)
    elif not same:
        raise ValueError(_DIFFERENT_TOKENS)
