"""Races one case of an op that has no gradient."""

from collections.abc import Sequence
from typing import Any

import torch

from fusewright.bench import timing
from fusewright.bench.turns import OUR_BACKENDS, Result, backend_of, time_steps
from fusewright.ops.case import Case, Draw
from fusewright.runtime.dispatch import explain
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
    }

    steps: dict[str, timing.Timed] = {}

    def prepare(name: str) -> tuple[timing.Timed, Result] | None:
        if name in OUR_BACKENDS:
            row["errors"][name] = check_inference(case, draw, inputs=inputs)
        if (step := _step(name, case, inputs, draw)) is None:
            return None
        step()
        steps[name] = step
        return step, {"peak_mib": timing.peak_mib(step, device)}

    replaced = ["triton"] if choice.reasons.get("triton") == "native has the higher priority" else []
    counts = dict.fromkeys([*contestants, *replaced], 15 if device.type == "cpu" else 3)
    results = time_steps(counts, prepare, device)
    for name, step in steps.items():  # last, since the profiler leaves each launch slower
        with backend_of(name):
            results[name]["kernel_ms"] = timing.kernel_ms(step, device)
    return row | {"results": results}
