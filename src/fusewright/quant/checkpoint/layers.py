"""Builds the quantised layers that a checkpoint holds, straight from its files."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewright.nn.int8 import QuantizedLinear, frozen
from fusewright.ops.fp8.products import E4M3
from fusewright.ops.narrow import reference as narrow
from fusewright.quant import experts, formats
from fusewright.quant.checkpoint import names, sidecar
from fusewright.quant.checkpoint.config import Groups
from fusewright.quant.checkpoint.layout import CONFIG, PACKED, SIDECAR
from fusewright.quant.checkpoint.names import Piece
from fusewright.quant.checkpoint.shards import Tensors
from fusewright.quant.survey import is_bare, is_matrix_layer


class Stored(NamedTuple):
    """A module of the float model that the checkpoint holds quantised."""

    module: nn.Module
    pieces: list[list[Piece]]
    """Of its weight, or of both stacks of experts."""
    transposed: bool


class LayerReader:
    def __init__(self, tensors: Tensors, groups: Groups, device: torch.device) -> None:
        self._tensors, self._groups, self._device = tensors, groups, device
        self._on_grid = sidecar.read(tensors)

    def _is_quantised(self, piece: Piece) -> bool:
        files = self._tensors.files
        is_on_grid = piece.weight in files and piece.name in self._on_grid
        return is_on_grid or piece.weight + PACKED in files or self._tensors.has_8_bits(piece.weight)

    def _spellings(self, key: str, shape: tuple[int, ...], usual: list[Piece], prefix: str) -> Iterator[list[Piece]]:
        for pieces in (usual, names.own_pieces(key, shape), names.expert_pieces(key, shape) if shape[1:] else usual):
            yield pieces
            yield [piece._replace(name=piece.name.removeprefix(prefix)) for piece in pieces]

    def find(self, skeleton: Any) -> dict[str, Stored]:
        """`skeleton` is the float model, on the meta device."""
        modules, keys, shapes = dict(skeleton.named_modules()), {}, {}
        for path, module in modules.items():
            if is_matrix_layer(module) and is_bare(module):
                keys[path], shapes[f"{path}.weight"] = [f"{path}.weight"], module.weight.shape[:1]
            elif experts.is_stack(module) and all(name in module._parameters for name in experts.STACKS):
                keys[path] = [f"{path}.{name}" for name in experts.STACKS]
                shapes |= {key: skeleton.get_parameter(key).shape[:2] for key in keys[path]}
        usual, prefix, found = names.stored_pieces(skeleton, shapes), f"{skeleton.base_model_prefix}.", {}
        for path, module in modules.items():
            spellings = [self._spellings(key, shapes[key], usual[key], prefix) for key in keys.get(path, ())]
            chosen = [
                next((pieces for pieces in each if all(map(self._is_quantised, pieces))), []) for each in spellings
            ]
            if chosen and all(chosen):
                on_grid = self._on_grid.get(chosen[0][0].name)
                if transposed := bool(on_grid and on_grid.transposed):
                    chosen = [[chosen[0][0]._replace(rows=slice(0, module.weight.shape[1]))]]
                if on_grid or isinstance(module, nn.Linear) or len(chosen) > 1:
                    found[path] = Stored(module, chosen, transposed)
        return found

    def _scale(self, key: str, *shapes: tuple[int, ...]) -> Tensor:
        scale = self._tensors.take(key, *shapes).to(self._device, torch.float32, copy=True)
        if not (scale.isfinite() & (scale >= 0)).all():
            raise ValueError(f"{self._tensors.folder}: {key} holds NaN, infinity or a negative number")
        return scale.clamp_(min=torch.finfo(torch.float32).tiny)

    def _stored(self, piece: Piece, shape: tuple[int, ...], layer: QuantizedLinear, transposed: bool) -> Tensor:
        """Its rows of the layer's weight."""
        tensors, format, scale = self._tensors, layer.format, layer.weight_scale[piece.rows].float()
        if piece.name not in self._on_grid and layer.weight.dtype is torch.int32:
            if f"{piece.weight}_shape" in tensors.files:
                tensors.take(f"{piece.weight}_shape", (2,))
            weight, wanted = tensors.take(piece.weight + PACKED, (shape[0], shape[1] // 8)), torch.int32
        else:
            weight, wanted = tensors.take(piece.weight, shape), E4M3 if format == formats.FP8 else torch.int8
        weight = (weight.T if transposed else weight.flatten(0, -2)).to(self._device)
        if weight.dtype is wanted:
            return weight.view(layer.weight.dtype)
        if piece.name not in self._on_grid:
            raise ValueError(f"{tensors.folder}: {piece.weight} is {weight.dtype}, but {CONFIG} makes it {wanted}")
        levels = formats.levels(format, weight, scale)
        if not ((levels * formats.spread(scale, weight.shape[1]) - weight).abs_() <= weight.abs() / 128 + 2**-24).all():
            raise ValueError(
                f"{tensors.folder / SIDECAR} does not fit {piece.weight}, which has been changed since it was "
                "saved; quantize the model again"
            )
        return narrow.stored(levels, layer.weight.dtype)

    def _linear(self, path: str, stored: Stored, pieces: list[Piece], weight: Tensor) -> QuantizedLinear:
        height, width = weight.shape[::-1] if stored.transposed else weight.flatten(0, -2).shape
        on_grid, bias = self._on_grid.get(first := pieces[0].name), stored.module._parameters.get("bias")
        format = on_grid.format if on_grid else self._groups.format_of([first, path], stored.module)
        format = f"int4/{width}" if format == "int4/0" else format
        if (group := formats.group_of(format)) and (width % group or width % 8):
            raise ValueError(
                f"{self._tensors.folder} has an unsupported scheme: groups of {group} do not divide {first}"
            )
        layer = formats.new_layer(format, width, height, self._device, weight.dtype)
        layer.bias = None if bias is None else frozen(torch.zeros_like(bias, device=self._device))
        inputs = []
        for piece in pieces:
            name, rows = piece.name, piece.height
            shapes = [(rows, width // group)] if group else [(rows, 1), (rows,), (1,), (1, 1), ()]
            layer.weight_scale[piece.rows] = self._scale(f"{name}.weight_scale", *shapes).view(-1, shapes[0][1])
            shape = weight.shape if stored.transposed or piece.is_stack else (rows, width)
            layer.weight[piece.rows] = self._stored(piece, tuple(shape), layer, stored.transposed)
            if layer.bias is not None:
                layer.bias[piece.rows] = self._tensors.take(f"{name}.bias", (rows,)).to(layer.bias)
            if format == "static" or (format == formats.FP8 and f"{name}.input_scale" in self._tensors.files):
                inputs.append(self._scale(f"{name}.input_scale", (1,), (1, 1), ()).view(1))
            for key in (f"{name}.weight_zero_point", f"{name}.input_zero_point"):
                if key in self._tensors.files and self._tensors.take(key).float().any():
                    raise ValueError(f"{self._tensors.folder} has an unsupported scheme: {key} is not zero")
        if format == "static":  # FP8 does better with each token's own
            layer.input_scale = frozen(torch.stack(inputs).amax(0))
        if f"{first}.output_scales" in self._tensors.files:
            layer.output_scales = self._scale(f"{first}.output_scales", (2,))
        return layer

    def build(self, found: dict[str, Stored]) -> dict[str, nn.Module]:
        gatings = experts.gatings(stored.module for stored in found.values() if len(stored.pieces) > 1)
        built: dict[str, nn.Module] = {}
        for path, stored in found.items():
            weights = [
                stored.module.get_parameter(name) for name in (experts.STACKS if stored.pieces[1:] else ["weight"])
            ]
            linears = [self._linear(path, stored, *pair) for pair in zip(stored.pieces, weights, strict=True)]
            if len(linears) == 1:
                built[path] = linears[0]
            elif gating := gatings[stored.module]:
                built[path] = experts.QuantizedExperts(len(weights[0]), gating, *linears)
            else:
                raise ValueError(f"{self._tensors.folder}: the experts of {path} are not plain SwiGLU or GeGLU")
        return built
