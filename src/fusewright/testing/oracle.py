"""The accuracy promise: errors against a wider oracle are at most twice PyTorch's own, plus a small floor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.case import Case, Draw

FLOORS = {torch.float64: 1e-12, torch.float32: 1e-6, torch.float16: 1e-4, torch.bfloat16: 1e-3}


@dataclass(frozen=True)
class Error:
    """Relative L2 errors of one output or gradient."""

    ours: float
    pytorch: float
    floor: float
    tolerance: float = 0.0

    @property
    def passed(self) -> bool:
        return self.ours <= max(2 * self.pytorch + self.floor, self.tolerance)


def relative_error(value: Tensor, exact: Tensor) -> float:
    """‖value - exact‖ / ‖exact‖, or the absolute error where the exact value is zero."""
    norm = float(exact.norm())
    return float((value.to(exact.dtype) - exact).norm()) / (norm if norm > 1e-12 else 1.0)


def outputs_of(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [part for part in result if part is not None]


def leaves_of(inputs: dict[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in inputs.items() if isinstance(value, Tensor) and value.requires_grad}


def upstream_for(outputs: Sequence[Tensor], draw: Draw) -> list[Tensor]:
    """Random gradients laid out like the outputs; 1 for a scalar loss."""
    return [
        torch.empty_like(output).copy_(draw.normal(*output.shape)) if output.dim() else torch.ones_like(output)
        for output in outputs
    ]


def evaluate(
    function: Callable[..., Any], inputs: dict[str, Any], options: dict[str, Any], upstream: Sequence[Tensor]
) -> dict[str, Tensor]:
    """Every output and every gradient, by name."""
    outputs, leaves = outputs_of(function(**inputs, **options)), leaves_of(inputs)
    results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    live = [
        (output, grad.to(output.dtype)) for output, grad in zip(outputs, upstream, strict=True) if output.requires_grad
    ]
    if leaves:
        grads = torch.autograd.grad([pair[0] for pair in live], list(leaves.values()), [pair[1] for pair in live])
        results.update({f"gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)})
    return results


def widened(inputs: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    return {
        name: value.detach().to(dtype).requires_grad_(value.requires_grad)
        if isinstance(value, Tensor) and value.is_floating_point()
        else value
        for name, value in inputs.items()
    }


def check_inference(
    case: Case, draw: Draw, *, inputs: dict[str, Any] | None = None, function: Callable[..., Any] | None = None
) -> float:
    """`check` for an op without gradients. Returns the worst error as a share of what is allowed."""
    assert case.inference is not None
    arguments = {**(case.inputs(draw) if inputs is None else inputs), **case.options}
    try:
        return case.inference.check((function or case.function)(**arguments), **arguments)
    except AssertionError as error:
        raise AssertionError(f"{case}: {error}") from None


def check(
    case: Case,
    draw: Draw,
    *,
    inputs: dict[str, Any] | None = None,
    upstream: Sequence[Tensor] | None = None,
    function: Callable[..., Any] | None = None,
    oracle: torch.dtype = torch.float64,
) -> dict[str, Error]:
    """Runs a case, by default on its own inputs and function, and raises `AssertionError` if it breaks the promise."""
    inputs = case.inputs(draw) if inputs is None else inputs
    if upstream is None:
        with torch.no_grad():
            upstream = upstream_for(outputs_of(case.baseline(**inputs, **case.options)), draw)
    exact = evaluate(case.baseline, widened(inputs, oracle), case.options, upstream)
    stock = evaluate(case.baseline, inputs, case.options, upstream)
    ours = evaluate(function or case.function, inputs, case.options, upstream)

    errors = {}
    for name, wanted in exact.items():
        found = ours[name]
        if (found.shape, found.dtype) != (stock[name].shape, stock[name].dtype):
            raise AssertionError(f"{case}: {name} is {found.dtype} {tuple(found.shape)}, unlike PyTorch's")
        tolerance = case.tolerance(name, draw.dtype) if case.tolerance else 0.0
        error = Error(relative_error(found, wanted), relative_error(stock[name], wanted), FLOORS[draw.dtype], tolerance)
        if not error.passed:
            raise AssertionError(
                f"{case}: {name} has relative error {error.ours:.3g}; PyTorch's is {error.pytorch:.3g}"
            )
        errors[name] = error
    return errors
