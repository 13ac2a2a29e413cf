"""Runs an attention module's own code around `rotated_qkv`, which has done the work of its first children."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf.deferred_norm import DeferredNorm
from fusewright.hf.norms import NormRecipe
from fusewright.hf.placeholder import computed
from fusewright.hf.recipe import is_plain, recipe_of, stock_forward
from fusewright.hf.sublayers import recompute
from fusewright.hf.sublayers.branch import Branch
from fusewright.hf.sublayers.linears import ONE_BY_ONE, linears_for
from fusewright.hf.sublayers.projected import Projected, Rotated, Route
from fusewright.ops.sublayer.api import add_projection, rotated_qkv
from fusewright.ops.sublayer.reference import Linear, Scaling
from fusewright.runtime.decisions import note
from fusewright.runtime.device import autocast_dtype

TABLES = "position_embeddings"
"""The keyword that holds cos and sin."""


@dataclass(frozen=True)
class FusedAttention:
    projections: tuple[str, ...]
    """The children for q, k, v and the output."""
    norms: tuple[str, ...]
    """Those of q and k, or none."""
    head_size: int

    def run(self, module: nn.Module, normed: DeferredNorm, tables: Any, call: Callable[[], Any]) -> Any:
        """The result of `call`, which gives `normed` to the module's code, or None if this call does not fit."""
        x, children = normed.x, module._modules
        autocast, dtype = autocast_dtype(x), normed.settings[3]
        layers: list[Any] = [children.get(name) for name in self.projections]
        norms = [children.get(name) for name in self.norms]
        linears, heads = linears_for(layers, dtype, autocast), self._head_norms(norms, x)
        if isinstance(linears, str) or heads is None or not self._fits(x, tables, linears):
            note(ONE_BY_ONE, linears if isinstance(linears, str) else "its norms or its rotation are of another kind")
            return None
        adds = normed.adds and linears[3].weight.shape[0] == x.shape[2]
        q, k, v, *rows = rotated_qkv(
            x, normed.weight, linears[:3], *tables,
            scaling=Scaling(*normed.settings[:3]), head_weights=heads[0], head_scaling=heads[1], adds=adds,
        )  # fmt: skip

        results: list[Any] = [
            Projected(
                partial(_project, layer, normed),
                (x.shape[0], x.shape[1], linear.weight.shape[0]),
                Rotated(value, Route(self.head_size, True, norm), *tables),
            )
            for layer, linear, value, norm in zip(layers, linears, (q, k), norms or (None, None), strict=False)
        ]

        def output(attended: Any) -> Any:
            if norms:
                recompute.forget(attended, q, k, heads[1])
            fits = is_plain(attended) and attended.shape[:-1] == x.shape[:2] and (autocast or attended.dtype is dtype)
            if not (rows and fits and autocast_dtype(x) is autocast):
                return _project(layers[3], attended)
            summed = partial(_summed, rows.pop(), attended, linears[3], x.shape)
            return Branch(partial(_project, layers[3], attended), x, summed)

        try:
            for layer, result in zip(layers, [*results, v], strict=False):
                layer.__dict__["forward"] = partial(_serve, layer, normed, autocast, [result])
            layers[3].__dict__["forward"] = output
            return call()
        finally:
            for layer in layers:
                layer.__dict__.pop("forward", None)

    def _fits(self, x: Tensor, tables: Any, linears: list[Linear]) -> bool:
        if x.dim() != 3 or type(tables) is not tuple or len(tables) != 2 or not all(map(is_plain, tables)):
            return False
        (batch, tokens, _), (cos, sin), size = x.shape, tables, self.head_size
        if cos.shape != sin.shape or cos.shape not in ((1, tokens, size), (batch, tokens, size)):
            return False
        return cos.device == sin.device == x.device and not any([one.weight.shape[0] % size for one in linears[:2]])

    def _head_norms(self, norms: list[Any], x: Tensor) -> tuple[list[Any], Scaling] | None:
        found = []
        for norm in norms:
            recipe = recipe_of(norm)
            if not isinstance(recipe, NormRecipe) or (one := recipe.of_heads(norm, self.head_size, x.device)) is None:
                return None
            found.append(one)
        if not found:
            return [None, None], Scaling()
        (q_weight, scaling), (k_weight, other) = found
        return ([q_weight, k_weight], scaling) if scaling == other and q_weight.dtype is k_weight.dtype else None


def _project(layer: nn.Module, x: Any) -> Any:
    return stock_forward(layer, computed(x))


def _summed(rows: Tensor, attended: Tensor, linear: Linear, shape: torch.Size) -> Tensor:
    return add_projection(rows, attended, linear).view(shape)


def _serve(layer: nn.Module, normed: DeferredNorm, autocast: Any, ready: list[Any], input: Any) -> Any:
    if input is normed and ready and normed.is_pending() and autocast_dtype(normed.x) is autocast:
        return ready.pop()
    return _project(layer, input)
