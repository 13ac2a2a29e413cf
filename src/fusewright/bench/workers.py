"""Each contestant in a race of whole steps has its own process, since Liger and Unsloth patch transformers globally."""

import gc
import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress

import torch

from fusewright.bench.turns import Result, failure


def start(stack: ExitStack, names: Iterable[str], prepare: Callable[[str], object]) -> dict[str, ProcessPoolExecutor]:
    """A rival that cannot be prepared fails again in its turn, where that is recorded."""
    context = multiprocessing.get_context("spawn")
    workers = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in names}
    for started in [worker.submit(prepare, name) for name, worker in workers.items()]:
        started.exception()
    return workers


def release(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def measure_in(
    worker: ProcessPoolExecutor, measure: Callable[..., Result], contestant: str, row: object, device: torch.device
) -> Result:
    try:
        return worker.submit(measure, contestant, row, device).result()
    except Exception as error:
        if contestant == "fusewright" and not isinstance(error, torch.OutOfMemoryError):
            raise
        return failure(error)
    finally:
        with suppress(BrokenProcessPool):
            worker.submit(release, device).result()


def check_losses(label: str, results: dict[str, Result], rival: str, tolerance: float = 2e-3) -> None:
    ours, theirs = (results.get(name, {}).get("losses", []) for name in ("fusewright", rival))
    if not all(abs(a - b) <= tolerance * abs(b) for a, b in zip(ours, theirs, strict=False)):
        raise AssertionError(f"{label}: our losses {ours} differ from {rival}'s {theirs}")
