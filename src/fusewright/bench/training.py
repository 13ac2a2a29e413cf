"""Races whole training steps. Each contestant has its own process, since Liger patches transformers globally."""

import gc
import itertools
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch

from fusewright.hf.patch import patch
from fusewright.runtime.toolchain import triton_version
from fusewright.train.loop import train
from fusewright.train.shapes import SHAPES, random_model, training_dtype

CONTESTANTS = ("fusewright", "pytorch", "compile", "liger")


class Row(NamedTuple):
    shape: str
    batch: int
    tokens: int
    steps: int
    rounds: int = 1
    """A step that waits on the host drifts with the host's load, so the contestants take several turns each."""


GPU_ROWS = [
    Row("Qwen3-0.6B", 8, 2048, 12),
    Row("Llama-3.2-1B", 8, 2048, 12),
    Row("Qwen3-0.6B", 1, 2048, 10, rounds=3),
    Row("Llama-3.2-1B", 1, 2048, 10, rounds=3),
]
EXPERT_ROWS = [Row("Qwen3-30B-A3B (4 layers)", 8, 2048, 10)]
CPU_ROWS = [Row("SmolLM2-135M", 2, 256, 7)]

_cold_cache: list[Any] = []


def _start(contestant: str) -> None:
    """The slow imports, which all processes do side by side before any is timed."""
    import transformers.modeling_utils  # noqa: F401

    if contestant == "fusewright" and triton_version():
        import triton

        _cold_cache.append(tempfile.TemporaryDirectory())  # so that the first step shows the whole compile time
        triton.knobs.cache.dir = _cold_cache[0].name


def build(contestant: str, shape: str, device: torch.device) -> Any:
    if contestant == "liger":
        import liger_kernel.transformers as liger

        getattr(liger, f"apply_liger_kernel_to_{SHAPES[shape]['model_type']}")()
    model = random_model(shape, device, training_dtype(device))
    if contestant == "fusewright":
        patch(model, strict=True)
    elif contestant == "compile":
        for layer in model.model.layers:
            layer.compile(dynamic=False)
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return model


def _measure(contestant: str, row: Row, device: torch.device) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(SHAPES[row.shape]["vocab_size"], (row.steps, row.batch, row.tokens), generator=generator)
    run = train(build(contestant, row.shape, device), list(ids.to(device)), learning_rate=1e-5)
    return {
        "wall_ms": 1000 * run.step_seconds,
        "peak_mib": None if run.peak_bytes is None else run.peak_bytes / 2**20,
        "first_step_s": run.first_step_seconds,
        "losses": run.losses,
    }


def _release(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def _take_turn(worker: ProcessPoolExecutor, contestant: str, row: Row, device: torch.device) -> dict[str, Any]:
    try:
        return worker.submit(_measure, contestant, row, device).result()
    except Exception as error:
        if contestant == "fusewright" and not isinstance(error, torch.OutOfMemoryError):
            raise
        return {"failed": f"{type(error).__name__}: {error}"[:200]}
    finally:
        with suppress(BrokenProcessPool):
            worker.submit(_release, device).result()


def _middle(turns: list[dict[str, Any]]) -> dict[str, Any]:
    """The first turn, which shows the cold start, with the median of the turns' step times."""
    if failures := [turn for turn in turns if "failed" in turn]:
        return failures[0]
    times = [turn["wall_ms"] for turn in turns]
    return {**turns[0], "wall_ms": statistics.median(times), "turns_ms": times}


def _check(row: Row, results: dict[str, Any]) -> None:
    ours, stock = (results.get(name, {}).get("losses", []) for name in ("fusewright", "pytorch"))
    if not all(abs(a - b) <= 2e-3 * abs(b) for a, b in zip(ours, stock, strict=False)):
        raise AssertionError(f"{row.shape}: the patched losses {ours} differ from the stock losses {stock}")


def race(
    rows: Sequence[Row], contestants: Sequence[str], device: torch.device, announce: Callable[[str], object]
) -> Iterator[dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in contestants if name in CONTESTANTS
        }
        for started in [worker.submit(_start, name) for name, worker in workers.items()]:
            started.result()
        for row in rows:
            label = f"{row.shape} {row.batch}x{row.tokens}"
            turns: dict[str, list[dict[str, Any]]] = {name: [] for name in workers}
            for _, (name, worker) in itertools.product(range(row.rounds), workers.items()):
                announce(f"train {label}: {name}")
                turns[name].append(_take_turn(worker, name, row, device))
            results = {name: _middle(found) for name, found in turns.items()}
            _check(row, results)
            yield {"op": "train", "case": label, "bound": "step", "results": results}
