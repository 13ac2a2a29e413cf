"""Races one case of the delta rule on a GPU."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.bench import timing
from fusewright.bench.inference import backend_of
from fusewright.bench.ops import make_step
from fusewright.bench.peers import PEERS
from fusewright.ops.case import Case, Draw
from fusewright.runtime.dispatch import explain, use_backend
from fusewright.runtime.memory import peak_memory
from fusewright.testing import oracle


def _some_heads(x: Tensor, heads: int) -> Tensor:
    """Eight, from the first to the last, of an input or a result. Fewer would let chance decide a head's single sum."""
    chosen = torch.linspace(0, heads - 1, min(8, heads), device=x.device).long()
    if x.dim() == 1:
        return x.unflatten(0, (heads, -1))[chosen].flatten()
    return x.index_select(2 if x.shape[2] == heads else 1, chosen)


def _check(case: Case, inputs: dict[str, Any], draw: Draw) -> dict[str, float]:
    """The whole call runs. Some of its heads are compared with the torch backend's in float64."""
    assert case.tolerance is not None
    inputs = {name: x.detach().requires_grad_(not case.forward_only) for name, x in inputs.items()}
    heads = inputs["v"].shape[2]
    upstream = oracle.upstream_for(oracle.outputs_of(case.function(**inputs, **case.options)), draw)
    found = oracle.evaluate(case.function, inputs, case.options, upstream)
    fewer = oracle.widened({name: _some_heads(x, heads) for name, x in inputs.items()}, torch.float64)
    with use_backend("torch"):
        exact = oracle.evaluate(case.function, fewer, case.options, [_some_heads(x, heads) for x in upstream])
    errors = {name: oracle.relative_error(_some_heads(found[name], heads), exact[name]) for name in exact}
    for name, error in errors.items():
        if not error <= case.tolerance(name, draw.dtype):
            raise AssertionError(f"{case}: {name} has relative error {error:.3g}")
    return errors


def _contestant(name: str, case: Case, inputs: dict[str, Any]) -> Callable[..., Any] | None:
    """PyTorch's entry is the torch backend, since the recurrence would need a state for every token."""
    if name == "pytorch":
        return use_backend("torch")(case.function)
    if name in ("fusewright", "triton"):
        return case.function
    return PEERS[name][1](case, set(inputs)) if name in PEERS else None


def race(
    case: Case, contestants: Sequence[str], device: torch.device, dtype: torch.dtype, limits: dict[str, float]
) -> dict[str, Any]:
    """As `inference.race`."""
    draw = Draw(device, dtype)
    inputs = case.inputs(draw)
    choice = explain(case.function, **inputs, **case.options)
    row: dict[str, Any] = {
        "op": case.op,
        "case": case.label,
        "backend": choice.backend,
        "bound": "delta",
        "limit_ms": 1000 * case.elements * dtype.itemsize / limits["bytes_per_second"],
        "errors": {},
        "results": {},
    }
    steps = {}
    with torch.autograd.set_multithreading_enabled(False):
        for name in [*contestants, *(["triton"] if choice.backend == "native" else [])]:
            ours = name in ("fusewright", "triton")
            with backend_of(name):
                if ours:
                    row["errors"][name] = _check(case, inputs, Draw(device, dtype, seed=1))
                try:
                    if function := _contestant(name, case, inputs):
                        step = make_step(case, function, inputs, draw)
                        peak = peak_memory(step, device)
                        steps[name] = step
                        row["results"][name] = {"peak_mib": None if peak is None else peak / 2**20, "turns_ms": []}
                except Exception as error:
                    if ours:
                        raise
                    row["results"][name] = {"failed": f"{type(error).__name__}: {error}"[:200]}
        for turn in range(3):
            for name, step in steps.items():
                if turn == 0 or name != "pytorch":
                    with backend_of(name):
                        row["results"][name]["turns_ms"].append(timing.wall_ms(step, device, budget=0.1))
    for name in steps:
        row["results"][name]["wall_ms"] = statistics.median(row["results"][name]["turns_ms"])
    return row
