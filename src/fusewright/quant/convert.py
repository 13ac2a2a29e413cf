"""Replaces the float layers. All that can fail comes before the first change, which needs no second copy to undo."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fusewright.nn.int8 import QuantizedLinear, frozen
from fusewright.ops.narrow.reference import stored
from fusewright.quant import formats
from fusewright.quant.calibration import Observed
from fusewright.quant.experts import QuantizedExperts
from fusewright.quant.folding import Folding, row_blocks
from fusewright.quant.formats import stored_scale
from fusewright.quant.rounding import Rounded
from fusewright.quant.scheme import Scheme
from fusewright.quant.survey import Layer


class _Scales(NamedTuple):
    weight: Tensor | None
    """None for 4 bits, whose scales are found with the rounding."""
    input: Tensor | None
    output: Tensor | None = None


def _matrices(layer: Layer, folding: Folding) -> list[Iterator[tuple[slice, Tensor]]]:
    """The smoothed weight in blocks of rows. For experts, their down projections follow."""
    if not layer.gating:
        return [folding.blocks(layer)]
    down = layer.module.down_proj.data.flatten(0, 1)
    return [folding.blocks(layer), ((index, down[index].float()) for index in row_blocks(down))]


def _weight_scale(layer: Layer, blocks: Iterable[tuple[slice, Tensor]], scheme: Scheme, parts: int) -> Tensor | None:
    """`parts` is the number of tensors that a checkpoint stores the matrix as."""
    peaks = torch.cat([block.abs().amax(1) for _, block in blocks]).view(parts, -1)
    if not peaks.isfinite().all():
        raise ValueError(f"the weight of {layer.path} holds NaN or infinity")
    peaks = peaks if scheme.per_channel else peaks.amax(1, keepdim=True).expand_as(peaks)
    return None if scheme.name == "w4a16" else stored_scale(peaks, scheme.format_for(layer.width)).reshape(-1, 1)


def _scales(layer: Layer, seen: Observed, folding: Folding, scheme: Scheme) -> list[_Scales]:
    parts = (2 * len(layer.weight), len(layer.weight)) if layer.gating else (1,)
    peaks = (seen.absmax / folding.input_factors(layer)).max(), seen.inner_absmax
    factors = folding.output_factors(layer)
    outputs = (seen.output_absmax if factors is None else seen.output_absmax * factors).max()
    found = []
    for blocks, count, peak in zip(_matrices(layer, folding), parts, peaks, strict=False):
        weight = _weight_scale(layer, blocks, scheme, count)
        if scheme.activations != "static":
            found.append(_Scales(weight, None))
        else:
            both = None if layer.gating else stored_scale(torch.stack([outputs, outputs * 2**0.5]))
            found.append(_Scales(weight, stored_scale(peak).view(1), both))
    return found


def _round_to_nearest(linear: QuantizedLinear, blocks: Iterable[tuple[slice, Tensor]], scales: Tensor | None) -> None:
    for index, block in blocks:
        scale = formats.group_scales(linear.format, block) if scales is None else scales[index]
        linear.weight[index] = stored(formats.levels(linear.format, block, scale), linear.weight.dtype)
        linear.weight_scale[index] = scale


class Conversion:
    def __init__(self, observed: Mapping[Layer, Observed], folding: Folding, scheme: Scheme) -> None:
        self._folding, self._scheme = folding, scheme
        self._scales = {layer: _scales(layer, seen, folding, scheme) for layer, seen in observed.items()}
        self.rounded: dict[Layer, list[Rounded]] = {}
        """Any other layer is rounded to the nearest."""

    @property
    def weight_scales(self) -> dict[Layer, list[Tensor | None]]:
        return {layer: [part.weight for part in parts] for layer, parts in self._scales.items()}

    def _converted(self, layer: Layer) -> nn.Module:
        linears, ready, like = [], self.rounded.pop(layer, []), layer.weight
        for (height, width), blocks, scales in zip(
            layer.shapes, _matrices(layer, self._folding), self._scales[layer], strict=True
        ):
            linear = formats.new_layer(self._scheme.format_for(layer.width), width, height, like.device, like.dtype)
            linears.append(linear)
            if ready:
                for target, source in zip((linear.weight, linear.weight_scale), ready.pop(0), strict=True):
                    target.copy_(source)
            else:
                _round_to_nearest(linear, blocks, scales.weight)
            if scales.input is not None:
                linear.input_scale, linear.output_scales = frozen(scales.input), scales.output
        if layer.gating:
            return QuantizedExperts(len(layer.weight), layer.gating, *linears)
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
