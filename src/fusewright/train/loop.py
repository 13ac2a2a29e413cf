"""A plain training loop that measures itself."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusewright.runtime.device import synchronize
from fusewright.runtime.memory import held_bytes, peak_memory

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MIN_STEPS = 3
Batch = Tensor | dict[str, Tensor]
"""`[batch, tokens]` ids, or a model's arguments."""


@dataclass(frozen=True)
class Run:
    losses: list[float]
    seconds: list[float]
    """Of each step. The first has any compilation."""
    peak_bytes: int | None
    """Above the weights and the optimizer's state. It counts what CUDA graphs keep between steps."""

    @property
    def step_seconds(self) -> float:
        """The median of the steps after the second."""
        return statistics.median(self.seconds[2:])


def train(
    model: "PreTrainedModel",
    batches: Sequence[Batch],
    learning_rate: float,
    advance: Callable[[], object] = lambda: None,
) -> Run:
    """One step of forward, backward and fused AdamW for each batch."""
    if len(batches) < MIN_STEPS:
        raise ValueError(f"there are {len(batches)} steps; timing needs at least {MIN_STEPS}")
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    device, optimizer = trained[0].device, torch.optim.AdamW(trained, lr=learning_rate, fused=True)
    losses: list[Tensor] = []

    def step(ids: Batch) -> None:
        loss = model(**({"input_ids": ids, "labels": ids} if isinstance(ids, Tensor) else ids), use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    seconds: list[float] = []
    peaks: list[int] = []
    for index, ids in enumerate(batches):
        if index == 1:
            resident = held_bytes(device)
        measures = index == 1 or (index == len(batches) - 1 and device.type == "cuda")
        kept = held_bytes(device) - resident if measures else 0
        synchronize(device)
        start = time.perf_counter()
        if not measures:
            step(ids)
        elif (peak := peak_memory(partial(step, ids), device)) is not None:
            peaks.append(kept + peak)
        synchronize(device)
        seconds.append(time.perf_counter() - start)
        advance()
    return Run([float(loss) for loss in losses], seconds, max(peaks, default=None))


def windows(ids: Sequence[int], steps: int, batch: int, tokens: int, device: torch.device) -> list[Tensor]:
    """`steps` batches of shuffled windows of the text. A short text is gone through more than once."""
    if len(ids) < tokens:
        raise ValueError(f"the text has {len(ids)} tokens, fewer than one window of {tokens}")
    rows = torch.tensor(ids[: len(ids) // tokens * tokens]).view(-1, tokens)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return list(rows[order[torch.arange(steps * batch) % len(rows)]].to(device).split(batch))
