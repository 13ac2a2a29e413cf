"""What each layer's input looks like on the calibration text."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.quant import batches, experts
from fusewright.quant.survey import Layer, hooked

SAMPLE_ROWS = 256


class Observed:
    def __init__(self, layer: Layer) -> None:
        weight = layer.rows(layer.weight)
        self.absmax = weight.new_zeros(weight.shape[1], dtype=torch.float32)
        """Of each input channel."""
        self.inner_absmax = self.absmax.new_zeros(())
        """For experts under static scales: of what their down projections read."""
        self.output_absmax = self.absmax.new_zeros(())
        """For other layers under static scales: of each output channel."""
        self.sample = weight.new_zeros((0, weight.shape[1]), device="cpu")
        """Rows drawn evenly from all that were seen."""
        self._keys = torch.zeros(0, device="cpu")
        self._powers, self._count = self.absmax.new_zeros(2, weight.shape[1]), 0

    @property
    def moments(self) -> Tensor:
        """The mean second and fourth power of each channel."""
        return self._powers / max(self._count, 1)

    def add_powers(self, rows: Tensor, outputs: Tensor) -> None:
        """Relative to each row's output, or the few tokens with huge activations would decide alone."""
        sizes = torch.linalg.vector_norm(outputs, dim=1, keepdim=True, dtype=torch.float32).square_()
        floor = 0.1 * sizes.nanmedian()
        squares = rows.float().square() / torch.where(floor > 0, sizes + floor, torch.inf)
        self._powers += torch.stack([squares.sum(0), squares.square_().sum(0)])
        self._count += len(rows)

    def draw(self, rows: Tensor, generator: torch.Generator) -> None:
        """Every row gets a random key, and those with the lowest stay."""
        keys, kept = torch.rand(len(rows), generator=generator, device="cpu"), len(self._keys)
        self._keys, order = torch.cat([self._keys, keys]).topk(min(SAMPLE_ROWS, kept + len(keys)), largest=False)
        old, new = order[order < kept], order[order >= kept] - kept
        self._keys = torch.cat([self._keys[order < kept], keys[new]])
        self.sample = torch.cat([self.sample[old], rows[new.to(rows.device)].cpu()])


def _inner_absmax(layer: Layer, x: Tensor, chosen: Tensor) -> Tensor:
    stack, gate = layer.module.gate_up_proj, experts.GATINGS[layer.gating or ""]
    parts = experts.routed(chosen, len(stack))
    peaks = [gate(x[positions // chosen.shape[1]] @ stack[expert].T).abs().max() for expert, positions in parts]
    return torch.stack([x.new_zeros(()), *peaks]).max().float()


def calibrate(
    model: nn.Module,
    layers: Sequence[Layer],
    sequences: Sequence[Tensor],
    *,
    sample: bool,
    static: bool,
    advance: Callable[[int], object],
) -> dict[Layer, Observed]:
    by_module = {layer.module: layer for layer in layers}
    found = {layer: Observed(layer) for layer in layers}
    generator = torch.Generator("cpu").manual_seed(0)

    def observe(module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        layer, (x, *others) = by_module[module], list(args) + list(kwargs.values())
        seen, rows, outputs = found[layer], x.reshape(-1, x.shape[-1]), output.reshape(-1, output.shape[-1])
        if not len(rows):
            return
        seen.absmax = torch.maximum(seen.absmax, rows.abs().amax(0))
        if sample:
            seen.draw(rows, generator)
            seen.add_powers(rows, outputs)
        if static and layer.gating:
            seen.inner_absmax = torch.maximum(seen.inner_absmax, _inner_absmax(layer, rows, others[0]))
        elif static:
            seen.output_absmax = torch.maximum(seen.output_absmax, outputs.abs().amax(0))

    with hooked(by_module, None, observe):
        for ids in sequences:
            batches.run(model, ids, every_position=False)
            advance(len(ids))
    for layer, seen in found.items():
        if not (seen.absmax.isfinite().all() and seen.inner_absmax.isfinite()):
            raise ValueError(
                f"the input of {layer.path} holds NaN or infinity in {layer.weight.dtype}; "
                "load the model in bfloat16 or float32, and check its weights"
            )
    return found
