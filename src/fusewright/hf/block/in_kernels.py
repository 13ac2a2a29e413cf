"""Runs a call of a block in the kernels. Importing it takes Triton."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from fusewright.hf.attention.unpadded import FlatCache
from fusewright.hf.block import assembly, memo, small_steps, stack
from fusewright.hf.block.assembly import Setting, setting_of
from fusewright.hf.block.description import HALF, RECOMPUTES, TABLES, WHOLE, Block, Half, LayerCall
from fusewright.hf.recipe import patch_of
from fusewright.ops.block import node
from fusewright.ops.block.batch import Batch
from fusewright.runtime.decisions import note
from fusewright.runtime.dispatch import path_of

__all__ = ["run", "setting_of"]


def _by_modules(half: Half, layer: nn.Module, batch: Batch, x: Tensor) -> Tensor:
    y = x = batch.flat(x) if batch.left_out else x
    for name in filter(None, (half.before, half.inner, half.after)):
        y = layer.get_submodule(name)(y)
        y = y[0] if isinstance(y, tuple) else y  # a router's scores may follow
    x = x + (y if half.scale == 1 else y * half.scale)
    return batch.padded(x) if batch.left_out else x


def run(
    block: Block,
    layer: nn.Module,
    call: LayerCall,
    batch: Batch,
    setting: Setting,
    checkpoint: Callable[..., Any] | None,
) -> Tensor | str:
    """The layer's result, or why the kernels do not take the call."""
    x, given, cache_name = call
    patch = patch_of(layer)
    patch.memo = patch.memo or memo.Memo()
    program, reason = patch.memo.program_of(
        layer, (block, setting), partial(assembly.program, block, setting, layer, x)
    )
    if program is None:
        return reason

    def fused(x: Tensor, recomputes: bool) -> Tensor:
        replays, flat = small_steps.choose(layer, program, x, batch, recomputes)
        inputs = stack.shared((id(setting), flat), assembly.attention_inputs, setting, given.get(TABLES), flat)
        y, *cached = node.run(program, x, flat, inputs, recomputes, replays)
        if replays:
            replays.note()
        if cache_name is not None:
            keys, values = (tensor[None, : batch.count].transpose(1, 2) for tensor in cached)
            FlatCache(batch, given[cache_name]).update(keys, values, block.form.cache_index)
        return y

    def in_halves(x: Tensor) -> Tensor:
        return _by_modules(block.feed_forward, layer, batch, fused(x, False))

    note(HALF if reason else WHOLE, reason)
    why = setting.not_native and f"not a native kernel, since {setting.not_native}"
    note(path_of("attention", "cuDNN" if setting.on_cudnn else "triton" if why else "native"), why)
    if reason:
        return in_halves(x) if checkpoint is None else checkpoint(in_halves, x)
    if checkpoint is not None:
        note(RECOMPUTES)
    return fused(x, checkpoint is not None)
