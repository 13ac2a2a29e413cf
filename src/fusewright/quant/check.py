"""Runs the float model with the smoothed parameters, to find any group whose scales change what it computes."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from fusewright.quant import batches
from fusewright.quant.folding import Folded, Folding, powers_of_two
from fusewright.quant.survey import Group

# How far the output may move. In 16 bits, rounding the scaled weights alone moves a deep model's by several percent,
# which would hide one wrong group. So powers of two test the algebra there, and the real scales only the range.
_FLOAT32, _EXACT_16_BIT, _ROUNDED_16_BIT = 1e-3, 0.01, 0.25


def _distance(found: Tensor, wanted: Tensor) -> float:
    """The mean relative distance of the positions. Logits are centred, since a shared offset would hide a change."""
    centre = wanted.shape[-1] > 1  # a reward model has one logit
    found, wanted = (y.float() - centre * y.float().mean(-1, keepdim=True) for y in (found, wanted))
    return float(((found - wanted).norm(dim=-1) / (wanted.norm(dim=-1) + 1e-30)).mean())


def _culprits(groups: list[Group], moved: Callable[[list[Group]], float], limit: float) -> dict[Group, float]:
    if not groups or (distance := moved(groups)) <= limit:
        return {}
    if len(groups) == 1:
        return {groups[0]: distance}
    half = len(groups) // 2
    return _culprits(groups[:half], moved, limit) | _culprits(groups[half:], moved, limit)


def changed_groups(model: nn.Module, ids: Tensor, scales: Mapping[Group, Tensor]) -> dict[Group, float]:
    """Each group that must stay unsmoothed, with how far it moved the output."""
    if not scales:
        return {}
    wanted = batches.run(model, ids)
    if not wanted.isfinite().all():
        raise ValueError("the float model's output holds NaN or infinity; load it in bfloat16 or float32")
    noise = _distance(batches.run(model, ids), wanted)  # some GPU kernels add in no fixed order
    if all(group.weight.dtype is torch.float32 for group in scales):
        trials = [(scales, _FLOAT32)]
    else:
        exact = {group: powers_of_two(group, values) for group, values in scales.items()}
        trials = [(exact, _EXACT_16_BIT), (scales, _ROUNDED_16_BIT)]
    found: dict[Group, float] = {}
    for tried, limit in trials:

        def moved(groups: list[Group], tried: Mapping[Group, Tensor] = tried) -> float:
            with Folded(Folding({group: tried[group] for group in groups})):
                output = batches.run(model, ids)
            return _distance(output, wanted)

        found |= _culprits([group for group in scales if group not in found], moved, limit + 3 * noise)
    return found
