"""Contestants take turns, which shares out a GPU's power limit and heat, and a host's other work, among them."""

import statistics
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from fusewright.bench import timing
from fusewright.runtime.dispatch import use_backend

Result = dict[str, Any]
"""One contestant's figures, as the results file holds them."""
ShowStatus = Callable[[str], object]
"""Tells the user what is being measured now."""

OUR_BACKENDS = ("fusewright", "triton")
"""The contestants that run our op: on its chosen backend, and on Triton."""


def failure(error: Exception) -> Result:
    return {"failed": f"{type(error).__name__}: {error}"[:200]}


def _summary(turns: list[Result]) -> Result:
    if failures := [turn for turn in turns if "failed" in turn]:
        return failures[0]
    times = [turn["wall_ms"] for turn in turns]
    return {**turns[0], "wall_ms": statistics.median(times), "turns_ms": times}


def take_turns(
    counts: Mapping[str, int], measure: Callable[[str], Result], after_last: Callable[[str], object] | None = None
) -> dict[str, Result]:
    """Measures each contestant in rotation, until it has had its count of turns.

    Its result is its first failure, or else its first turn, which shows the cold start, with the median `wall_ms`.
    """
    turns: dict[str, list[Result]] = {name: [] for name in counts}
    for turn in range(1, max(counts.values(), default=0) + 1):
        for name, count in counts.items():
            if turn <= count:
                turns[name].append(measure(name))
            if turn == count and after_last:
                after_last(name)
    return {name: _summary(found) for name, found in turns.items()}


def backend_of(name: str) -> AbstractContextManager[None]:
    return use_backend("triton") if name == "triton" else nullcontext()


def time_steps(
    counts: Mapping[str, int], prepare: Callable[[str], tuple[timing.Timed, Result] | None], device: torch.device
) -> dict[str, Result]:
    """`take_turns` for one op. `prepare` gives a contestant's step and its other figures, or None if it has no such op.

    A rival that cannot be prepared is recorded as failed. Our own errors are raised.
    """
    steps, results = {}, {}
    for name in counts:
        try:
            with backend_of(name):
                if prepared := prepare(name):
                    steps[name], results[name] = prepared
        except Exception as error:
            if name in OUR_BACKENDS:
                raise
            results[name] = failure(error)

    def measure(name: str) -> Result:
        with backend_of(name):
            return results[name] | {"wall_ms": timing.wall_ms(steps[name], device, budget=0.1)}

    return results | take_turns({name: counts[name] for name in steps}, measure)
