"""The public int8 products: validation, then dispatch."""

from typing import Literal

import torch
from torch import Tensor

from fusewright.extensions.backends import extension_refusal
from fusewright.ops.common import check_choice, check_companion, check_device
from fusewright.ops.int8 import extensions, reference, tuning
from fusewright.ops.int8.reference import MAX_INT32_DEPTH, LinearOptions, TernaryOptions
from fusewright.ops.int8.scales import NARROW_FLOATS, Dynamic, Scale, check_scale, check_tensor
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.dispatch import Backend, Op, forced_backend
from fusewright.runtime.inference import inference_only
from fusewright.runtime.triton_support import opaque_refusal, tensors_refusal, triton_refusal

_cpu_refusal = extension_refusal(extensions.CPU, "native")
_cuda_refusal = extension_refusal(extensions.CUDA, "native")
_TOO_DEEP = f"its int32 sums hold at most {MAX_INT32_DEPTH} products"
_INPUT_DTYPES = (*NARROW_FLOATS, torch.int8)


def _triton_refusal(options: LinearOptions, x: Tensor, *others: Tensor | None) -> str | None:
    return _TOO_DEEP if x.shape[-1] > MAX_INT32_DEPTH else triton_refusal(x, *others)


def _native_refusal(
    options: LinearOptions, x: Tensor, x_scale: Tensor | None, weight: Tensor, *others: Tensor | None
) -> str | None:
    outputs, depth = weight.shape
    if depth > MAX_INT32_DEPTH:
        return _TOO_DEEP
    if reason := opaque_refusal(x, x_scale, weight, *others):
        return reason
    if not x.is_cuda:
        return _cpu_refusal(x)
    if reason := _cuda_refusal(x):
        return reason
    if forced_backend() == "native" or torch.compiler.is_compiling():
        return None
    plan = tuning.plan(x.numel() // max(depth, 1), outputs, x.device)
    fast = tuning.suits_hopper(x, weight) if plan.native.cluster else tuning.is_aligned(weight)
    if (plan.faster == "native" and fast) or triton_refusal(x):
        return None
    return "triton is the faster at this shape"


LINEAR = Op(
    "int8_linear",
    Backend("native", 30, "fusewright.ops.int8.native:linear", _native_refusal),
    Backend("triton", 20, "fusewright.ops.int8.kernels.linear:linear", _triton_refusal),
    Backend("torch", 0, "fusewright.ops.int8.reference:linear"),
)
TERNARY = Op(
    "int8_ternary_matmul",
    Backend("triton", 20, "fusewright.ops.int8.kernels.ternary:ternary_matmul", tensors_refusal),
    Backend("torch", 0, "fusewright.ops.int8.reference:ternary_matmul"),
)


def _allocate_linear(
    options: LinearOptions, x: Tensor, x_scale: Tensor | None, weight: Tensor, *others: Tensor | None
) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=options.out_dtype)]


def _allocate_ternary(options: TernaryOptions, x: Tensor, packed: Tensor) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], packed.shape[1]), dtype=torch.int32)]


_linear = inference_only(LINEAR, inputs=6, options=LinearOptions, allocate=_allocate_linear)
_ternary = inference_only(TERNARY, inputs=2, options=TernaryOptions, allocate=_allocate_ternary)


def result_dtype(x: Tensor, requantised: bool, out_dtype: torch.dtype | None) -> torch.dtype:
    if requantised:
        if out_dtype not in (None, torch.int8):
            raise ValueError(f"out_dtype is {out_dtype}, but output_scale asks for int8; pass only one of them")
        return torch.int8
    if out_dtype is None:
        return autocast_dtype(x) or (torch.float32 if x.dtype is torch.int8 else x.dtype)
    if out_dtype is torch.int8:
        raise ValueError("out_dtype is torch.int8; pass output_scale too, the real value of one step of the result")
    check_choice("out_dtype", out_dtype, NARROW_FLOATS)
    return out_dtype


def int8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Scale,
    *,
    bias: Tensor | None = None,
    activation: Literal["silu"] | None = None,
    input_scale: Scale | Dynamic = "token",
    output_scale: Scale | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(Q(x) @ weight.T * input_scale * weight_scale + bias)`, with exact integer sums. It has no gradient.

    `Q(x) = clamp(round(x / input_scale), -128, 127)`, as in `int8_quantize`.

    Scales, bias and activation are applied in float32, and the result is rounded once. Any sizes work. The backends
    are:

    - native on a CPU: threaded AVX-512 VNNI, AVX2 or portable code, by what the CPU has and `ATEN_CPU_CAPABILITY`
      allows. With many tokens, AVX2 is fastest when few neighbouring activations are both large, as under dynamic
      scales. Uniformly random or saturated int8 input takes 16-bit products, which are as exact and slower.
    - native on an NVIDIA GPU: from sm_80, a kernel that streams the weights for few tokens. On Hopper, also a
      persistent product for many tokens, with `in` a multiple of 16 and `out` of 8.
    - triton: the other GPU shapes. On Hopper a measured table chooses between it and native for each range of tokens
      and outputs. Other GPUs are untested, and there native takes up to 16 tokens.
    - torch: `torch._int_mm`, or exact float32 products of slices. It also takes `in` above 131071, where sums may
      pass int32.

    Args:
        x: `[..., in]`: floats, or int8 values that are already quantised.
        weight: int8 `[out, in]`.
        weight_scale: `[out]` or `[out, 1]`, or one number.
        bias: `[out]`, in real units.
        input_scale: "token" or "tensor" takes it from the largest magnitude of each row, or of all x. Otherwise it is
            one number, or a tensor `[...]` with one for each row. Int8 x needs one of those.
        output_scale: one number. The result is then quantised to int8.
        out_dtype: by default autocast's, or else x's, or float32 for int8 x.
    """
    check_tensor("x", x, _INPUT_DTYPES)
    check_tensor("weight", weight, (torch.int8,), ", as int8_quantize(weight) returns it")
    shape = weight.shape
    if len(shape) != 2 or shape[1] != x.shape[-1]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; for x of shape {tuple(x.shape)} it must be [out, {x.shape[-1]}]"
        )
    check_device("weight", weight, "x", x)
    outputs = (shape[0],)
    if bias is not None:
        check_tensor("bias", bias, NARROW_FLOATS)
        check_companion("bias", bias, outputs, "weight", weight)
    if activation is not None:
        check_choice("activation", activation, (None, "silu"))
    if isinstance(input_scale, str):
        check_choice("input_scale", input_scale, ("token", "tensor"))
        if x.dtype is torch.int8:
            raise ValueError(f"x is int8 and input_scale is {input_scale!r}; pass the scale that x was quantised with")
        x_scale = None
    else:
        x_scale = check_scale("input_scale", input_scale, x.shape[:-1], "x", x)
    scales = check_scale("weight_scale", weight_scale, outputs, "weight", weight)
    out_scale = None if output_scale is None else check_scale("output_scale", output_scale, (), "x", x)
    dtype = result_dtype(x, out_scale is not None, out_dtype)
    options = LinearOptions(dtype, activation == "silu", x_scale is None and input_scale == "tensor")
    args = (options, x, x_scale, weight, scales, bias, out_scale)
    public = (x, weight, weight_scale, bias, activation, input_scale, output_scale, out_dtype)
    if LINEAR.registered and (result := LINEAR.offer(public, *args)) is not None:
        return result
    return _linear(*args)[0]


def _check_packed(packed: Tensor) -> None:
    check_tensor("packed", packed, (torch.uint8,), ", as pack_ternary returns it")
    if packed.dim() != 2:
        raise ValueError(f"packed has shape {tuple(packed.shape)}; it must be [ceil(in / 4), out]")


def int8_ternary_matmul(x: Tensor, packed: Tensor) -> Tensor:
    """The exact int32 product of int8 x, `[..., in]`, and the `[in, out]` weights that `pack_ternary` packed.

    The triton backend unpacks in registers. The torch backend unpacks the whole weight on each call.
    """
    check_tensor("x", x, (torch.int8,), ", as int8_quantize(x) returns it")
    _check_packed(packed)
    check_device("packed", packed, "x", x)
    depth = x.shape[-1]
    if packed.shape[0] != (depth + 3) // 4:
        raise ValueError(
            f"packed has shape {tuple(packed.shape)}; for x of shape {tuple(x.shape)} "
            f"it must be [{(depth + 3) // 4}, out]"
        )
    if depth >= 2**23:
        raise ValueError(f"x has shape {tuple(x.shape)}; a sum of 2^23 products may not fit int32, so split the rows")
    options = TernaryOptions(depth)
    if TERNARY.registered and (result := TERNARY.offer((x, packed), options, x, packed)) is not None:
        return result
    return _ternary(options, x, packed)[0]


def pack_ternary(weight: Tensor) -> Tensor:
    """Packs `[in, out]` weights of -1, 0 and 1, in any dtype, into uint8 `[ceil(in / 4), out]`.

    Bits `2i` and `2i + 1` of packed row `r` hold `weight[i * ceil(in / 4) + r] + 1`. Rows past the end count as zero.
    So a byte holds the four quarters of `in`, not four neighbours. Code 3, which is never written, decodes to 2.
    """
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight is a {type(weight).__name__}; pass a torch.Tensor")
    if weight.dim() != 2:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; it must be [in, out]")
    wrong = (weight != 0) & (weight.abs() != 1) if weight.is_signed() else weight > 1
    if wrong.any():
        raise ValueError(f"weight holds {weight[wrong][0].item()}; round it to -1, 0 and 1 first")
    padded = torch.nn.functional.pad(weight.to(torch.int8), (0, 0, 0, -weight.shape[0] % 4))
    codes = (padded + 1).to(torch.uint8).reshape(4, padded.shape[0] // 4, padded.shape[1])
    return codes[0] | codes[1] << 2 | codes[2] << 4 | codes[3] << 6


def unpack_ternary(packed: Tensor, *, rows: int | None = None) -> Tensor:
    """The int8 weights that `pack_ternary` packed. Give their `rows` if that was not a multiple of 4."""
    _check_packed(packed)
    if rows is not None and (rows < 0 or (rows + 3) // 4 != packed.shape[0]):
        raise ValueError(
            f"rows is {rows}, but packed has shape {tuple(packed.shape)}; it must have ceil(rows / 4) rows"
        )
    return reference.unpack(packed)[:rows]
