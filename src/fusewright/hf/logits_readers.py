"""Learns whether a caller reads the logits of a labelled call. If it does, its loss may score the padding too.

That shows only after the layers have run. So padding is left out once an earlier call's lazy logits have been dropped
unread. Training, evaluation and calls without gradients are counted apart.
"""

import threading
from functools import partial
from types import FrameType

import torch
from torch import Tensor, nn

from fusewright.hf.callers import LabelledCall
from fusewright.hf.recipe import patch_of
from fusewright.runtime.errors import PatchError

CALLS_AFTER_A_READ = 64


class Readers:
    """Of one stack's logits."""

    are_absent = False
    """Whether the caller is known to use the model's own loss alone."""

    def __init__(self) -> None:
        self.awaited: dict[tuple[bool, bool], int] = {}
        """By grad mode and training mode: the calls whose logits must yet go unread."""


def rule_out(model: nn.Module) -> None:
    for module in model.modules():
        if fused := patch_of(module):
            fused.readers.are_absent = True


class Watch:
    """Of one call's logits."""

    def __init__(self, stack: nn.Module, frame: FrameType) -> None:
        self._readers: Readers = getattr(patch_of(stack), "readers", None) or Readers()
        self._mode, self._frame = (torch.is_grad_enabled(), stack.training), (id(frame), frame.f_code)
        self._was_read = False
        self.expects_none = self._readers.are_absent or not self._readers.awaited.setdefault(self._mode, 1)
        self.left_out: Tensor | None = None
        """The `[rows, length]` positions that the layers did not compute."""

    def hand_to_head(self) -> None:
        _local.watch = self

    def read(self, hidden: Tensor) -> None:
        """`hidden` is the head's input."""
        if not self._was_read and self.left_out is not None and hidden.requires_grad:
            hidden.register_hook(partial(_refuse_gradient, self.left_out))
        self._was_read, self._readers.awaited[self._mode] = True, CALLS_AFTER_A_READ

    def dropped(self) -> None:
        if not self._was_read:
            self._readers.awaited[self._mode] = max(0, self._readers.awaited.get(self._mode, 1) - 1)


class _Local(threading.local):
    watch: Watch | None = None


_local = _Local()


def watch_of(caller: LabelledCall | None) -> Watch | None:
    """That of the stack which this call has just run."""
    watch, _local.watch = _local.watch, None
    return watch if watch and caller and watch._frame == caller[:2] else None


def _refuse_gradient(left_out: Tensor, grad: Tensor) -> None:
    if grad.dim() == 3 and len(grad) == len(left_out) and grad.shape[1] <= left_out.shape[1]:
        if (grad[left_out[:, -grad.shape[1] :].to(grad.device)].abs() > 0).any():
            raise PatchError(
                "this loss scores logits at padding, which was not computed, since earlier steps used only the model's "
                "own loss. Mask the padding in your loss, or call the model with output_hidden_states=True"
            )
