"""Where a layer's rows lie in a checkpoint.

transformers renames some tensors as it loads them, and stacks the experts' matrices. Its own rules say how: they are
run backwards on columns of row numbers.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.quant.experts import STACKS

Shapes = Mapping[str, tuple[int, ...]]
"""The key of each weight in the float model: its shape without the input dimension."""


class Piece(NamedTuple):
    """One stored matrix."""

    name: str
    """What its tensors' keys start with."""
    rows: slice
    is_stack: bool = False

    @property
    def weight(self) -> str:
        return self.name if self.is_stack else f"{self.name}.weight"

    @property
    def height(self) -> int:
        return int(self.rows.stop - self.rows.start)


def _as_stored(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """By the architecture's own rules, whichever of them the model happened to be loaded with."""
    from transformers.core_model_loading import revert_weight_conversion

    stand_in = object.__new__(type(model))
    stand_in.__dict__.update(model.__dict__, _weight_conversions=None)
    return revert_weight_conversion(stand_in, state)


def renamed(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Float tensors, under their stored names where only the name differs.

    The others, such as stacks of experts, stay as the model has them. Under a `quantization_config`, stock transformers
    cannot join float tensors as it loads them.
    """
    twins = {key: torch.empty_like(tensor, device="meta") for key, tensor in state.items()}
    try:
        stored = {id(twin): name for name, twin in _as_stored(model, dict(twins)).items()}
    except Exception:  # a rule that needs values, or a tensor that is now int8
        stored = {}
    return {stored.get(id(twins[key]), key): tensor for key, tensor in state.items()}


def own_pieces(key: str, shape: tuple[int, ...]) -> list[Piece]:
    """Under the model's own name, which transformers loads too."""
    return [Piece(key.removesuffix(".weight"), slice(0, torch.Size(shape).numel()), len(shape) > 1)]


def expert_pieces(key: str, shape: tuple[int, ...]) -> list[Piece]:
    """A stack, under the names that most checkpoints give each expert's matrices."""
    (path, _, name), (count, height) = key.rpartition("."), shape
    parts = ("gate_proj", "up_proj") if name == STACKS[0] else ("down_proj",)
    names, step = [f"{path}.{expert}.{part}" for expert in range(count) for part in parts], height // len(parts)
    return [Piece(name, slice(index * step, (index + 1) * step)) for index, name in enumerate(names)]


def stored_pieces(model: Any, shapes: Shapes) -> dict[str, list[Piece]]:
    """As the architecture's published checkpoints have them, if those keep its rows in runs. Else `own_pieces`."""
    keys, ends = list(shapes), list(accumulate(torch.Size(shape).numel() for shape in shapes.values()))
    starts = dict(zip(keys, [0, *ends], strict=False))
    numbers = {  # two columns, since some rules squeeze out a single one
        key: torch.arange(starts[key], end, device="cpu").repeat_interleave(2).view(*shapes[key], 2)
        for key, end in zip(keys, ends, strict=True)
    }
    try:
        stored = _as_stored(model, dict(numbers))
    except Exception:  # a rule that needs the input dimension
        stored = {}
    runs, bounds = defaultdict(list), torch.tensor(ends, device="cpu")
    for name, rows in stored.items():
        if name.endswith(".weight") and rows.dim() == 2 and rows.shape[1] == 2 and len(rows):
            key = keys[int(torch.bucketize(rows[0, 0], bounds, right=True))]
            run = slice(first := int(rows[0, 0]) - starts[key], first + len(rows))
            if torch.equal(rows, numbers[key].view(-1, 2)[run]):
                runs[key].append(Piece(name.removesuffix(".weight"), run))
    whole = {key for key in keys if sum(piece.height for piece in runs[key]) == numbers[key].numel() // 2}
    return {key: runs[key] if key in whole else own_pieces(key, shapes[key]) for key in keys}
