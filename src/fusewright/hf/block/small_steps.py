"""Decides whether a block's passes are replayed from CUDA graphs. In a small step the GPU would wait for Python."""

import threading
from collections import Counter
from typing import Any

from torch import Tensor, nn

from fusewright.hf.recipe import patch_of
from fusewright.ops.block.batch import Batch
from fusewright.ops.block.node import Program
from fusewright.runtime import graphs
from fusewright.runtime.autograd import saved_tensor_hooks
from fusewright.runtime.decisions import note
from fusewright.runtime.replay import Replays

REPLAYED, LAUNCHED = "its kernels, replayed from a CUDA graph", "its kernels, launched one by one"
MOST_TOKENS, MOST_WORK = 8192, 2**37
"""Work is tokens times weights. Adapters or recomputation double the launches, and so the limit."""
MOST_FP8_TOKENS, MOST_FP8_WORK = 16384, 2**39
"""For a whole layer. FP8 has three times the launches, and faster products."""
_RAREST, _ENOUGH = 32, 8
"""Recording costs several steps. So a size is recorded if one call in so many has it, or once so many calls have."""


class LayerReplays(Replays):
    def __init__(self) -> None:
        super().__init__()
        self._asked: Counter[int] = Counter()
        self._sizes: set[int] = set()

    def size_for(self, least: int, most: int) -> int | None:
        """A rare size takes a larger one's graphs, if there are any."""
        self._asked[least] += 1
        if least in self._sizes or self._asked[least] >= min(_ENOUGH, self._asked.total() / _RAREST):
            self._sizes.add(least)
            return least
        return min((size for size in self._sizes if least < size <= most), default=None)

    def note(self) -> None:
        if self.last and self.last.has_replayed:
            note(REPLAYED)
        else:
            note(LAUNCHED, "a size is recorded once the layer has run before, if a quarter of the GPU's memory is free")


def _size(fused: Any, program: Program, x: Tensor, batch: Batch, recomputes: bool) -> int | None:
    most = MOST_WORK * (1 + (recomputes or program.has_adapters))
    tokens, most = (
        (MOST_FP8_TOKENS, MOST_FP8_WORK) if program.has_fp8 and len(program.parts) > 1 else (MOST_TOKENS, most)
    )
    if batch.split or batch.count > tokens or batch.count * program.weights > most:
        return None
    if reason := _refusal("graphs" in fused.kinds, x):
        note(LAUNCHED, reason)
        return None
    replays = fused.replays = fused.replays or LayerReplays()
    least, attention = batch.round_size, program.parts[0].branch
    if (size := replays.size_for(least, least if attention.on_cudnn else 2 * least)) is None:  # type: ignore[union-attr]
        note(LAUNCHED, "batches of this size have been rare")
    return size


def choose(
    layer: nn.Module, program: Program, x: Tensor, batch: Batch, recomputes: bool
) -> tuple[LayerReplays | None, Batch]:
    """The layer's graphs if the step is small, and the batch that the kernels get."""
    if (size := _size(fused := patch_of(layer), program, x, batch, recomputes)) is not None:
        return fused.replays, batch.filled_to(size)
    fused.goes_without_graphs()
    return None, batch


def _refusal(is_allowed: bool, x: Tensor) -> str | None:
    if not is_allowed:
        return "it was patched with graphs=False"
    if not graphs.is_usable(x.device) or threading.current_thread() is not threading.main_thread():
        return "graphs take the main thread and the default stream of an NVIDIA GPU, outside deterministic mode"
    if saved_tensor_hooks():
        return "hooks take its saved tensors, as a checkpoint around it does"  # whose second run must save the same
    return None
