"""Replaces the causal convolutions of `[B, D, T]`: `f(x, weight, bias, activation)`, and the one for decoding, which
takes a state after x and overwrites it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.hf import probe
from fusewright.hf.delta.documents import INDEX_KEYWORD, Documents
from fusewright.hf.delta.function import FusedFunction, parameters, unusual
from fusewright.hf.recipe import Declined
from fusewright.ops.common import compute_dtype
from fusewright.ops.convolution.api import causal_conv1d
from fusewright.ops.packing import end_to_end

_ACTIVATIONS = (None, "silu", "swish")
_SHARED = ["weight", "bias", "activation"]


def is_convolution(value: Any) -> bool:
    names = parameters(value)
    return _SHARED in (names[1:4], names[2:5])


def _masked(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, starts: Tensor) -> Tensor:
    """The convolution of `[B, T, D]`, without the taps that reach into another document. The compiler fuses it."""
    wide, tokens, taps = compute_dtype(x.dtype), x.shape[1], weight.shape[1]
    rows, weight = F.pad(x.to(wide), (0, 0, taps - 1, 0)), weight.to(wide)
    owners = F.pad(starts, (taps - 1, 0)).cumsum(1)[..., None]
    y = rows[:, taps - 1 :] * weight[:, -1]
    for tap in range(taps - 1):
        same = owners[:, tap : tap + tokens] == owners[:, taps - 1 :]
        y = y + torch.where(same, rows[:, tap : tap + tokens], 0) * weight[:, tap]
    y = y if bias is None else y + bias.to(wide)
    return (F.silu(y) if silu else y).to(x.dtype)


class FusedConvolution(FusedFunction):
    what = "convolution"
    understood = tuple(_SHARED)
    foreign = (INDEX_KEYWORD, "initial_states", "return_final_states")

    def __init__(self, stock: Callable[..., Any]) -> None:
        self.stateful = parameters(stock)[1] != "weight"
        super().__init__(stock, ("x", "state") if self.stateful else ("x",))
        self.activations = tuple(filter(self._agrees, _ACTIVATIONS))
        if not self.activations:
            raise Declined(f"its {self.definition.__name__} is not a causal depthwise convolution")

    def __str__(self) -> str:
        return "causal_conv1d"

    def _agrees(self, activation: str | None) -> bool:
        for tokens, taps, scale, biased in ((9, 4, 1.0, True), (1, 3, 1e4, False), (2, 4, 1e-3, False)):
            x, weight = probe.random_leaf(2, 6, tokens, scale=scale), probe.random_leaf(6, taps)
            bias = probe.random_leaf(6) if biased else None
            theirs = scale * torch.randn(2, 6, taps).float()
            ours = theirs.clone()
            try:
                found = self.definition(x, *[theirs] * self.stateful, weight, bias, activation)
            except Exception:
                return False
            wanted = self.run({"x": x, "state": ours, "weight": weight, "bias": bias, "activation": activation}, None)
            leaves = [t for t in (x, weight, bias) if t is not None]
            if not (probe.same_function(found, wanted, leaves) and torch.equal(theirs, ours)):
                return False
        return True

    def refusal(self, given: dict[str, Any], documents: Documents | None) -> str | None:
        x, weight, state = given["x"], given["weight"], given["state"] if self.stateful else None
        if reason := unusual([x, weight, given["bias"], state], documents):
            return reason
        if given["activation"] not in self.activations:
            return f"its activation is {given['activation']}, not SiLU"
        if x.dim() != 3 or weight.dim() != 2:
            return "its input is not [batch, channels, tokens]"
        if state is not None and (state.shape[2] != weight.shape[1] or documents is not None):
            return "it continues from a state"
        if documents is not None and (x.shape[0] != documents.rows or x.shape[2] < documents.tokens):
            return "it is given only some of the tokens"
        return None

    def run(self, given: dict[str, Any], documents: Documents | None) -> Tensor:
        x, weight, bias = given["x"].mT, given["weight"], given["bias"]
        activation: Any = None if given["activation"] is None else "silu"
        if self.stateful:
            state = given["state"]
            initial = state.clone() if torch.is_grad_enabled() else state  # the backward pass may read it
            y, final = causal_conv1d(
                x, weight, bias, activation=activation, initial_state=initial, output_final_state=True
            )
            state.copy_(final)
            return y.mT
        if documents is None or documents.pieces is not None:
            return causal_conv1d(x, weight, bias, activation=activation, group=documents and documents.pieces)[0].mT

        cached = x.shape[1] - documents.tokens  # a cache puts its last inputs in front of each row
        if documents.starts is not None:
            return _masked(
                x, weight, bias, activation is not None, F.pad(documents.starts.to(x.device), (cached, 0))
            ).mT
        assert documents.bounds is not None
        bounds = documents.bounds.to(x.device)
        if cached:
            bounds = bounds + cached * ((bounds + documents.tokens - 1) // documents.tokens)
        y, _ = causal_conv1d(end_to_end(x), weight, bias, activation=activation, cu_seqlens=bounds)
        return y.reshape(x.shape).mT
