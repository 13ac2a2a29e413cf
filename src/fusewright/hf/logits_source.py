"""The tensors that define a head's logits, and the guard against their changing before the logits are read."""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.hf import logits_readers
from fusewright.hf.callers import LabelledCall
from fusewright.ops.head import sharding
from fusewright.runtime import decisions
from fusewright.runtime.autograd import saved_tensor_hooks
from fusewright.runtime.dense_gradients import noting_dense_gradient
from fusewright.runtime.device import autocast_dtype, is_capturing
from fusewright.runtime.errors import StaleLogitsError

_UNREAD = "nothing, since its logits were not used"


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class LogitsSource:
    """`hidden`, `weight` and `bias`, in the dtype in which the head would multiply them.

    With `transient` the parameters are copied, differentiably: a sharding wrapper frees its own when the call ends.
    With `whole`, the DTensor of a head under tensor parallelism, they are this rank's classes of it.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, transient: bool, caller: LabelledCall | None,
        whole: Any = None,
    ) -> None:  # fmt: skip
        self.mesh: Any = None if whole is None else whole.device_mesh
        self.classes = len(weight if whole is None else whole)
        self.caller = caller
        self.record = decisions.current()
        """The head's, since the loss is taken after its call."""
        decisions.note(_UNREAD)
        self._watch = logits_readers.watch_of(caller)
        if self._watch:
            weakref.finalize(self, self._watch.dropped).atexit = False
        dtype = autocast_dtype(hidden) or hidden.dtype
        self.hidden = hidden.to(dtype)
        # A tied embedding adds its rows to a gradient that is noted as dense.
        notes_gradient = not transient and whole is None and weight.requires_grad and torch.is_grad_enabled()
        self.weight: Tensor = (noting_dense_gradient(weight) if notes_gradient else weight).to(dtype, copy=transient)
        self.bias = None if bias is None else bias.to(dtype, copy=transient)
        self.snapshot: tuple[Tensor, Tensor | None] | None = None
        self.family: list[weakref.ref[Any]] = []
        """The lazy tensors made from it."""
        self._region = saved_tensor_hooks()
        self.watched = False
        """Whether the caller has put a hook on these logits, or on any derived from them."""
        if not torch.is_grad_enabled():
            self.hidden, self.weight = self.hidden.detach(), self.weight.detach()
            self.bias = None if self.bias is None else self.bias.detach()

        shared = not transient and any(p is not None and p.dtype is dtype for p in (weight, bias))
        # Views, because `model.to()` swaps a parameter's memory, and because a hook must not outlive this step.
        self.hidden = self.hidden.view_as(hidden)
        self.weight = self.weight if notes_gradient else self.weight.view_as(weight)
        self.bias = None if self.bias is None else self.bias.view_as(self.bias)
        self._versions = self._current_versions()
        # Fused optimizers and writes through `.data` leave the version alone. One column has an element of every row.
        self._sample = self._current_sample() if shared else None
        if shared and (self.weight.requires_grad or (self.bias is not None and self.bias.requires_grad)):
            alive = weakref.ref(self)
            trained = next(t for t in self.tensors() if t is not None and t.requires_grad)
            trained.register_hook(lambda _: source._take_snapshot() if (source := alive()) else None)

    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.hidden, self.weight, self.bias

    def _current_versions(self) -> list[int]:
        return [_version(tensor) for tensor in self.tensors() if tensor is not None]

    def _current_sample(self) -> Tensor:
        column = self.weight.detach()[:, 0]
        sample = column.clone() if self.bias is None else torch.cat([column, self.bias.detach()])
        return sample.view(torch.uint8)  # bits, so that NaN equals itself

    def _take_snapshot(self) -> None:
        """Runs in the backward pass, only if the caller still holds the logits, since an optimizer step comes next."""
        if self.snapshot is None and not is_capturing(self.weight) and self._versions == self._current_versions():
            self.snapshot = self.weight.detach().clone(), None if self.bias is None else self.bias.detach().clone()

    def is_in_its_region(self) -> bool:
        """False inside a checkpoint that began after the head ran. Its second run must do what its first did, and
        would not if the logits were read in between."""
        return saved_tensor_hooks() == self._region

    def is_current(self) -> bool:
        if self._versions != self._current_versions():
            return False
        if self._sample is None or is_capturing(self.weight) or (self.caller and self.caller.is_running_forward()):
            return True  # comparing would make the host wait for the device
        return torch.equal(self._sample, self._current_sample())

    def parameters(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias as they were when the head was called."""
        if self.snapshot is not None and _version(self.hidden) == self._versions[0]:
            return self.snapshot
        if self.is_current():
            return self.weight, self.bias
        raise StaleLogitsError(
            "these logits were never computed, and the head's weight or input has changed since the forward pass. "
            "Read them sooner: `logits = outputs.logits.detach()` computes and keeps them."
        )

    def note(self, ran: str, why: str = "") -> None:
        """The first reason stays."""
        decisions.correct(self.record, _UNREAD, ran, why)

    def note_fused_loss(self) -> None:
        self.note("the loss, a chunk of logits at a time")
        if self._watch and self.caller and not self.caller.is_running_forward():  # its targets may be any
            self._watch.read(self.hidden)

    def note_reader(self, why: str) -> None:
        self.note("the whole logits", why)

    def logits(self) -> Tensor:
        self.note_reader("other code reads them")
        if self._watch:
            self._watch.read(self.hidden)
        with torch.no_grad(), torch.autocast(self.hidden.device.type, enabled=False):
            logits = F.linear(self.hidden, *self.parameters())
            return logits if self.mesh is None else self.spread(logits, -1).full_tensor().contiguous()

    def spread(self, part: Tensor | None, dim: int = 0) -> Any:
        """The DTensor of which this rank holds these classes, if the head is sharded."""
        return part if self.mesh is None or part is None else sharding.spread(part, self.mesh, dim, self.classes)
