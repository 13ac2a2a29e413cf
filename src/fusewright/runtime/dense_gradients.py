"""Tells a backward function that a dense gradient is on its way to one of its inputs.

It may then return a sparse one, since their sum is dense. Autograd adds the two in place only if the sparse one comes
first, so the dense one is held back. The order changes nothing but the time.
"""

from typing import Any

import torch
from torch import Tensor

from fusewright.runtime.dispatch import is_watched

_WANTED, _COMING, _CLAIMED = "fusewright.wanted", "fusewright.coming", "fusewright.claimed"
"""Keys in the metadata of the node that receives the sum."""


def listen(node: Any, place: int) -> None:
    """For a node of the forward pass that will ask `claim` about its input at `place`."""
    node.next_functions[place][0].metadata[_WANTED] = True


def noting_dense_gradient(x: Tensor) -> Tensor:
    """A view of x, which must require a gradient. Unlike `view_as`, it hands that on as it is, and not as a view."""
    held: Tensor = torch.ops.aten.alias.default(x)
    passage: Any = held.grad_fn
    target, slot = passage.next_functions[0]
    if _WANTED not in (notes := target.metadata):  # a gradient that nothing waits for must not be late, for DDP's sake
        return held

    def note_coming(grads: tuple[Any, ...]) -> None:
        if type(grads[0]) is Tensor and grads[0].layout is torch.strided:
            notes[_COMING] = torch._C._current_graph_task_id(), slot

    passage._set_sequence_nr(0)
    view: Any = torch.ops.aten.alias.default(held)
    view.grad_fn.register_prehook(note_coming)
    return view  # type: ignore[no-any-return]


def claim(node: Any, place: int) -> bool:
    """Whether one is coming in this backward pass. It says so once, since sparse gradients add up in no fixed order."""
    (target, slot), task = node.next_functions[place], torch._C._current_graph_task_id()
    notes = target.metadata
    if task < 0 or is_watched() or notes.get(_COMING) != (task, slot) or notes.get(_CLAIMED) == task:
        return False
    notes[_CLAIMED] = task
    return True
