"""The parameters that a set of smoothing scales gives. They are computed when asked for; the model is not changed."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from fusewright.quant.survey import Group, Layer

_BLOCK = 2**24
"""Elements that are widened to float32 at a time."""


def _holds(dtype: torch.dtype, weight: Tensor) -> bool:
    return dtype is weight.dtype or (weight.dtype is torch.float32 and torch.equal(weight.to(dtype).float(), weight))


def _divided(group: Group, scales: Tensor) -> Tensor:
    weight = group.weight
    # A float32 model that came from a 16-bit checkpoint may be saved as one again.
    dtype = next(d for d in (torch.bfloat16, torch.float16, weight.dtype) if _holds(d, weight))
    return ((weight.float() + group.offset) / scales - group.offset).to(dtype).to(weight.dtype)


def representable(group: Group, scales: Tensor) -> Tensor:
    """The nearest scales that leave a norm's weight with no rounding error, or 1 where there is none."""
    if group.weight.dim() > 1:
        return scales
    before, after = group.weight.float() + group.offset, _divided(group, scales).float() + group.offset
    exact = torch.where(before == 0, scales, before / after)
    return torch.where(exact.isfinite() & (exact > 0), exact, 1)


def powers_of_two(group: Group, scales: Tensor) -> Tensor:
    """Scales near these that change no rounding, so that a right fold gives the same bits in any dtype."""
    powers = scales.log2().round().clamp(-2, 2).exp2()
    powers = torch.where(powers == 1, 2, powers)
    return torch.where(representable(group, powers) == powers, powers, 1)


class Folding:
    def __init__(self, scales: Mapping[Group, Tensor]) -> None:
        self._factors: dict[nn.Parameter, dict[int, Tensor]] = {}
        """Parameter: axis: what each index of that axis is multiplied by."""
        self._norms: dict[nn.Parameter, Tensor] = {}
        for group, values in scales.items():
            self.add(group, values)

    def add(self, group: Group, scales: Tensor) -> None:
        read = torch.zeros_like(scales, dtype=torch.bool)
        for reader in group.readers:
            read[reader.channels] = True
            self._multiply(reader.parameter, reader.axis, scales[reader.channels])
        scales = torch.where(read, scales, 1)  # such as q and k of a fused projection
        if group.weight.dim() == 1:
            self._norms[group.weight] = _divided(group, scales)
        else:
            self._multiply(group.weight, group.axis, 1 / scales)
        if group.bias is not None:
            self._multiply(group.bias, 0, 1 / scales)

    def _multiply(self, parameter: nn.Parameter, axis: int, factors: Tensor) -> None:
        axes = self._factors.setdefault(parameter, {})
        axes[axis] = axes.get(axis, 1) * factors.to(parameter.device)

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [*self._norms, *self._factors]

    def value(self, parameter: nn.Parameter) -> Tensor:
        """In the parameter's own dtype."""
        if parameter in self._norms:
            return self._norms[parameter]
        if parameter not in self._factors:
            return parameter.data
        result, step = torch.empty_like(parameter.data), max(1, _BLOCK // parameter[0].numel())
        for start in range(0, len(result), step):
            block = parameter.data[start : start + step].float()
            for axis, factors in self._factors[parameter].items():
                factors = factors[start : start + step] if axis == 0 else factors
                block = block * factors.view(-1, *[1] * (block.dim() - 1 - axis))
            result[start : start + step] = block
        return result

    def input_factors(self, layer: Layer) -> Tensor:
        """What the layer's input channels are divided by."""
        weight = layer.weight
        ones = weight.new_ones(layer.rows(weight).shape[1], dtype=torch.float32)
        return self._factors.get(weight, {}).get(0 if layer.transposed else weight.dim() - 1, ones)

    def output_factors(self, layer: Layer) -> Tensor | None:
        """What its output channels are multiplied by."""
        return None if layer.gating else self._factors.get(layer.weight, {}).get(int(layer.transposed))

    def rows(self, layer: Layer, index: slice | Tensor) -> Tensor:
        """Some rows of the layer's `[out, in]` weight, in float32."""
        block = layer.rows(layer.weight.data)[index].float() * self.input_factors(layer)
        outputs = self.output_factors(layer)
        return block if outputs is None else block * outputs[index, None]

    def blocks(self, layer: Layer) -> Iterator[tuple[slice, Tensor]]:
        for index in row_blocks(layer.rows(layer.weight)):
            yield index, self.rows(layer, index)


def row_blocks(matrix: Tensor) -> Iterator[slice]:
    step = max(1, _BLOCK // matrix.shape[1])
    return (slice(start, start + step) for start in range(0, len(matrix), step))


class Folded(TorchFunctionMode):
    """Under it, code that reads a parameter gets the folded one."""

    def __init__(self, folding: Folding) -> None:
        super().__init__()
        self._folding, self._changed = folding, set(folding.parameters)
        self._recent: dict[nn.Parameter, Tensor] = {}

    def _swap(self, parameter: nn.Parameter) -> Tensor:
        if parameter not in self._changed:
            return parameter
        if parameter not in self._recent:  # a loop over experts reads one stack many times
            self._recent.clear()
            self._recent[parameter] = self._folding.value(parameter)
        return self._recent[parameter]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "__get__" and not isinstance(attribute := func(*args), Tensor):
            return attribute
        args, kwargs = tree_map_only(nn.Parameter, self._swap, (args, kwargs or {}))
        return func(*args, **kwargs)
