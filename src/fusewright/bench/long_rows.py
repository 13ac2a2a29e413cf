"""One long row under gradient checkpointing, with the layers' inputs offloaded and kept."""

import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fusewright.bench.turns import Result, ShowStatus
from fusewright.bench.workers import check_losses, release
from fusewright.bench.workloads import Workload, batches, build
from fusewright.hf.patch import patch
from fusewright.runtime.device import synchronize


class Row(NamedTuple):
    work: Workload
    contestants: tuple[str, ...] = ("fusewright",)
    layers: int | None = None
    """Those that run. The others' weights stay in memory."""


def _work(label: str, tokens: int, steps: int, four_bit: bool = False) -> Workload:
    return Workload(label, "Llama-3-8B", 1, tokens, steps, is_padded=False, four_bit=four_bit)


ROWS = [
    Row(_work("8B LoRA, 1x32768", 32768, 2), ("fusewright", "kept")),
    Row(_work("8B LoRA, 1x65536", 65536, 1)),
    Row(_work("8B QLoRA, 1x500000, two of its layers", 500000, 1, four_bit=True), layers=2),
]


def _measure(contestant: str, row: Row, device: torch.device) -> Result:
    """The last step's time, and the peak of all, with the optimizer's state in place from the start."""
    model, module = build("fusewright", row.work, device, Path()), torch.get_device_module(device)
    patch(model, activations="offload" if contestant == "fusewright" else "keep")
    stack, trained = model.get_base_model().model, [one for one in model.parameters() if one.requires_grad]
    layers, stack.layers = stack.layers, stack.layers[: row.layers]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    for parameter in trained:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    module.reset_peak_memory_stats(device)
    losses: list[float] = []
    for batch in islice(batches(row.work, model.config.vocab_size), row.work.steps):
        start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(**{name: value.to(device) for name, value in batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        synchronize(device)
        seconds, losses = time.perf_counter() - start, [*losses, loss.item()]
    del layers
    return {"wall_ms": 1000 * seconds, "peak_mib": module.max_memory_allocated(device) / 2**20, "losses": losses}


def race(device: torch.device, show_status: ShowStatus) -> Iterator[dict[str, Any]]:
    for row in ROWS:
        results = {}
        for name in row.contestants:
            show_status(f"{row.work.label}: {name}")
            results[name] = _measure(name, row, device)
            release(device)
        check_losses(row.work.label, results, "kept")
        yield {"op": "train", "case": row.work.label, "bound": "step", "tokens": row.work.tokens, "results": results}
