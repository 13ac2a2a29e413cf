"""Rounds a model's weights with error compensation, a decoder layer at a time. The model is not changed.

Besides the rounded weights, on the host, it holds one layer's statistics and one result for each calibration token:
that of the layers which are rounded so far.

No rotation is folded into the weights. On SmolLM2 a random one lowered perplexity by 1% in 4 bits and by 0.1% in int8.
It also unties the head from the embeddings, which adds more bytes than that gain is worth.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewright.ops.narrow import reference as narrow
from fusewright.quant import experts, formats
from fusewright.quant.calibration import Observed
from fusewright.quant.compensation import compensated
from fusewright.quant.folding import Folding
from fusewright.quant.layerwise import Walk, swapped
from fusewright.quant.scheme import Scheme
from fusewright.quant.survey import Layer, hooked

_STACKED = 2**26
"""Elements of the experts' statistics that are solved together."""
_PRIOR = 0.25
"""An expert's statistics start from those of all tokens, as if it had seen this many for each channel."""

_LOUDEST = 3.0
"""No token counts for more than one of this many times the median size."""


class Rounded(NamedTuple):
    """On the host, as a layer stores them."""

    weight: Tensor
    scales: Tensor


def _rounded(format: str, levels: Tensor, scales: Tensor) -> Rounded:
    dtype = torch.int32 if formats.group_of(format) else torch.uint8 if format == formats.FP8 else torch.int8
    return Rounded(narrow.stored(levels.flatten(0, 1), dtype).cpu(), scales.flatten(0, 1).cpu())


def _weights(rows: Tensor) -> Tensor:
    """So that the few tokens with huge activations do not decide alone."""
    sizes = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return (_LOUDEST * sizes.median() / sizes).clamp_(max=1).nan_to_num_(1)


class _Inputs:
    """The statistics of the layers that read one input, after smoothing."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.second = torch.zeros(1, width, width, dtype=torch.float32, device=device)
        self.tokens = 0
        self.routed: list[tuple[Tensor, Tensor]] = []
        """For experts, their input and the choices."""

    def add(self, rows: Tensor) -> None:
        self.second[0].addmm_(rows.T, rows * _weights(rows).square_())
        self.tokens += len(rows)


class Rounder:
    def __init__(
        self,
        folding: Folding,
        scheme: Scheme,
        observed: Mapping[Layer, Observed],
        scales: Mapping[Layer, Sequence[Tensor | None]],
    ) -> None:
        """`scales` has those of each matrix, or None where they are yet to be searched."""
        self._folding, self._scheme, self._observed, self._scales = folding, scheme, observed, scales

    def _smoothed(self, layer: Layer, x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[-1]).float() / self._folding.input_factors(layer)

    def _round_input(self, layer: Layer, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if layer.gating or self._scheme.name == "w4a16" or not args[0].numel():
            return None
        factors = self._folding.input_factors(layer)
        rows = self._scheme.rounded_input(
            self._smoothed(layer, args[0]), (self._observed[layer].absmax / factors).max()
        )
        return ((rows * factors).to(args[0].dtype).view(args[0].shape),)

    def _hooks(self, layers: Sequence[Layer], see: Callable[..., Any] | None) -> AbstractContextManager[None]:
        by_module = {layer.module: layer for layer in layers}

        def before(module: nn.Module, args: Any, kwargs: Any) -> Any:
            changed = self._round_input(by_module[module], args) or args
            if see and (given := [*changed, *kwargs.values()])[0].numel():
                see(by_module[module], (*args, *given)[0], *given)
            return changed, kwargs

        return hooked(by_module, before)

    def _gather(
        self, walk: Walk, index: int, layers: list[Layer], sequences: Sequence[Tensor], results: list[Any]
    ) -> dict[Layer, _Inputs]:
        found: dict[Layer, _Inputs] = {}
        first: list[tuple[Layer, Tensor]] = []

        def see(layer: Layer, source: Tensor, x: Tensor, *routing: Tensor) -> None:
            factors = self._folding.input_factors(layer)
            if layer not in found:
                alike = (other for other, read in first if read is source and not (layer.gating or other.gating))
                twin = next((one for one in alike if torch.equal(self._folding.input_factors(one), factors)), None)
                found[layer] = _Inputs(x.shape[-1], x.device) if twin is None else found[twin]
                first.extend([(layer, source)] if twin is None else [])
                owners.update([layer] if twin is None else [])
            if layer in owners:
                found[layer].add(rows := self._smoothed(layer, x))
                found[layer].routed += [(rows.to(x.dtype), routing[0])] if layer.gating else []

        owners: set[Layer] = set()
        with self._hooks(layers, see):
            for ids, earlier in zip(sequences, results, strict=True):
                walk.run(index, ids, earlier)
                first.clear()
        return found

    def _solve(self, layer: Layer, part: int, rows: slice, weight: Tensor, *statistics: Tensor) -> Rounded:
        format, scales = self._scheme.format_for(layer.width), self._scales[layer][part]
        scales = None if scales is None else scales[rows].view(*weight.shape[:2], 1)
        return _rounded(format, *compensated(format, weight, scales, *statistics))

    def _linear(self, layer: Layer, seen: _Inputs) -> list[Rounded]:
        weight = self._folding.rows(layer, slice(None))[None]
        return [self._solve(layer, 0, slice(None), weight, seen.second, weight.new_tensor([seen.tokens]))]

    def _experts(self, layer: Layer, seen: _Inputs) -> list[Rounded]:
        (count, height, width), gate = layer.weight.shape, experts.GATINGS[layer.gating or ""]
        rows, chosen = (torch.cat(parts) for parts in zip(*seen.routed, strict=True))
        positions, step = dict(experts.routed(chosen, count)), max(1, _STACKED // (width * max(width, height)))
        parts = []
        for low in range(0, count, step):
            high = min(low + step, count)
            first = self._folding.rows(layer, slice(low * height, high * height)).view(-1, height, width)
            outer, inner = (first.new_zeros(len(first), size, size) for size in (width, height // 2))
            tokens = first.new_tensor([len(positions.get(expert, ())) for expert in range(low, high)])
            for place in tokens.nonzero()[:, 0].tolist():
                x = rows[positions[low + place] // chosen.shape[1]].float()
                for second, read in ((outer, x), (inner, gate(x @ first[place].T))):
                    second[place].addmm_(read.T, read * _weights(read).square_())
            outer.add_(seen.second, alpha=_PRIOR * width / seen.tokens)
            down = layer.module.down_proj.data[low:high].float()
            trusted = tokens + min(width, seen.tokens)
            parts.append((
                self._solve(layer, 0, slice(low * height, high * height), first, outer, trusted),
                self._solve(layer, 1, slice(low * width, high * width), down, inner, tokens),
            ))  # fmt: skip
        return [Rounded(*map(torch.cat, zip(*matrix, strict=True))) for matrix in zip(*parts, strict=True)]

    def _stand_ins(self, layer: Layer, found: list[Rounded]) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """The rounded weights as the unsmoothed model would hold them."""
        own, device = layer.weight, layer.weight.device
        first, *others = [
            narrow.floats(weight.to(device), scales.to(device), torch.float32) for weight, scales in found
        ]
        outputs = self._folding.output_factors(layer)
        first = first / self._folding.input_factors(layer) / (1 if outputs is None else outputs[:, None])
        yield own, (first.T.contiguous() if layer.transposed else first.view(own.shape)).to(own.dtype)
        for down in others:
            yield layer.module.down_proj, down.view(layer.module.down_proj.shape).to(own.dtype)

    def run(
        self, walk: Walk, sequences: Sequence[Tensor], advance: Callable[[int], object]
    ) -> dict[Layer, list[Rounded]]:
        """A layer outside the stack, or one that no token reaches, is left out."""
        found: dict[Layer, list[Rounded]] = {}
        results: list[Any] = [None] * len(sequences)
        for index in range(len(walk.layers)):
            layers = [layer for layer in self._scales if layer.path.startswith(f"{walk.path}.{index}.")]
            seen, values = self._gather(walk, index, layers, sequences, results), dict[nn.Parameter, Tensor]()
            while seen:
                layer, inputs = seen.popitem()
                found[layer] = (self._experts if layer.gating else self._linear)(layer, inputs)
                values.update(self._stand_ins(layer, found[layer]) if walk.skips else ())
            if walk.skips and index + 1 < len(walk.layers):
                with swapped(values), self._hooks(layers, None):
                    for place, ids in enumerate(sequences):
                        results[place] = walk.run(index, ids, results[place])
            advance(1)
        return found
