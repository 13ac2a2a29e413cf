"""Decides whether a block's passes are replayed from CUDA graphs. In a small step the GPU would wait for Python."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fusewright.hf.recipe import patch_of
from fusewright.ops.block.passes import Part
from fusewright.runtime import graphs
from fusewright.runtime.decisions import note
from fusewright.runtime.replay import Replays

REPLAYED, LAUNCHED = "its kernels, replayed from a CUDA graph", "its kernels, launched one by one"
MOST_TOKENS, MOST_WORK = 8192, 2**37
"""Work is tokens times weights. Adapters and recomputation each double the launches, and so the limit."""


def replays_of(layer: nn.Module, parts: Sequence[Part], x: Tensor, tokens: int, recomputes: bool) -> Replays | None:
    projections = [projection for part in parts for projection in part.branch.projections]
    weights = sum([rows * columns for rows, columns in [projection.weight.shape for projection in projections]])
    has_adapters = any([projection.lora is not None for projection in projections])
    if tokens > MOST_TOKENS or tokens * weights > MOST_WORK * (1 + (has_adapters or recomputes)):
        return None
    fused = patch_of(layer)
    if reason := _refusal(fused is not None and "graphs" in fused.kinds, x):
        note(LAUNCHED, reason)
        return None
    if fused.replays is None:
        fused.replays = Replays()
    return fused.replays  # type: ignore[no-any-return]


def _refusal(is_allowed: bool, x: Tensor) -> str | None:
    if not is_allowed:
        return "it was patched with graphs=False"
    if not graphs.is_usable(x.device) or threading.current_thread() is not threading.main_thread():
        return "graphs take the main thread and the default stream of an NVIDIA GPU, outside deterministic mode"
    if torch._C._autograd._top_saved_tensors_default_hooks(True):  # type: ignore[attr-defined]
        return "hooks take its saved tensors, as a checkpoint around it does"  # whose second run must save the same
    return None


def note_outcome(replays: Replays) -> None:
    if replays.has_replayed:
        note(REPLAYED)
    else:
        note(LAUNCHED, "a size is recorded once the layer has run before, while a quarter of the GPU's memory is free")
