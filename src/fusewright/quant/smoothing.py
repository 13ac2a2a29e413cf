"""Chooses each group's scales: `s = a^α / w^(1-α)`, for the largest activation a and weight w of each channel.

The search simulates the layers under each α, under fitted scales and under none, and keeps the best.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fusewright.quant.calibration import Observed
from fusewright.quant.fitting import Statistics, fit
from fusewright.quant.folding import Folding, representable
from fusewright.quant.formats import on_grid
from fusewright.quant.scheme import Scheme
from fusewright.quant.survey import Group, Layer

ALPHAS = (0.5, 0.6, 0.4, 0.7, 0.3, 0.8, 0.2, 0.9, 0.1, 1.0, 0.0)
_SIMULATED_OUTPUTS = 512
_LEAST = 1e-5


class Choice(NamedTuple):
    alpha: float | Literal["fitted"]
    scales: Tensor


class _Simulation:
    """One layer on its sampled input, and on evenly spaced outputs, with the scales that are chosen so far."""

    def __init__(self, layer: Layer, seen: Observed, folding: Folding, scheme: Scheme) -> None:
        self.scheme, factors = scheme, folding.input_factors(layer)
        self.format = scheme.format_for(layer.width)
        blocks = ((w.abs_().amax(0), w.amax(1), w.square_().sum(0)) for _, w in folding.blocks(layer))
        columns, rows, squares = zip(*blocks, strict=True)
        self.column_peaks, self.row_peaks = torch.stack(columns).amax(0), torch.cat(rows)
        self.column_squares, self.moments = torch.stack(squares).sum(0), seen.moments
        if not self.row_peaks.isfinite().all():
            raise ValueError(f"the weight of {layer.path} holds NaN or infinity")
        count = len(self.row_peaks)
        self.outputs = torch.linspace(0, count - 1, min(count, _SIMULATED_OUTPUTS), device=factors.device).long()
        self.weight = folding.rows(layer, self.outputs)
        self.absmax, self.x = seen.absmax / factors, seen.sample.to(factors.device) / factors
        self.wanted = self.x @ self.weight.T

    def statistics(self, channels: Tensor) -> Statistics:
        return Statistics(channels, self.moments, self.column_squares, self.weight, len(self.row_peaks))

    def _error(self, found: Tensor) -> Tensor:
        """Relative and squared, row by row, or the few tokens with huge activations would decide alone."""
        sizes = self.wanted.square().sum(1)
        errors = (found - self.wanted).square().sum(1) / (sizes + 0.1 * sizes.nanmedian() + 1e-30)
        return errors.sum().cpu() / max(len(errors), 1)

    def as_reader(self, scales: Tensor) -> Tensor:
        x, weight = self.scheme.rounded_input(self.x / scales, (self.absmax / scales).max()), self.weight * scales
        peak = weight.abs().amax(1, keepdim=True) if self.scheme.per_channel else (self.column_peaks * scales).max()
        return self._error(x @ on_grid(self.format, weight, peak).T)

    def as_source(self, scales: Tensor) -> Tensor:
        """Under one scale for the whole weight, dividing its rows costs the smaller ones their precision."""
        chosen = scales[self.outputs, None]
        return self._error(
            self.x @ (on_grid(self.format, self.weight / chosen, (self.row_peaks / scales).max()) * chosen).T
        )


def _formula(activations: Tensor, weights: Tensor, alpha: float) -> Tensor:
    """A channel that calibration never saw lit gets a typical scale. A tiny one would make it huge once it is."""
    scales = (activations**alpha / weights.clamp(min=_LEAST) ** (1 - alpha)).clamp(min=_LEAST)
    live = (activations > 0) & (weights > 0)
    return torch.where(live, scales, scales[live].median() if live.any() else 1)


def _choose(
    group: Group, alpha: float | str, simulate: Callable[[Layer], _Simulation], source: Layer | None
) -> Choice | None:
    device = group.weight.device
    readers = [(reader.channels.to(device), simulate(reader.layer)) for reader in group.readers if reader.layer]
    activations, weights = torch.zeros(2, group.width, device=device, dtype=torch.float32)
    for channels, layer in readers:
        activations.scatter_reduce_(0, channels, layer.absmax.to(device), "amax")
        weights.scatter_reduce_(0, channels, layer.column_peaks.to(device), "amax")
    read = torch.zeros_like(weights, dtype=torch.bool)
    read[torch.cat([reader.channels for reader in group.readers])] = True

    def choice(alpha: float | Literal["fitted"]) -> Choice:
        if isinstance(alpha, str):
            scales = fit([layer.statistics(channels) for channels, layer in readers], group.width)
        else:
            scales = _formula(activations, weights, alpha)
        if not read.all():  # the other rows of a fused projection keep their size, so these should too
            scales = torch.where(read, scales / scales[read].median(), 1)
        return Choice(alpha, representable(group, scales))

    if not isinstance(alpha, str):
        return choice(alpha)
    producer = simulate(source) if source else None

    def error(candidate: Choice | None) -> float:
        scales = candidate.scales if candidate else torch.ones_like(weights)
        total = sum(layer.as_reader(scales[channels].to(layer.x.device)) for channels, layer in readers)
        return float(total + (producer.as_source(scales) if producer else 0))

    return min([None, choice("fitted"), *map(choice, ALPHAS)], key=error)


def choose_scales(
    groups: Sequence[Group],
    observed: Mapping[Layer, Observed],
    scheme: Scheme,
    alpha: float | str,
    advance: Callable[[int], object],
) -> dict[Group, Choice | None]:
    """None for a group that the search finds best left alone.

    Projections go first, since their scales change the weights that a norm's scales are taken from.
    """
    folding, found = Folding({}), {}
    coupled = {} if scheme.per_channel else {layer.weight: layer for layer in observed}
    for group in sorted(groups, key=lambda group: group.weight.dim() == 1):
        found[group] = chosen = _choose(
            group, alpha, lambda layer: _Simulation(layer, observed[layer], folding, scheme), coupled.get(group.weight)
        )
        if chosen:
            folding.add(group, chosen.scales)
        advance(1)
    return {group: found[group] for group in groups}
