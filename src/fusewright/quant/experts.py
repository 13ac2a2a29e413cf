"""Mixtures of experts whose weights are stacked: recognising them, and their quantised form."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf import probe
from fusewright.hf.experts import eager_forward, is_stack
from fusewright.nn.int8 import QuantizedLinear
from fusewright.ops.activation.api import geglu, swiglu
from fusewright.ops.int8.producers import int8_swiglu
from fusewright.ops.moe.api import routed_experts
from fusewright.runtime.dispatch import forced_backend
from fusewright.runtime.triton_support import triton_refusal

STACKS = ("gate_up_proj", "down_proj")
"""`[experts, 2 * inner, hidden]` with the gate first, and `[experts, hidden, inner]`."""
_MOST_READS = 4
"""Each choice reads its expert's weights. From so many for each expert, expanding them all is cheaper."""
GATINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": swiglu,
    "gelu_tanh": geglu,
    "gelu": lambda both: geglu(both, approximate="none"),
}


def routed(chosen: Tensor, count: int) -> Iterator[tuple[int, Tensor]]:
    """Each expert that has tokens, with its positions in the flattened `chosen`. The host waits for the counts."""
    chosen = chosen.flatten()
    parts = chosen.argsort(stable=True).split(torch.bincount(chosen, minlength=count).tolist())
    return ((expert, positions) for expert, positions in enumerate(parts[:count]) if len(positions))


def mix(run_expert: Callable[[int, Tensor], Tensor], count: int, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    results = x.new_zeros(chosen.numel(), x.shape[-1])
    for expert, positions in routed(chosen, count):
        results[positions] = run_expert(expert, x[positions // chosen.shape[1]]).to(x.dtype)
    return (results.view(*chosen.shape, x.shape[-1]) * weights[..., None]).sum(1).to(x.dtype)


def _gating_of(module: nn.Module) -> str | None:
    """The key in GATINGS, if the module computes what `QuantizedExperts` does. It probes a narrow stand-in."""
    parameters = dict(module.named_parameters())
    if tuple(sorted(parameters, reverse=True)) != STACKS or not is_stack(module):
        return None
    count, hidden, inner = parameters["down_proj"].shape
    if parameters["gate_up_proj"].shape != (count, 2 * inner, hidden):
        return None
    with probe.sandbox(), torch.no_grad():
        copy: Any = object.__new__(type(module))
        gate_up, down = torch.randn(count, 6, hidden) / hidden**0.5, torch.randn(count, hidden, 3)
        copy.__dict__.update(module.__dict__, _parameters=dict(zip(STACKS, (gate_up, down), strict=True)))
        chosen, weights, found = torch.rand(5, count).argsort(1)[:, :2], torch.rand(5, 2)[:, :count], set(GATINGS)
        for scale in probe.SCALES:
            x = torch.randn(5, hidden) * scale
            try:
                stock = eager_forward(module)(copy, x, chosen, weights)
            except Exception:  # the model's own code, on inputs it was not written for
                return None
            for name, gating in GATINGS.items():
                ours = mix(lambda e, rows, f=gating: f(rows @ gate_up[e].T) @ down[e].T, count, x, chosen, weights)  # type: ignore[misc]
                found -= set() if probe.close(stock, ours) else {name}
    return min(found, default=None)


def gatings(stacks: Iterable[nn.Module]) -> dict[nn.Module, str | None]:
    """Stacks that are alike share one probe."""
    keys = {module: probe.fingerprint(module) for module in stacks}
    found = {key: _gating_of(module) for key, module in {key: module for module, key in keys.items()}.items()}
    return {module: found[key] for module, key in keys.items()}


class QuantizedExperts(nn.Module):
    """Each child holds one matrix of every expert, one above the other.

    In the kernels, all experts run at once and nothing waits for the device. Their activations then stay floats.
    """

    def __init__(self, count: int, gating: str, gate_up_proj: QuantizedLinear, down_proj: QuantizedLinear) -> None:
        super().__init__()
        self.num_experts, self.gating, self.gate_up_proj, self.down_proj = count, gating, gate_up_proj, down_proj

    def _product(self, layer: QuantizedLinear, expert: int, x: Tensor, scale: Any, dtype: torch.dtype) -> Tensor:
        height = layer.out_features // self.num_experts
        rows = slice(expert * height, (expert + 1) * height)
        return layer.multiply(x, layer.weight[rows], layer.weight_scale[rows], None, scale, out_dtype=dtype)

    def _run_expert(self, expert: int, x: Tensor) -> Tensor:
        both = self._product(self.gate_up_proj, expert, x, self.gate_up_proj.scale_argument, x.dtype)
        scale = self.down_proj.scale_argument
        if self.gating == "silu" and self.down_proj.format in ("token", "static"):
            inner, scale = int8_swiglu(both, scale=scale)
        else:
            inner = GATINGS[self.gating](both)
        return self._product(self.down_proj, expert, inner, scale, x.dtype)

    def _grouped(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        from fusewright.ops.narrow.kernels import by_rows, expanded

        count, layers = self.num_experts, (self.gate_up_proj, self.down_proj)
        if chosen.numel() > _MOST_READS * count:
            up, down = (expanded(one.weight, one.weight_scale, x.dtype).unflatten(0, (count, -1)) for one in layers)
            return routed_experts(x, chosen, weights, up, down, activation=self.gating).to(x.dtype)  # type: ignore[arg-type]
        flat = chosen.flatten().contiguous()
        inner = GATINGS[self.gating](by_rows(x, layers[0].weight, layers[0].weight_scale, None, flat, count))
        results = by_rows(inner, layers[1].weight, layers[1].weight_scale, None, flat, count)
        return (results.view(*chosen.shape, -1) * weights[..., None]).sum(1).to(x.dtype)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, backend = hidden_states, forced_backend()
        has_gradient = torch.is_grad_enabled() and (x.requires_grad or top_k_weights.requires_grad)
        is_usual = top_k_index.numel() and not (has_gradient or torch.compiler.is_compiling())
        if is_usual and backend != "torch" and (x.is_cuda or backend == "triton") and not triton_refusal(x):
            return self._grouped(x, top_k_index, top_k_weights)
        return mix(self._run_expert, self.num_experts, x, top_k_index, top_k_weights)

    def extra_repr(self) -> str:
        return f"{self.num_experts}, gating={self.gating!r}"


Int8Experts = QuantizedExperts
"""Stored pickles name it."""
