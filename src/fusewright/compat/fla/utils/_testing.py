"""FLA's measures of error, and the assertion that its tests use."""

import warnings

from torch import Tensor

from fusewright.compat.fla.utils._environment import setting
from fusewright.ops.common import compute_dtype


def _wide(x: Tensor) -> Tensor:
    """Errors are measured in float32 at least, since the square of a small float16 error would be zero."""
    return x.detach().to(compute_dtype(x.dtype))


def _rms(x: Tensor) -> float:
    return x.square().mean().sqrt().item()


def get_abs_err(x: Tensor, y: Tensor) -> float:
    """The largest difference."""
    return (_wide(x) - _wide(y)).abs().max().item()


def get_err_ratio(x: Tensor, y: Tensor) -> float:
    """The root mean square of the difference, relative to x's."""
    return _rms(_wide(x) - _wide(y)) / (_rms(_wide(x)) + 1e-8)


def assert_close(
    prefix: str, ref: Tensor, tri: Tensor, ratio: float, warning: bool = False, err_atol: float = 1e-6
) -> None:
    """Passes if no element is off by more than `err_atol`, or if `get_err_ratio` is below `ratio`. NaN always fails.

    Any other failure only warns under `warning`. So does one under `FLA_CI_ENV` whose ratio is below 0.01, or whose
    largest difference is at most 0.3.
    """
    largest, relative = get_abs_err(ref, tri), get_err_ratio(ref, tri)
    if largest <= err_atol or relative < ratio:
        return
    for name, tensor in (("ref", ref), ("tri", tri)):
        if tensor.isnan().any():
            raise AssertionError(f"{prefix}: {name} holds NaN")
    message = f"{prefix}: the error ratio is {relative:.6g}, not below {ratio}; the largest difference is {largest:.6g}"
    if not warning and not (setting("FLA_CI_ENV") and (relative < 0.01 or largest <= 0.3)):
        raise AssertionError(message)
    warnings.warn(message, stacklevel=2)
