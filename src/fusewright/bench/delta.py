"""Races one case of the delta rule on a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.bench import timing
from fusewright.bench.ops import make_step
from fusewright.bench.peers import PEERS
from fusewright.bench.turns import OUR_BACKENDS, Result, time_steps
from fusewright.ops.case import Case, Draw
from fusewright.runtime.dispatch import explain, use_backend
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
    if name in OUR_BACKENDS:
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
    }

    def prepare(name: str) -> tuple[timing.Timed, Result] | None:
        if name in OUR_BACKENDS:
            row["errors"][name] = _check(case, inputs, Draw(device, dtype, seed=1))
        if (function := _contestant(name, case, inputs)) is None:
            return None
        step = make_step(case, function, inputs, draw)
        return step, {"peak_mib": timing.peak_mib(step, device)}

    names = [*contestants, *(["triton"] if choice.backend == "native" else [])]
    with torch.autograd.set_multithreading_enabled(False):
        return row | {"results": time_steps({name: 1 if name == "pytorch" else 3 for name in names}, prepare, device)}
