"""Replays functions of tensors from CUDA graphs.

A graph owns nothing between two replays: its inputs are copied in, and its results are copied out. So all the graphs of
a device share the memory of the largest, and may run in any order.
"""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fusewright.runtime import graphs
from fusewright.runtime.copies import Copies

Tensors = dict[Hashable, Tensor]
_MOST_FUNCTIONS, _MOST_SHAPES = 12, 64
_SCALARS = frozenset({bool, int, float, str, type(None), torch.dtype})
_lock = threading.RLock()


def signature(constants: Any) -> tuple[Any, ...]:
    """All that a graph takes from tuples, lists and dataclasses of scalars and tensors. It refers to no tensor."""
    found, waiting = [], [constants]
    for value in waiting:
        kind = type(value)
        if kind in _SCALARS:
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += kind, len(value)
            waiting += value
        elif isinstance(value, Tensor):
            found += value.data_ptr(), value.dtype, value.shape, value.stride()
        else:
            found.append(kind)
            waiting += [getattr(value, name) for name in kind.__match_args__]
    return tuple(found)


class _Pool:
    """PyTorch takes a pool's handle only for as long as one of its graphs lives."""

    def __init__(self) -> None:
        self.handle = graphs.new_pool()


_pools: WeakValueDictionary[torch.device, _Pool] = WeakValueDictionary()


class _Graph:
    def __init__(self, function: Callable[[Tensors], Tensors], like: Tensors, device: torch.device) -> None:
        def run() -> tuple[Tensors, Tensors]:
            inputs = {name: tensor.new_empty(tensor.shape) for name, tensor in like.items()}
            return inputs, function(inputs)

        pool = _pools.pop(device, None) or _Pool()  # after a failure, the next graph begins another
        with torch.inference_mode(False), torch.no_grad():
            self._graph, (inputs, results) = graphs.record(run, pool.handle, device)
            self._inputs = Copies(list(map(graphs.unowned, inputs.values())), inward=True)
            self._results = Copies(list(map(graphs.unowned, results.values())), inward=False)
        self._names = list(results)
        self._pool = _pools[device] = pool

    def replay(self, inputs: Tensors) -> Tensors:
        self._inputs.copy(list(inputs.values()))
        self._graph.replay()
        return dict(zip(self._names, self._results.clones(), strict=True))


@dataclass
class _Function:
    calls: int = 0
    graphs: dict[Hashable, _Graph] = field(default_factory=dict)
    """By the inputs' shapes."""


class Replays:
    """The graphs of one caller, such as a layer. They are freed with it."""

    def __init__(self) -> None:
        self._functions: dict[Hashable, _Function] = {}
        self._patience = 2
        """The calls that a function needs before it is recorded. It grows where recording has been in vain."""
        self.has_replayed = False
        """In the last call."""

    def run(self, function: Callable[..., Tensors], constants: tuple[Any, ...], inputs: Tensors) -> Tensors:
        """`function(*constants, inputs)`, which must read nothing else, write to none of them, and never wait."""
        device, matmul = next(iter(inputs.values())).device, torch.backends.cuda.matmul
        self.has_replayed = False
        if not graphs.is_usable(device):
            return function(*constants, inputs)
        precision = matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction
        shapes = tuple([(name, tensor.shape, tensor.dtype) for name, tensor in inputs.items()])
        with _lock:
            known = self._called((function, precision, matmul.fp32_precision, signature(constants)))
            if graph := known.graphs.get(shapes):
                self.has_replayed = True
                return graph.replay(inputs)
            results = function(*constants, inputs)  # which compiles and plans, as a recording may not
            if known.calls >= self._patience and len(known.graphs) < _MOST_SHAPES:
                if graph := _recorded(partial(function, *constants), inputs, device):
                    known.graphs[shapes] = graph
                else:
                    self._patience = 2 * known.calls
            return results

    def _called(self, key: Hashable) -> _Function:
        """The function that was called longest ago makes way."""
        known = self._functions[key] = self._functions.pop(key, None) or _Function()
        known.calls += 1
        if len(self._functions) > _MOST_FUNCTIONS:
            oldest = self._functions.pop(next(iter(self._functions)))
            if oldest.graphs and oldest.calls < self._patience + 8 * len(oldest.graphs):
                self._patience *= 2
        return known


def _recorded(function: Callable[[Tensors], Tensors], like: Tensors, device: torch.device) -> _Graph | None:
    try:
        return _Graph(function, like, device) if graphs.has_room(device) else None
    except torch.OutOfMemoryError:
        return None
