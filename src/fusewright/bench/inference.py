"""Races one case of an op that has no gradient."""

import statistics
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from fusewright.bench import timing
from fusewright.ops.case import Case, Draw
from fusewright.runtime.dispatch import explain, use_backend
from fusewright.runtime.memory import peak_memory
from fusewright.testing.oracle import check_inference


def _step(name: str, case: Case, inputs: dict[str, Any], draw: Draw) -> timing.Timed | None:
    assert case.inference is not None
    if name == "pytorch" and case.inference.float_product:
        return case.inference.float_product(inputs, draw)
    if name == "compile":
        torch.compiler.reset()
        function = torch.compile(case.baseline, dynamic=False)
    elif name in ("fusewright", "triton", "pytorch"):
        function = case.baseline if name == "pytorch" else case.function
    else:
        return None
    return lambda: function(**inputs, **case.options)


def backend_of(name: str) -> AbstractContextManager[None]:
    return use_backend("triton") if name == "triton" else nullcontext()


def race(
    case: Case, contestants: Sequence[str], device: torch.device, dtype: torch.dtype, limits: dict[str, float]
) -> dict[str, Any]:
    """As `ops.race`. Where a GPU's choice is native code, the Triton kernel that it replaces is raced too."""
    assert case.inference is not None
    draw = Draw(device, dtype)
    inputs, product = case.inputs(draw), case.inference.float_product is not None
    choice = explain(case.function, **inputs, **case.options)
    moved = case.elements * dtype.itemsize + case.inference.int8_bytes
    row: dict[str, Any] = {
        "op": case.op,
        "case": case.label,
        "backend": choice.backend,
        "bound": "int8_product" if product else "int8_memory",
        "limit_ms": None if product else 1000 * moved / limits["bytes_per_second"],
        "errors": {},
        "results": {},
    }
    replaced = ["triton"] if choice.reasons.get("triton") == "native has the higher priority" else []
    steps = {}
    for name in [*contestants, *replaced]:
        ours = name in ("fusewright", "triton")
        with backend_of(name):
            if ours:
                row["errors"][name] = check_inference(case, draw, inputs=inputs)
            try:
                if step := _step(name, case, inputs, draw):
                    step()
                    peak = peak_memory(step, device)
                    steps[name] = step
                    row["results"][name] = {
                        "kernel_ms": sum(timing.kernel_times(step, device).values()) or None,
                        "peak_mib": None if peak is None else peak / 2**20,
                        "turns_ms": [],
                    }
            except Exception as error:
                if ours:
                    raise
                row["results"][name] = {"failed": f"{type(error).__name__}: {error}"[:200]}
    # Taking turns shares out a GPU's power limit, and a CPU's other work, among the contestants.
    for _ in range(15 if device.type == "cpu" else 3):
        for name, step in steps.items():
            with backend_of(name):
                row["results"][name]["turns_ms"].append(timing.wall_ms(step, device, budget=0.1))
    for name in steps:
        row["results"][name]["wall_ms"] = statistics.median(row["results"][name]["turns_ms"])
    return row
