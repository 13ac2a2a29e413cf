"""Races one op's case."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.bench import timing
from fusewright.bench.peers import PEERS
from fusewright.bench.turns import Result, failure
from fusewright.ops.case import Case, Draw
from fusewright.runtime.dispatch import explain
from fusewright.testing import oracle


def _contestant(name: str, case: Case, inputs: dict[str, Any]) -> Callable[..., Any] | None:
    if name == "fusewright":
        return case.function
    if name == "pytorch":
        return case.baseline
    if name == "compile":
        torch.compiler.reset()
        return torch.compile(case.baseline, dynamic=False)
    return PEERS[name][1](case, set(inputs))


def training_step(function: Callable[..., Any], inputs: dict[str, Any], draw: Draw) -> timing.Timed:
    """One forward and backward pass, already run once."""
    leaves = list(oracle.leaves_of(inputs).values())
    upstream = oracle.upstream_for(oracle.outputs_of(function(**inputs)), draw)

    def step() -> object:
        return torch.autograd.grad(oracle.outputs_of(function(**inputs)), leaves, upstream)

    step()
    return step


def make_step(case: Case, function: Callable[..., Any], inputs: dict[str, Any], draw: Draw) -> timing.Timed:
    if not case.forward_only:
        return training_step(function, inputs | case.options, draw)
    frozen = {name: value.detach() for name, value in inputs.items()}
    function(**frozen, **case.options)
    return lambda: function(**frozen, **case.options)


def _measure(case: Case, step: timing.Timed, device: torch.device) -> Result:
    peak_mib = timing.peak_mib(step, device)
    return {
        "wall_ms": timing.wall_ms(step, device),
        "kernel_ms": timing.kernel_ms(step, device),
        "host_us": timing.host_us(step, device) if case.forward_only else None,
        "peak_mib": peak_mib,
    }


def race(
    case: Case, contestants: Sequence[str], device: torch.device, dtype: torch.dtype, limits: dict[str, float]
) -> dict[str, Any]:
    """Raises `AssertionError` if our result is wrong. A rival that fails is recorded, and the race goes on."""
    draw = Draw(device, dtype)
    errors = oracle.check(case, draw, oracle=torch.float64 if dtype is torch.float32 else torch.float32)
    seconds = max(case.elements * dtype.itemsize / limits["bytes_per_second"], case.flops / limits["flops_per_second"])
    row: dict[str, Any] = {
        "op": case.op,
        "case": case.label,
        "backend": explain(case.function, **case.inputs(draw), **case.options).backend,
        "bound": "host" if case.forward_only else "compute" if case.flops else "memory",
        "limit_ms": 1000 * seconds,
        "errors": {name: {"fusewright": error.ours, "pytorch": error.pytorch} for name, error in errors.items()},
        "results": {},
    }
    # The hand-over to autograd's worker thread can cost more than a small op does.
    with torch.autograd.set_multithreading_enabled(False):
        for name in contestants:
            inputs = case.inputs(draw)  # fresh, since some rivals overwrite theirs
            try:
                if function := _contestant(name, case, inputs):
                    row["results"][name] = _measure(case, make_step(case, function, inputs, draw), device)
            except Exception as error:
                if name == "fusewright":
                    raise
                row["results"][name] = failure(error)
    return row
