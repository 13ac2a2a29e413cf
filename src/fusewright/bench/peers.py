"""The installed rivals, each called at its own defaults with a case's arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.case import Case
from fusewright.runtime.toolchain import is_installed

Contestant = Callable[..., Any]


def _liger(case: Case, names: set[str]) -> Contestant | None:
    from liger_kernel.transformers import functional as liger

    def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
        return liger.liger_fused_add_rms_norm(x, residual, weight, 1e-6)

    calls: dict[str, Contestant] = {
        "rms_norm": lambda x, weight: liger.liger_rms_norm(x, weight, 1e-6),
        "add_rms_norm": add_rms_norm,
        "layer_norm": lambda x, weight, bias: liger.liger_layer_norm(x, weight, bias, 1e-5),
        "rope": lambda q, k, cos, sin: liger.liger_rope(q, k, cos, sin),
        "swiglu": lambda gate, up: liger.liger_swiglu(gate, up),
        "geglu": lambda gate, up: liger.liger_geglu(gate, up),
        "cross_entropy": lambda input, target: liger.liger_cross_entropy(input, target),
        "linear_cross_entropy": lambda input, linear_weight, target: liger.liger_fused_linear_cross_entropy(
            input, linear_weight, target
        ),
    }
    call = calls.get(case.op)
    takes = call is not None and set(call.__code__.co_varnames[: call.__code__.co_argcount]) == names
    return call if takes and not case.options else None


def _cut_cross_entropy(case: Case, names: set[str]) -> Contestant | None:
    if case.op != "linear_cross_entropy" or case.options or "linear_bias" in names:
        return None
    from cut_cross_entropy import linear_cross_entropy

    return lambda input, linear_weight, target: linear_cross_entropy(input, linear_weight, target)


def _flash_linear_attention(case: Case, names: set[str]) -> Contestant | None:
    from fla import ops
    from fla.modules.causal_conv1d import causal_conv1d

    if case.op == "causal_conv1d" and "initial_state" not in names:
        return lambda weight, **others: causal_conv1d(weight=weight[:, 0], **others)
    return getattr(ops, case.op) if case.tolerance else None  # type: ignore[no-any-return]


PEERS = {
    "liger": ("liger_kernel", _liger),
    "cce": ("cut_cross_entropy", _cut_cross_entropy),
    "fla": ("fla", _flash_linear_attention),
}


def installed_peers(device: torch.device) -> list[str]:
    """All are Triton libraries, so they race on GPUs only."""
    return [name for name, (module, _) in PEERS.items() if device.type in ("cuda", "xpu") and is_installed(module)]
