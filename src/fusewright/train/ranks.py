"""The processes of a run: one, or those that torchrun started."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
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
    group: "dist.ProcessGroup | None" = None
    """Of the ranks that share this one's rows, if rows are split."""

    @property
    def first(self) -> bool:
        return self.index == 0

    @property
    def parts(self) -> int:
        """Into which each row is split."""
        return 1 if self.group is None else self.group.size()

    @property
    def teams(self) -> int:
        """The groups of ranks that take rows of their own."""
        return self.count // self.parts

    @property
    def team(self) -> int:
        return self.index // self.parts

    def splitting_rows(self, parts: int) -> "Ranks":
        return self if parts == 1 else replace(self, group=dist.new_subgroups(parts, timeout=_PATIENCE)[0])

    def own_tokens(self, tokens: int) -> slice:
        part = self.index % self.parts
        return slice(tokens * part // self.parts, tokens * (part + 1) // self.parts)

    def own_rows(self, rows: int) -> slice:
        """Of a tensor that FSDP2 shards. It cuts as `torch.chunk` does."""
        each = -(-rows // self.count)
        return slice(min(rows, each * self.index), min(rows, each * (self.index + 1)))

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


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, FSDP2's outermost group still holds whole weights."""
    if hasattr(model, "reshard"):
        model.reshard()  # type: ignore[operator]
