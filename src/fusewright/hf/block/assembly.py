"""Builds a call's `Part`s from a layer's children as they are now. Each function gives a reason where it cannot."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewright.hf import watchers
from fusewright.hf.block.description import AttentionForm, Block, Half
from fusewright.hf.block.projections import MLP, projections_of, settled
from fusewright.hf.mlps import MlpRecipe
from fusewright.hf.norms import NormRecipe
from fusewright.hf.recipe import is_plain, recipe_of
from fusewright.ops.activation.reference import GluOptions
from fusewright.ops.attention import choice
from fusewright.ops.attention.intervals import CausalRows
from fusewright.ops.attention.options import LARGEST_HEAD
from fusewright.ops.block.api import LEAST_NATIVE_ROWS, gradients_refusal, native_refusal
from fusewright.ops.block.batch import Batch
from fusewright.ops.block.branches import Attention, Mlp, SplitAttention
from fusewright.ops.block.node import Program
from fusewright.ops.block.norm import Norm
from fusewright.ops.block.passes import Part
from fusewright.ops.block.rotation import Rotation, Turn
from fusewright.ops.projection.description import Projection
from fusewright.ops.split import Split
from fusewright.runtime.decisions import note
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.dispatch import forced_backend, path_of
from fusewright.runtime.replay import Tensors

_NORMS = "one of its norms has a hook, no epsilon, or weights that are sharded or wider than its input"
_SHAPES = "a linear layer has changed its shape"
_NATIVE, _TRITON = (path_of("gated_mlp", backend) for backend in ("native", "triton"))


def _norm(module: Any, width: int, x: Tensor) -> Norm | None:
    recipe = recipe_of(module)
    if type(recipe) is not NormRecipe or (formula := recipe.plain) is None or (formula.center and formula.offset):
        return None
    if not formula.eps > 0:  # a batch may be filled up with rows of zeros
        return None
    weight, bias = [getattr(module, name) if name else None for name in (formula.weight, formula.bias)]
    for name, tensor in ((formula.weight, weight), (formula.bias, bias)):
        if name and not (is_plain(tensor) and tensor.shape == (width,) and tensor.device == x.device):  # type: ignore[union-attr]
            return None
        if name and not (x.dtype in (tensor.dtype, torch.float32) and tensor.is_contiguous()):  # type: ignore[union-attr]
            return None
    return Norm(weight, bias, formula.eps, formula.center, formula.offset, formula.cast == "before_weight")


def _part(branch: Attention | Mlp, half: Half, children: dict[str, Any], x: Tensor) -> Part | str:
    before, after = [name and _norm(children.get(name), x.shape[2], x) for name in (half.before, half.after)]
    if (half.before and not before) or (half.after and not after):
        return _NORMS
    return Part(branch, before or None, after or None, half.scale)


def _has_shapes(projections: list[Projection], width: int, joined: int, inner: int) -> bool:
    *first, last = [projection.weight.shape for projection in projections]
    return sum([rows for rows, _ in first]) == joined and last == (width, inner) and all([s[1] == width for s in first])


def _turn(form: AttentionForm, tables: Any, batch: Batch, x: Tensor) -> Turn | None:
    assert form.rotary is not None
    if type(tables) is not tuple or len(tables) != 2 or not all(map(is_plain, tables)):
        return None
    (cos, sin), kind = tables, form.rotary.tables
    if cos.shape != sin.shape or cos.shape[:-1] not in ((1, batch.length), (batch.rows, batch.length)):
        return None
    rotated = cos.shape[2] * (1 + (kind == "half"))
    if rotated % 2 or not (rotated == form.size or (0 < rotated < form.size and form.rotary.partial)):
        return None
    if cos.requires_grad or sin.requires_grad or not cos.device == sin.device == x.device:
        return None
    return Turn(form.rotary.interleaved, kind != "full", rotated // (1 + (kind != "full")))


def attention_inputs(setting: "Setting", tables: Any, batch: Batch) -> Tensors:
    found: Tensors = {} if setting.on_cudnn else {"bounds": batch.bounds}
    if turn := setting.turn:
        cos, sin = tables if turn.width == tables[0].shape[2] else [table[..., : turn.width] for table in tables]
        found["cos"], found["sin"] = batch.flat_tables(cos, sin)
    return found


class Setting(NamedTuple):
    """All that a layer's parts depend on, besides its block and its children."""

    x: tuple[torch.dtype, torch.device, int]
    dtype: torch.dtype
    """That of the products."""
    autocasts: bool
    turn: Turn | None
    on_cudnn: CausalRows | None
    not_native: str | None
    """Why attention is not in the native kernels."""
    caches: bool
    is_long: bool
    """Enough for the native products."""
    fp8_tokens: int
    """Rounded down to a power of two, or 0 if no product is to run in FP8."""
    backend: str | None
    split: Split | None


def setting_of(block: Block, x: Tensor, tables: Any, batch: Batch, caches: bool, in_fp8: bool) -> Setting | str:
    form, backend, cast = block.form, forced_backend(), autocast_dtype(x)
    dtype = cast or x.dtype
    if x.dtype not in (dtype, torch.float32) or (dtype is torch.float32 and backend != "triton"):
        return "a block multiplies in bfloat16 or float16, under autocast if its input is float32"
    if not batch.has_runs or form.size > LARGEST_HEAD:
        return f"its kernels take heads of up to {LARGEST_HEAD}, and a mask that shows each query one run of keys"
    turn = _turn(form, tables, batch, x) if form.rotary else None
    if form.rotary and not turn:
        return "its rotary tables have an unusual shape, or need a gradient"
    split = batch.split
    rows, key_heads = CausalRows(batch.rows, split.total if split else batch.length), form.shared_heads
    key_heads = max(1, key_heads // split.ranks) if split else key_heads
    elements = batch.count * (form.heads + 2 * form.shared_heads) * form.size  # cuDNN is untested past 32 bits
    is_usual = batch.is_causal and not (form.sinks or form.options.softcap) and elements < 2**31
    why, on_cudnn = choice.native_refusal(form.options, (form.size, form.size), dtype, x), None
    if is_usual and rows.suit_cudnn(form.size, dtype, x.device):
        if choice.prefers_cudnn(rows.rows, key_heads, rows.length, form.size, to_native=not why):
            why, on_cudnn = why or "cuDNN is faster on whole rows of this shape", rows
    kind, is_long = (x.dtype, x.device, x.shape[2]), batch.count >= LEAST_NATIVE_ROWS
    fp8_tokens = 2 ** batch.count.bit_length() // 2 * in_fp8
    return Setting(kind, dtype, cast is not None, turn, on_cudnn, why, caches, is_long, fp8_tokens, backend, split)


def program(block: Block, setting: Setting, layer: nn.Module, x: Tensor) -> tuple[Program | None, str]:
    """The whole layer; or its attention half or nothing, and why."""
    if isinstance(attention := _attention(block, setting, layer, x), str):
        return None, attention
    if isinstance(feed_forward := _feed_forward(block.feed_forward, setting, layer, x), str):
        return Program([attention]), feed_forward
    return Program([attention, feed_forward]), ""


def _attention(block: Block, setting: Setting, layer: nn.Module, x: Tensor) -> Part | str:
    half, form, children = block.attention, block.form, layer._modules
    module: Any = children[half.inner]
    if watchers.must_call(module):
        return "its attention has a hook"
    if isinstance(projections := projections_of(map(module._modules.get, form.projections), x), str):
        return projections
    widths = form.heads * form.size, form.shared_heads * form.size
    if not _has_shapes(projections, x.shape[2], widths[0] + 2 * widths[1], widths[0]):
        return _SHAPES
    norms: list[Any] = [
        _norm(module._modules.get(name), form.size if form.norms_by_head else width, x)
        for name, width in zip(form.norms, widths, strict=False)
    ]
    if not all(norms):
        return _NORMS
    rotation = Rotation(form.heads, form.shared_heads, form.size, setting.turn, form.norms_by_head, norms)
    sinks: Any = form.sinks and module._parameters.get(form.sinks)
    if form.sinks and not (
        is_plain(sinks) and (sinks.shape, sinks.stride(), sinks.device) == ((form.heads,), (1,), x.device)
    ):
        return "its sinks are sharded, or lie elsewhere"
    first = settled(projections[:-1], "attention's input", x, setting.fp8_tokens)
    projections = first + settled(projections[-1:], "attention's output", x, setting.fp8_tokens)
    fields = projections, setting.dtype, rotation, form.options, sinks, setting.caches, setting.on_cudnn
    trains_in_fp8 = any([projection.in_fp8 and projection.is_trained for projection in projections])
    reason, split = gradients_refusal(x) if trains_in_fp8 else None, setting.split
    natives = not setting.not_native, trains_in_fp8 and not reason
    part = _part(SplitAttention(*fields, *natives, split) if split else Attention(*fields, *natives), half, children, x)
    if trains_in_fp8 and not isinstance(part, str):
        path = f"attention's weight gradients, in {'cuBLAS' if reason else 'a native kernel'}"
        note(path, reason and f"not a native kernel, since {reason}")
    return part


def _feed_forward(half: Half, setting: Setting, layer: nn.Module, x: Tensor) -> Part | str:
    dtype, children = setting.dtype, layer._modules
    module: Any = children[half.inner]
    recipe = recipe_of(module)
    if type(recipe) is not MlpRecipe or not recipe.projections or not recipe.fits(module._modules):
        return "its feed-forward part has experts, a hook or a dropout"
    if isinstance(projections := projections_of(map(module._modules.get, recipe.projections), x), str):
        return projections
    inner = projections[-1].weight.shape[1]
    if not _has_shapes(projections, x.shape[2], 2 * inner, inner):
        return _SHAPES
    projections = settled(projections, MLP, x, setting.fp8_tokens, is_mlp=True)
    reason = "the triton backend is forced" if setting.backend == "triton" else None
    reason = reason or native_refusal(x, projections, dtype, recipe.activation, LEAST_NATIVE_ROWS * setting.is_long)
    part = _part(Mlp(projections, dtype, GluOptions(recipe.activation), not reason), half, children, x)
    if not isinstance(part, str):
        note(_TRITON if reason else _NATIVE, reason and f"not a native kernel, since {reason}")
    return part
