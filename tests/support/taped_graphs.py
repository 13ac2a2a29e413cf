"""A stand-in for CUDA graphs on a CPU: the same operators again, on the same memory, and no Python of the model's."""

import weakref
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fusewright.hf.sublayers import replay
from fusewright.runtime import graphs

_tapes = weakref.WeakSet()


class Tape(TorchDispatchMode):
    """It owns the results' memory and lends it out. As in a real pool, what is given back may be overwritten."""

    def __init__(self):
        super().__init__()
        self.steps, self.lent = [], []
        _tapes.add(self)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return result
        if "empty" not in func.__name__:
            self.steps.append((func, *tree_map_only(torch.Tensor, _without_claim, (args, kwargs or {}, result))))
        return result if func._schema.is_mutable else tree_map_only(torch.Tensor, self._lend, result)

    def _lend(self, tensor):
        loan = graphs.unowned(tensor)
        self.lent.append((StorageWeakRef(loan.untyped_storage()), tensor.untyped_storage()))
        return loan

    def replay(self):
        for loan, memory in [pair for tape in _tapes if tape is not self for pair in tape.lent]:
            if loan.expired():
                memory.fill_(255)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.steps:
                for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                    if old is not None:
                        old.data.copy_(new.clone())


def _without_claim(tensor):
    return tensor if tensor.untyped_storage().resizable() else graphs.unowned(tensor)


def _record(run, pool, device):
    with Tape() as tape:
        return tape, run()


def _can_record(run, device):
    with torch.random.fork_rng([]):
        state = torch.get_rng_state()
        return run() and torch.equal(state, torch.get_rng_state())


def install(stack):
    stand_ins = {"record": _record, "can_record": _can_record, "new_pool": object}
    stack.enter_context(mock.patch.multiple(graphs, is_usable=bool, has_room=bool, **stand_ins))
    stack.enter_context(mock.patch.object(replay, "pays", lambda x: True))
