"""Follows each output channel of chosen modules through the operators that a forward pass runs.

A tensor that holds such channels has a twin of integer labels. An operator that only moves elements is run on the twin
too. One that commutes with a positive factor, such as a product or ReLU, passes the labels on. A product with a
parameter ends them, since that parameter can take the factor back. Any other use pins the channels: they cannot be
scaled.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

_MOVES = frozenset(
    "alias cat clone detach expand gather index index_select permute repeat select slice split split_with_sizes "
    "squeeze stack t transpose unbind unsqueeze".split()
)
_RESHAPES = frozenset({"view", "_unsafe_view", "_reshape_alias"})
_COMMUTES = frozenset("_to_copy div leaky_relu mul neg relu".split())
_READS_NO_VALUES = frozenset("empty_like full_like new_empty new_full new_ones new_zeros ones_like zeros_like".split())
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
"""The position of the left operand."""


class Use(NamedTuple):
    """One time that an operator read a parameter."""

    module: nn.Module | None
    """The innermost module that was running."""
    axis: int | None = None
    """If it was the right operand of a product: the axis that was summed over."""
    labels: Tensor | None = None
    """The channel that met each index of that axis, or 0."""


def _floats(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_floating_point()]


class Tracer(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.running: list[nn.Module] = []
        """The caller keeps this stack."""
        self.first_label: dict[nn.Module, int] = {}
        self.pinned: dict[int, str] = {}
        """Label: the operator that pinned it."""
        self.uses: dict[nn.Parameter, list[Use]] = {}
        self._next_label = 1
        self._labels = WeakIdKeyDictionary()
        self._views = WeakIdKeyDictionary()
        """Tensor: the parameter that it is a view or a cast of."""
        for parameter in model.parameters():
            self._views[parameter] = parameter

    def label(self, module: nn.Module, output: Tensor) -> None:
        """Numbers the last dimension of the module's output."""
        width = output.shape[-1]
        if module not in self.first_label:
            self.first_label[module], self._next_label = self._next_label, self._next_label + width
        with _disable_current_modes():
            self.pin([output], "another norm")
            first = self.first_label[module]
            self._labels[output] = torch.arange(first, first + width, dtype=torch.int32, device="cpu").expand(
                output.shape
            )

    def pin(self, tensors: Any, cause: str) -> None:
        for tensor in _floats(tensors):
            if (labels := self._labels.get(tensor)) is not None:
                self.pin_labels(labels, cause)

    def pin_labels(self, labels: Tensor, cause: str) -> None:
        for label in labels.unique().tolist():
            self.pinned.setdefault(label, cause)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "aten" and func.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            with self:  # without autograd, operators such as `linear` arrive whole
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__.removesuffix("_")
        if name not in _READS_NO_VALUES:
            inputs = _floats((args, kwargs))
            read = self._note_parameters(func, name, args, inputs, result)
            if any(tensor in self._labels for tensor in inputs):
                self._follow(func, name, args, kwargs, result, read)
        return result

    def _note_parameters(self, func: Any, name: str, args: Any, inputs: list[Tensor], result: Any) -> Tensor | None:
        """Returns the left operand, if this is a product with a parameter."""
        if (func.is_view or name == "_to_copy") and args[0] in self._views:
            for output in _floats(result):
                self._views[output] = self._views[args[0]]
            return None
        left, right = args[_PRODUCTS[name] :][:2] if name in _PRODUCTS else (None, None)
        module, read = self.running[-1] if self.running else None, None
        for tensor in inputs:
            if tensor in self._views:
                parameter, use = self._views[tensor], Use(module)
                if tensor is right and left is not None and (axis := _summed_axis(parameter, tensor)) is not None:
                    use, read = Use(module, axis, self._column_labels(left)), left
                self.uses.setdefault(parameter, []).append(use)
        return read

    def _column_labels(self, rows: Tensor) -> Tensor:
        labels = self._twin(rows).flatten(0, -2)
        if len(labels) and (labels == labels[0]).all():
            return labels[0].long()
        self.pin(rows, "a product that mixes them")
        return labels.new_zeros(labels.shape[-1], dtype=torch.int64)

    def _twin(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.cpu()  # indices
        labels = self._labels.get(tensor)
        return torch.zeros((), dtype=torch.int32, device="cpu").expand(tensor.shape) if labels is None else labels

    def _follow(self, func: Any, name: str, args: Any, kwargs: Any, result: Any, read: Tensor | None) -> None:
        outputs = _floats(result)
        if outputs and name in _MOVES and not func._schema.is_mutable:
            twins = tree_leaves(func(*tree_map_only(Tensor, self._twin, args), **kwargs))
            for output, twin in zip(outputs, twins, strict=True):
                self._labels[output] = twin
            return
        position, labels = self._labels_passed_on(name, args, kwargs, outputs[0]) if outputs else (None, None)
        others = [arg for index, arg in enumerate(args) if index != position and (read is None or arg is not read)]
        self.pin((others, kwargs), name)
        if labels is not None:
            self._labels[outputs[0]] = labels

    def _labels_passed_on(self, name: str, args: Any, kwargs: Any, output: Tensor) -> tuple[int | None, Tensor | None]:
        """The argument whose channels go on into the output, and the output's labels."""
        if name in _RESHAPES and output.dtype is args[0].dtype:
            return 0, self._twin(args[0]).reshape(output.shape)
        if name in _COMMUTES and not kwargs.get("rounding_mode"):
            position = int(name == "mul" and isinstance(args[1], Tensor) and args[1] in self._labels)
            if args[position] in self._labels:
                return position, self._labels[args[position]].expand(output.shape)
        # Attention takes sums of the rows of its values, whose columns stay apart.
        position = 1 if name == "bmm" else 2 if name.startswith("_scaled_dot_product") else 0
        if position and (values := self._labels.get(args[position])) is not None:
            row = values[..., :1, :]
            if (values == row).all():
                return position, row.repeat_interleave(output.shape[-3] // row.shape[-3], -3).expand(output.shape)
        return None, None


def _summed_axis(parameter: Tensor, operand: Tensor) -> int | None:
    """The parameter's axis that is the operand's rows."""
    wanted = operand.shape[-2], operand.stride(-2)
    axes = [axis for axis in range(parameter.dim()) if (parameter.shape[axis], parameter.stride(axis)) == wanted]
    return axes[-1] if axes and parameter.dim() > 1 else None
