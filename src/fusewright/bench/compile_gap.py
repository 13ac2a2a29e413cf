"""What `torch.compile` adds to a patched step. Turns in two processes differ by more than that.

So one model takes pairs of steps, one with its compiled functions and one without, in a random order.
"""

import math
import random
import statistics
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor

from fusewright.train.loop import train

_WARM_UP = 6


def _switch(model: Any) -> Callable[[bool], None]:
    """Puts the compiled layers and loss in, or takes them out. Weights and CUDA graphs stay where they are."""
    slots = [(vars(layer), "_compiled_call_impl") for layer in model.model.layers] + [(vars(model), "_loss_function")]
    compiled = [state[name] for state, name in slots]

    def switch(on: bool) -> None:
        for (state, name), function in zip(slots, compiled, strict=True):
            if on:
                state[name] = function
            else:
                state.pop(name, None)

    return switch


def summary(seconds: Sequence[float], compiled: Sequence[bool]) -> dict[str, float]:
    """The mean and median of the pairs' differences, and the median's 95% interval by the sign test."""
    on, off = ([1000 * s for s, kind in zip(seconds, compiled, strict=True) if kind is k] for k in (True, False))
    gaps = sorted(a - b for a, b in zip(on, off, strict=True))
    tails = accumulate(math.comb(len(gaps), below) / 2 ** len(gaps) for below in range(len(gaps)))
    if (outside := sum(tail <= 0.025 for tail in tails) - 1) < 0:
        raise ValueError(f"there are {len(gaps)} pairs of steps; a 95% interval needs at least 6")
    return {
        "pairs": len(gaps),
        "step_ms": statistics.median(off),
        "mean_ms": statistics.fmean(gaps),
        "median_ms": statistics.median(gaps),
        "low_ms": gaps[outside],
        "high_ms": gaps[-1 - outside],
    }


def measure(model: Any, batches: Callable[[int], Sequence[Tensor]], pairs: int, rate: float) -> dict[str, float]:
    """The model's layers and loss must be compiled. `batches(n)` gives n of them."""
    shuffler = random.Random(0)
    order = [on for _ in range(pairs) for on in shuffler.sample((True, False), 2)]
    train(model, batches(_WARM_UP), rate)
    switch = _switch(model)
    # The loop's first two steps and its last are not plain ones.
    upcoming = iter([True, *order, True, True])
    run = train(model, batches(len(order) + 3), rate, lambda: switch(next(upcoming)))
    return summary(run.seconds[2:-1], order)
