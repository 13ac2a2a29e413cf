"""The public ops that emit int8: validation, then dispatch. They compute in float32 and round once, to int8."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from fusewright.extensions.backends import extension_refusal
from fusewright.ops.activation.api import check_glu
from fusewright.ops.common import check_choice, check_companion, check_device
from fusewright.ops.int8 import extensions
from fusewright.ops.int8.reference import RopeOptions, RowOptions
from fusewright.ops.int8.scales import NARROW_FLOATS, Dynamic, Scale, check_scale, check_tensor
from fusewright.ops.norm.api import check_norm, check_offset
from fusewright.ops.rope.api import shape_problem
from fusewright.runtime.dispatch import Backend, Op
from fusewright.runtime.inference import inference_only
from fusewright.runtime.triton_support import opaque_refusal, tensors_refusal, triton_refusal

PerToken = Scale | Literal["token"]
_cpu_refusal = extension_refusal(extensions.CPU, "native")


def _native_refusal(options: RowOptions, x: Tensor, *others: Tensor | None) -> str | None:
    return _cpu_refusal(x) or opaque_refusal(x, *others)


def _rope_triton_refusal(options: RopeOptions, x: Tensor, *others: Tensor) -> str | None:
    return "it takes head sizes up to 8192" if x.shape[-1] > 8192 else triton_refusal(x, *others)


def _allocate_rows(
    options: RowOptions, x: Tensor, up: Tensor | None, weight: Tensor | None, bias: Tensor | None, scale: Tensor | None
) -> list[Tensor]:
    width = x.shape[-1] // 2 if options.kind == "swiglu" and up is None else x.shape[-1]
    values = x.new_empty((*x.shape[:-1], width), dtype=torch.int8)
    count = 1 if options.per_tensor else math.prod(x.shape[:-1])
    return [values] if scale is not None else [values, x.new_empty(count, dtype=torch.float32)]


def _row_op(name: str) -> Op:
    return Op(
        name,
        Backend(
            "native", 30, "fusewright.ops.int8.native:rows", _native_refusal, exists=lambda _, x, *others: x.is_cpu
        ),
        Backend("triton", 20, "fusewright.ops.int8.kernels.rows:rows", tensors_refusal),
        Backend("torch", 0, "fusewright.ops.int8.reference:rows"),
    )


_ROW_OPS = {
    kind: (op := _row_op(name), inference_only(op, inputs=5, options=RowOptions, allocate=_allocate_rows))
    for kind, name in {
        "plain": "int8_quantize",
        "rms_norm": "int8_rms_norm",
        "layer_norm": "int8_layer_norm",
        "swiglu": "int8_swiglu",
    }.items()
}
ROPE = Op(
    "int8_rope",
    Backend("triton", 20, "fusewright.ops.int8.kernels.rope:rope", _rope_triton_refusal),
    Backend("torch", 0, "fusewright.ops.int8.reference:rope"),
)
_rope = inference_only(ROPE, inputs=5, options=RopeOptions, allocate=lambda _, x, *others: [x.new_empty(x.shape)])


def _produce(public: tuple[Any, ...], options: RowOptions, x: Tensor, *others: Tensor | None) -> tuple[Tensor, Tensor]:
    """`public` holds the caller's arguments, with `scale` last. `others` are `up`, the weight and the bias."""
    scale, given = public[-1], None
    if not isinstance(scale, str):
        given = check_scale("scale", scale, x.shape[:-1], "x", x)
    elif scale == "tensor" and options.kind != "plain":
        raise ValueError("scale is 'tensor', which takes a second pass; use the float op, then int8_quantize")
    else:
        check_choice("scale", scale, ("token", "tensor") if options.kind == "plain" else ("token",))
    op, run = _ROW_OPS[options.kind]
    if op.registered and (result := op.offer(public, options, x, *others, given)) is not None:
        return result
    results = run(options, x, *others, given)
    found = results[1] if given is None else given
    one = given is not None and given.shape[0] == 1 and not (isinstance(scale, Tensor) and scale.shape == x.shape[:-1])
    return results[0], found.reshape(() if one or options.per_tensor else x.shape[:-1])


def _check_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> None:
    check_tensor("x", x, NARROW_FLOATS)
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None:
            check_tensor(name, vector, NARROW_FLOATS)
    check_norm(x, weight, eps)
    check_companion("bias", bias, (x.shape[-1],), "x", x)


def int8_quantize(x: Tensor, *, scale: Scale | Dynamic = "token") -> tuple[Tensor, Tensor]:
    """Returns `(values, scale)`, where `values = clamp(round(x / scale), -128, 127)` in int8. Ties go to even.

    These rules hold for every int8 op, on every backend:

    - Float inputs are float32, bfloat16 or float16. An op computes in float32, the division included, and rounds
      once.
    - A row that holds NaN or infinity gets a dynamic scale that is not finite, and so a row of NaN from
      `int8_linear`. Under a given scale infinity saturates, and NaN becomes 0.
    - A given scale must be finite and positive. That is checked for a Python number, but not inside a tensor. On a
      GPU a number costs a small launch, so keep scales in tensors.
    - An int8 result ends the autograd graph, but a scale does not, so quantise weights under `no_grad`.

    This op, the int8 norms and `int8_swiglu` have a native backend on a CPU only. Forcing it leaves them alone on a
    GPU.

    Args:
        x: `[..., width]`. For a linear layer's weight, "token" gives each output channel its scale.
        scale: "token" is `max(absmax, 1e-5) / 127` of each row, shaped `[...]`, and "tensor" the same of all x.
            Otherwise it is given: one number, or a tensor with one for each row.
    """
    check_tensor("x", x, NARROW_FLOATS)
    options = RowOptions("plain", per_tensor=isinstance(scale, str) and scale == "tensor")
    return _produce((x, scale), options, x, None, None, None)


def int8_rms_norm(
    x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6, offset: float = 0.0, scale: PerToken = "token"
) -> tuple[Tensor, Tensor]:
    """`int8_quantize(rms_norm(x, weight, ...), scale=scale)` in one pass."""
    _check_norm(x, weight, None, eps)
    check_offset(weight, offset)
    public = (x, weight, eps, offset, scale)
    return _produce(public, RowOptions("rms_norm", float(eps), float(offset)), x, None, weight, None)


def int8_layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5, scale: PerToken = "token"
) -> tuple[Tensor, Tensor]:
    """`int8_quantize(layer_norm(x, weight, bias, eps=eps), scale=scale)` in one pass."""
    _check_norm(x, weight, bias, eps)
    public = (x, weight, bias, eps, scale)
    return _produce(public, RowOptions("layer_norm", float(eps)), x, None, weight, bias)


def int8_swiglu(gate: Tensor, up: Tensor | None = None, *, scale: PerToken = "token") -> tuple[Tensor, Tensor]:
    """`int8_quantize(swiglu(gate, up), scale=scale)` in one pass. Without `up`, `gate` holds both halves."""
    check_tensor("gate", gate, NARROW_FLOATS)
    if up is not None:
        check_tensor("up", up, NARROW_FLOATS)
    check_glu(gate, up)
    return _produce((gate, up, scale), RowOptions("swiglu"), gate, up, None, None)


def int8_rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    input_scale: Scale,
    output_scale: Scale,
    *,
    interleaved: bool = False,
    half_tables: bool = False,
) -> Tensor:
    """`rope` of `x * input_scale`, quantised again with `output_scale`. Each scale is one number.

    x is int8 `[batch, heads, tokens, head size]`. The tables, which must be finite, and the options are `rope`'s.
    """
    check_tensor("x", x, (torch.int8,))
    check_tensor("cos", cos, NARROW_FLOATS)
    check_tensor("sin", sin, NARROW_FLOATS)
    check_device("cos", cos, "x", x)
    check_companion("sin", sin, cos.shape, "cos", cos)
    if problem := shape_problem(x, None, cos, half_tables, "x"):
        raise ValueError(problem)
    scales = check_scale("input_scale", input_scale, (), "x", x), check_scale("output_scale", output_scale, (), "x", x)
    args = (RopeOptions(bool(interleaved), bool(half_tables)), x, cos, sin, *scales)
    public = (x, cos, sin, input_scale, output_scale, interleaved, half_tables)
    if ROPE.registered and (result := ROPE.offer(public, *args)) is not None:
        return result
    return _rope(*args)[0]
