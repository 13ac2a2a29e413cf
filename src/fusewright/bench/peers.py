"""The installed rivals, each called at its own defaults with a case's arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.case import Case
from fusewright.runtime.toolchain import is_installed

Contestant = Callable[..., Any]
_LIGER_OPTIONS = {"linear_jsd": {"beta"}, "kl_div": {"reduction"}, "group_norm": {"num_groups"}, "mrope": {"sections"}}


def _liger(case: Case, names: set[str]) -> Contestant | None:
    from liger_kernel.transformers import functional as liger

    def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
        return liger.liger_fused_add_rms_norm(x, residual, weight, 1e-6)

    def linear_dpo(input: Tensor, linear_weight: Tensor, target: Tensor, ref_input: Tensor, ref_weight: Tensor) -> Any:
        from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss

        return LigerFusedLinearDPOLoss()(linear_weight, input, target, None, ref_input, ref_weight)[0]

    def linear_jsd(
        student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor, target: Tensor
    ) -> Any:
        heads = student_input, student_weight, teacher_input, teacher_weight
        return liger.liger_fused_linear_jsd(*heads, target, case.options.get("beta", 0.5))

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
        "group_norm": lambda x, weight, bias: liger.liger_group_norm(
            x, weight, bias, x.shape[1], case.options["num_groups"], 1e-5
        ),
        "mrope": lambda q, k, cos, sin: liger.liger_qwen2vl_mrope(q, k, cos, sin, case.options["sections"]),
        "linear_dpo": linear_dpo,
        "linear_jsd": linear_jsd,
        "jsd": lambda input, target: liger.liger_jsd(input, target),
        "kl_div": lambda input, target: liger.liger_kl_div(input, target, reduction=case.options["reduction"]),
    }
    call = calls.get(case.op)
    takes = call is not None and set(call.__code__.co_varnames[: call.__code__.co_argcount]) == names
    if call is None or not takes or case.options.keys() - _LIGER_OPTIONS.get(case.op, set()):
        return None
    return lambda **arguments: call(**{name: arguments[name] for name in names})


def _trl(case: Case, names: set[str]) -> Contestant | None:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE, _ChunkedLogProbFunction

    def scored(input: Tensor, weight: Tensor, target: Tensor, *outputs: str) -> list[Tensor]:
        """As its trainers do, it takes the counted tokens only."""
        mask, settings = target != -100, (1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, outputs)
        found = _ChunkedLogProbFunction.apply(input[mask], weight, None, target[mask], *settings)
        return [part.new_zeros(mask.shape).masked_scatter(mask, part) for part in found if part is not None]

    def linear_dpo(input: Tensor, linear_weight: Tensor, target: Tensor, ref_input: Tensor, ref_weight: Tensor) -> Any:
        ratios = scored(input, linear_weight, target)[0] - scored(ref_input, ref_weight, target)[0]
        return -torch.nn.functional.logsigmoid(0.1 * torch.sub(*ratios.sum(1).chunk(2))).mean()

    def linear_jsd(target: Tensor, beta: float = 0.5, **heads: Tensor) -> Any:
        tensors = [
            heads.get(f"{side}_{part}") for side in ("student", "teacher") for part in ("input", "weight", "bias")
        ]
        return ChunkedDivergenceFunction.apply(*tensors, beta)[0].mean()

    calls: dict[str, Contestant] = {
        "linear_log_probs": lambda input, linear_weight, target, entropy: scored(
            input, linear_weight, target, "entropy"
        ),
        "linear_dpo": linear_dpo,
        "linear_jsd": linear_jsd,
    }
    return None if "teacher_ids" in names else calls.get(case.op)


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
    "unsloth": ("unsloth", lambda case, names: None),  # these two race whole steps only
    "torchao": ("torchao", lambda case, names: None),
    "cce": ("cut_cross_entropy", _cut_cross_entropy),
    "fla": ("fla", _flash_linear_attention),
    "trl": ("trl", _trl),
}


def installed_peers(device: torch.device) -> list[str]:
    """All are Triton libraries, so they race on GPUs only."""
    return [name for name, (module, _) in PEERS.items() if device.type in ("cuda", "xpu") and is_installed(module)]
