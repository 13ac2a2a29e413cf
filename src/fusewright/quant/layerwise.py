"""Runs one decoder layer at a time on the calibration text, through the model's own code.

The model is called whole, so that it makes each layer's arguments itself. The earlier layers only return the last
result that was kept, and the call ends with the layer in hand.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fusewright.quant import batches


class _Done(BaseException):
    """No `except Exception` of the model's catches it."""


@contextmanager
def _returning(layers: Sequence[nn.Module], result: Any) -> Iterator[None]:
    """Each gets a copy, since a model may write to a layer's result."""
    states, absent = [layer.__dict__ for layer in layers], object()
    own = [state.get("forward", absent) for state in states]
    try:
        for state in states:
            state["forward"] = lambda *args, **kwargs: result
        if states:
            states[-1]["forward"] = lambda *args, **kwargs: tree_map_only(Tensor, Tensor.clone, result)
        yield
    finally:
        for state, forward in zip(states, own, strict=True):
            state.pop("forward", None) if forward is absent else state.update(forward=forward)


@contextmanager
def swapped(values: Mapping[nn.Parameter, Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for parameter, value in values.items():
            stack.callback(setattr, parameter, "data", parameter.data)
            parameter.data = value
        yield


class Walk:
    def __init__(self, model: nn.Module, paths: Sequence[str], trial: Tensor) -> None:
        """`paths` are those of the linear layers. The list that holds the most of them is taken for the stack."""
        lists = {path: one for path, one in model.named_modules() if isinstance(one, nn.ModuleList)}
        held = {name: sum(path.startswith(f"{name}.") for path in paths) for name in lists}
        self._model, self.path = model, max(held, key=held.__getitem__, default="")
        self.layers: list[nn.Module] = list(lists[self.path]) if held.get(self.path) else []
        self.skips = len(set(self.layers)) == len(self.layers) > 1 and self._may_skip(trial)
        """Whether a layer needs only the last one's result. If not, the earlier ones run again, in floats."""

    def _may_skip(self, ids: Tensor) -> bool:
        whole = [self.run(len(self.layers) - 1, ids, None) for _ in range(2)]
        try:
            result = None
            for index in range(len(self.layers)):
                result = self.run(index, ids, result)
            leaves = [[x.float() for x in tree_leaves(one) if isinstance(x, Tensor)] for one in (result, *whole)]
            return bool(leaves[0]) and all(
                torch.dist(found, first) <= 3 * torch.dist(first, second) + 1e-3 * first.norm()
                for found, first, second in zip(*leaves, strict=True)
            )
        except Exception:  # the model's own code, which misses what a skipped layer leaves for the later ones
            return False

    def run(self, index: int, ids: Tensor, earlier: Any) -> Any:
        """The result of one layer, given that of the one before, or None."""

        def stop(module: nn.Module, args: Any, result: Any) -> None:
            results.append(result)
            raise _Done

        results: list[Any] = []
        with self.layers[index].register_forward_hook(stop), suppress(_Done):
            with _returning(self.layers[:index] if earlier is not None else [], earlier):
                batches.run(self._model, ids, every_position=False)
        return results[0] if results else None
