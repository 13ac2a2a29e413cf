"""Lets attention's backward pass make normalised q and k again, where their projections are kept anyway."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from fusewright.hf.logits_source import saved_tensor_hooks
from fusewright.ops.sublayer.reference import Scaling

LEAST_ELEMENTS = 2**24
"""Of q. Under this, the host's time counts for more than the memory."""
_MOST_STEPS = 6


def _is_same(saved: Tensor, made: Tensor) -> bool:
    layouts = [(x.data_ptr(), x.shape, x.stride(), x.dtype, x._version) for x in (saved, made)]
    return layouts[0] == layouts[1] and made._version == 0


def _unpack(again: Callable[[], list[Tensor]], made: dict[int, Tensor], index: int) -> Tensor:
    if index not in made:
        made.update(enumerate(again()))
    return made.pop(index)


def forget(attended: Any, q: Tensor, k: Tensor, scaling: Scaling) -> None:
    """Frees the q and k that PyTorch's attention saved when it made `attended`. Other hooks, if any, have them."""
    if q.numel() < LEAST_ELEMENTS or type(q.grad_fn).__name__ != "rotated_qkv" or saved_tensor_hooks():
        return
    from fusewright.ops.sublayer.qkv import rotate_again

    node = getattr(attended, "grad_fn", None)
    for _ in range(_MOST_STEPS):  # past the views and copies that join the heads
        if node is None or not node.next_functions or hasattr(node, "_raw_saved_query"):
            break
        node = node.next_functions[0][0]
    unpack = partial(_unpack, partial(rotate_again, q.grad_fn, scaling), {})
    for index, (name, made) in enumerate((("query", q), ("key", k))):
        saved = getattr(node, f"_raw_saved_{name}", None)
        if saved is not None and saved.unpack_hook is None and _is_same(getattr(node, f"_saved_{name}"), made):
            saved.register_hooks(lambda _, index=index: index, unpack)
