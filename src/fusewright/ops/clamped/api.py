"""`clamped_swiglu`: validation, dispatch, then the running statistics."""

import math

import torch
from torch import Tensor

from fusewright.ops.clamped.gating import checked_constants
from fusewright.ops.clamped.reference import FORMATS, ClampedOptions
from fusewright.ops.common import FLOATS, check_choice, check_device
from fusewright.runtime.device import read_facts
from fusewright.runtime.dispatch import Backend, Op, trace_constant
from fusewright.runtime.triton_support import opaque_refusal, triton_refusal

_DTYPES = tuple(dict.fromkeys((*FLOATS, *FORMATS)))


@trace_constant
def _converts_fp8(device: torch.device) -> bool:
    return read_facts(device).fp8 and read_facts(device).vendor == "nvidia"


def _triton_refusal(options: ClampedOptions, x: Tensor, *numbers: Tensor | None) -> str | None:
    narrow = [dtype for dtype in (x.dtype, options.out_dtype) if dtype.itemsize == 1]
    if narrow and (torch.float8_e4m3fnuz in narrow or not _converts_fp8(x.device)):
        return "it takes float8_e4m3fn and float8_e5m2 on NVIDIA GPUs from sm_89, and no other FP8"
    if options.out_dtype is torch.float8_e5m2 and not options.saturate:
        return "its conversion to float8_e5m2 always saturates"
    if options.out_dtype is torch.float64:
        return "it has no float64 output"
    return opaque_refusal(x, *numbers) or triton_refusal(x.view(torch.uint8) if x.element_size() == 1 else x)


CLAMPED_SWIGLU = Op(
    "clamped_swiglu",
    Backend("triton", 20, "fusewright.ops.clamped.kernels:clamped_swiglu", _triton_refusal),
    Backend("torch", 0, "fusewright.ops.clamped.reference:clamped_swiglu"),
)


def _checked_number(name: str, number: Tensor | None, dtypes: tuple[torch.dtype, ...], x: Tensor) -> Tensor | None:
    if number is None:
        return None
    if not isinstance(number, Tensor) or number.dtype not in dtypes or number.numel() != 1:
        found = f"{number.dtype} of shape {tuple(number.shape)}" if isinstance(number, Tensor) else repr(number)
        raise ValueError(f"{name} is {found}; pass a tensor of one element, in {' or '.join(map(str, dtypes))}")
    if number.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, and clamped_swiglu has none for it; detach it")
    check_device(name, number, "x", x)
    return number.view(1)


def clamped_swiglu(
    x: Tensor,
    *,
    alpha: float = 1.702,
    limit: float | None = 7.0,
    input_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    expected_scale: Tensor | None = None,
    saturate: bool = False,
    actual_scale: Tensor | None = None,
    checksum: Tensor | None = None,
    live_rows: Tensor | None = None,
) -> Tensor:
    """`y = g * sigmoid(alpha * g) * (l + 1)`: g is `min(even columns, limit)`, and l is `clamp(odd columns, ±limit)`.

    The scales are float32 tensors of one element, on x's device, and nothing waits for the device.

    The triton backend takes float8_e4m3fn and float8_e5m2 on NVIDIA GPUs from sm_89, but a float8_e5m2 result only
    with `saturate`. Other FP8 runs on the torch backend.

    Args:
        x: `[..., 2 * width]`, in floats or FP8. There is no gradient with FP8 on either side.
        limit: None clamps nothing.
        input_scale: multiplies x.
        out_dtype: by default x's.
        expected_scale: the result is `y / expected_scale`.
        saturate: clip the result to ±MAX, which is 448 for float8_e4m3fn, 240 for float8_e4m3fnuz, 57344 for
            float8_e5m2 and 65472 for float16. Otherwise it overflows to infinity, or to NaN where there is none.
        actual_scale: raised atomically to `max|y| / MAX + 1e-30`. Zero it first; it can be a later `expected_scale`.
        checksum: int32. The XOR of y's float32 bits, over each run of 128 in a row, is added to it in place.
            Backends round y differently, so compare the checksums of one backend only.
        live_rows: an integer on the device. Later rows are not read, count in no statistic, and get zero gradients.
            Their results are left unwritten.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}; pass a torch.Tensor")
    if x.dtype not in _DTYPES:
        raise TypeError(f"x has dtype {x.dtype}; pass floats, or view the bytes as an FP8 dtype")
    if x.dim() == 0 or x.shape[-1] % 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; its last dimension must hold pairs of gate and linear values")
    dtype = x.dtype if out_dtype is None else out_dtype
    check_choice("out_dtype", dtype, _DTYPES)
    if (saturate or actual_scale is not None) and dtype not in FORMATS:
        raise ValueError(f"the result is {dtype}; saturate and actual_scale need FP8 or float16, so set out_dtype")
    if x.requires_grad and torch.is_grad_enabled() and 1 in (x.element_size(), dtype.itemsize):
        raise ValueError("x requires a gradient, and with FP8 there is none; detach it, or run under torch.no_grad()")
    scales = [
        _checked_number(name, scale, (torch.float32,), x)
        for name, scale in (
            ("input_scale", input_scale),
            ("expected_scale", expected_scale),
            ("actual_scale", actual_scale),
        )
    ]
    total = _checked_number("checksum", checksum, (torch.int32,), x)
    live = _checked_number("live_rows", live_rows, (torch.int32, torch.int64), x)
    options = ClampedOptions(
        *checked_constants(alpha, limit), dtype, bool(saturate), scales[2] is not None, total is not None
    )
    args = (options, x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), scales[0], scales[1], live)
    public = (x, alpha, limit, input_scale, out_dtype, expected_scale, saturate, actual_scale, checksum, live_rows)
    if CLAMPED_SWIGLU.registered and (result := CLAMPED_SWIGLU.offer(public, *args)) is not None:
        return result  # type: ignore[no-any-return]
    y, absmax, bits = CLAMPED_SWIGLU(*args)
    if scales[2] is not None or total is not None:
        first = x.new_zeros(1, dtype=torch.int64)  # scatters are atomic, so calls on several streams may share them
        if scales[2] is not None:
            scales[2].scatter_reduce_(0, first, absmax.view(1) / FORMATS[dtype].largest + 1e-30, "amax")
        if total is not None:
            total.scatter_add_(0, first, bits.view(1))
    return y.reshape(*x.shape[:-1], x.shape[-1] // 2)  # type: ignore[no-any-return]
