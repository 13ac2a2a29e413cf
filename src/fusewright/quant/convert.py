"""Replaces the float layers. All that can fail comes before the first change, which needs no second copy to undo."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fusewright.nn.int8 import Int8Linear, frozen
from fusewright.quant.calibration import Observed
from fusewright.quant.experts import Int8Experts
from fusewright.quant.folding import Folding, row_blocks
from fusewright.quant.scheme import Scheme, stored_scale, to_int8
from fusewright.quant.survey import Layer


class _Scales(NamedTuple):
    weight: Tensor
    input: Tensor | None
    output: Tensor | None = None


def _matrices(layer: Layer, folding: Folding) -> list[Iterator[tuple[slice, Tensor]]]:
    """The smoothed weight in blocks of rows. For experts, their down projections follow."""
    if not layer.gating:
        return [folding.blocks(layer)]
    down = layer.module.down_proj.data.flatten(0, 1)
    return [folding.blocks(layer), ((index, down[index].float()) for index in row_blocks(down))]


def _weight_scale(layer: Layer, blocks: Iterable[tuple[slice, Tensor]], per_channel: bool, parts: int) -> Tensor:
    """`parts` is the number of tensors that a checkpoint stores the matrix as."""
    peaks = torch.cat([block.abs().amax(1) for _, block in blocks]).view(parts, -1)
    if not peaks.isfinite().all():
        raise ValueError(f"the weight of {layer.path} holds NaN or infinity")
    return stored_scale(peaks if per_channel else peaks.amax(1, keepdim=True).expand_as(peaks)).reshape(-1, 1)


def _scales(layer: Layer, seen: Observed, folding: Folding, scheme: Scheme) -> list[_Scales]:
    parts = (2 * len(layer.weight), len(layer.weight)) if layer.gating else (1,)
    peaks = (seen.absmax / folding.input_factors(layer)).max(), seen.inner_absmax
    factors = folding.output_factors(layer)
    outputs = (seen.output_absmax if factors is None else seen.output_absmax * factors).max()
    found = []
    for blocks, count, peak in zip(_matrices(layer, folding), parts, peaks, strict=False):
        weight = _weight_scale(layer, blocks, scheme.per_channel, count)
        if scheme.activations != "static":
            found.append(_Scales(weight, None))
        else:
            both = None if layer.gating else stored_scale(torch.stack([outputs, outputs * 2**0.5]))
            found.append(_Scales(weight, stored_scale(peak).view(1), both))
    return found


def _linear(blocks: Iterable[tuple[slice, Tensor]], width: int, scales: _Scales, scheme: Scheme) -> Int8Linear:
    device = scales.weight.device
    linear = Int8Linear(width, len(scales.weight), False, activations=scheme.activations, device=device)
    for index, block in blocks:
        linear.weight[index] = to_int8(block, scales.weight[index])
    linear.weight_scale, linear.output_scales = frozen(scales.weight), scales.output
    linear.input_scale = None if scales.input is None else frozen(scales.input)
    return linear


class Conversion:
    def __init__(self, observed: Mapping[Layer, Observed], folding: Folding, scheme: Scheme) -> None:
        self._folding, self._scheme = folding, scheme
        self._scales = {layer: _scales(layer, seen, folding, scheme) for layer, seen in observed.items()}

    def _converted(self, layer: Layer) -> nn.Module:
        widths = [layer.rows(layer.weight).shape[1], *([layer.module.down_proj.shape[2]] if layer.gating else [])]
        parts = zip(_matrices(layer, self._folding), widths, self._scales[layer], strict=True)
        linears = [_linear(*part, self._scheme) for part in parts]
        if layer.gating:
            return Int8Experts(len(layer.weight), layer.gating, *linears)
        if (bias := layer.module._parameters.get("bias")) is not None:
            linears[0].bias = frozen(self._folding.value(bias).clone())
        return linears[0]

    def apply(self, model: nn.Module) -> None:
        """The largest layer goes first. If memory suffices for it, it does for all: each frees more than it takes."""
        remaining = dict.fromkeys(self._folding.parameters)
        for layer in sorted(self._scales, key=lambda layer: -layer.weight.numel()):
            parent, _, name = layer.path.rpartition(".")
            model.get_submodule(parent)._modules[name] = self._converted(layer)
            for parameter in layer.module.parameters():
                remaining.pop(parameter, None)
                parameter.data, parameter.grad = parameter.new_empty(0), None
        for parameter in remaining:
            parameter.data = self._folding.value(parameter)
