"""The kernel backends of `gated_mlp`: a block of one part."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fusewright.ops.activation.reference import GluOptions
from fusewright.ops.block import node, passes
from fusewright.ops.block.branches import Mlp
from fusewright.ops.projection.description import Projection
from fusewright.ops.tiles import tiles_of
from fusewright.runtime.autograd import saves_memory


def _run(native: bool, x: Tensor, projections: Sequence[Projection], dtype: torch.dtype, activation: str) -> Tensor:
    projections = [one._replace(lora=one.lora and one.lora.contiguous()) for one in projections]
    mlp = Mlp(projections, dtype, GluOptions(activation), native)
    in_tiles = bool(tiles_of(x.shape[:-1].numel(), 2 * projections[-1].weight.shape[1])) and saves_memory()
    return node.run(node.Program([passes.Part(mlp)]), x, recomputes=in_tiles)[0]


in_triton, in_native = partial(_run, False), partial(_run, True)
