"""The public gated activations: validation, then dispatch."""

from typing import Literal

from torch import Tensor

from fusewright.ops.activation.reference import GluOptions
from fusewright.ops.common import check_choice, check_companion, check_float
from fusewright.runtime.dispatch import Backend, Op
from fusewright.runtime.triton_support import tensors_refusal


def _op(name: str) -> Op:
    return Op(
        name,
        Backend("triton", 20, "fusewright.ops.activation.kernels:glu", tensors_refusal),
        Backend("torch", 0, "fusewright.ops.activation.reference:glu"),
    )


SWIGLU, GEGLU, SITU_GLU = _op("swiglu"), _op("geglu"), _op("situ_glu")


def check_glu(gate: Tensor, up: Tensor | None) -> None:
    check_float("gate", gate)
    check_companion("up", up, gate.shape, "gate", gate)
    if up is None and gate.shape[-1] % 2:
        raise ValueError(
            f"gate has shape {tuple(gate.shape)} and up is None; pass up, or one tensor of even width holding both"
        )


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`. Without `up`, the last dimension of `gate` holds both: the gate half, then the up half."""
    check_glu(gate, up)
    options = GluOptions("silu")
    if SWIGLU.registered and (result := SWIGLU.offer((gate, up), options, gate, up)) is not None:
        return result
    return SWIGLU(options, gate, up)


def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: Literal["tanh", "none"] = "tanh") -> Tensor:
    """`gelu(gate, approximate) * up`. Without `up`, `gate` holds both halves, as in `swiglu`."""
    check_glu(gate, up)
    check_choice("approximate", approximate, ("tanh", "none"))
    options = GluOptions("gelu_tanh" if approximate == "tanh" else "gelu")
    if GEGLU.registered and (result := GEGLU.offer((gate, up, approximate), options, gate, up)) is not None:
        return result
    return GEGLU(options, gate, up)


def situ_glu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`4 * tanh(gate / 4) * sigmoid(gate) * 25 * tanh(up / 25)`: Kimi K3's SwiGLU, which cannot pass ±100.

    Without `up`, `gate` holds both halves, as in `swiglu`.
    """
    check_glu(gate, up)
    options = GluOptions("situ")
    if SITU_GLU.registered and (result := SITU_GLU.offer((gate, up), options, gate, up)) is not None:
        return result
    return SITU_GLU(options, gate, up)
