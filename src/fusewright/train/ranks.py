"""The processes of a run: one, or those that torchrun started."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fusewright.runtime.errors import first_line

T = TypeVar("T")
_PATIENCE = timedelta(hours=1)
"""The others wait while the first rank writes a whole model."""


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    index: int = 0
    count: int = 1

    @property
    def first(self) -> bool:
        return self.index == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def each(self, act: Callable[[], T]) -> list[T]:
        """Every rank's result. If one fails they all do, so that none is left waiting."""
        if self.count == 1:
            return [act()]
        outcomes: list[Any] = [None] * self.count
        try:
            result = act()
        except Exception as error:
            dist.all_gather_object(outcomes, (None, f"rank {self.index}: {first_line(error)}"))
            raise
        dist.all_gather_object(outcomes, (result, None))
        for _, failure in outcomes:
            if failure:
                raise ValueError(failure)
        return [result for result, _ in outcomes]

    def on_first(self, act: Callable[[], T]) -> T:
        """Only the first rank acts, and all get its result."""
        results: list[Any] = self.each(lambda: act() if self.first else None)
        return results[0]


def local_rank() -> int | None:
    """None unless torchrun started this process."""
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    if local_rank() is None:
        yield Ranks(device)
        return
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, timeout=_PATIENCE, device_id=device if device.type == "cuda" else None)
    yield Ranks(device, dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()  # not after a failure, when it could wait for a rank that is gone


def shard(model: Any, ranks: Ranks) -> None:
    """FSDP2, with a group for each layer. It moves one group at a time to the device."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    # The hybrid's layers pass their blocks on as a view. That harms only a caller who writes to it, and none does.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPKdaHybridLayer\) returned a view tensor")
    mesh = init_device_mesh(ranks.device.type, (ranks.count,))
    layers = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    outside = {model.get_input_embeddings(), model.get_output_embeddings()}  # they may share a weight
    for module in reversed(list(model.modules())):
        if type(module).__name__ in layers and outside.isdisjoint(module.modules()):
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, FSDP2's outermost group still holds whole weights."""
    if hasattr(model, "reshard"):
        model.reshard()  # type: ignore[operator]
