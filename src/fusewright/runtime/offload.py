"""Keeps what checkpointed layers save in pinned host memory. The copies run beside the neighbouring layer's kernels."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusewright.runtime.errors import FusewrightError

_CHUNK, _LEAST = 2**26, 2**20
"""In bytes. PyTorch rounds pinned memory up to a power of two and keeps it, so chunks waste little, and any length can
use them again. A smaller tensor stays where it is."""
_SPARE = 2**31
_CGROUP = Path("/sys/fs/cgroup")


def can_move(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cuda and tensor.nbytes >= _LEAST


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


def _free_bytes() -> int:
    import psutil

    free: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, of which the page cache can be had back
        used = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return free


class _Pinned:
    """What is in use, and the most that has been, which PyTorch has kept."""

    now = most = 0

    @classmethod
    def add(cls, size: int) -> None:
        cls.now += size
        cls.most = max(cls.most, cls.now)


def check_room(size: int) -> None:
    if (more := _Pinned.now + size - _Pinned.most) > 0 and more + _SPARE > (free := _free_bytes()):
        raise FusewrightError(
            f"offloading this batch's activations takes {more / 2**30:.1f} GiB more of host memory, and "
            f"{max(free - _SPARE, 0) / 2**30:.1f} GiB can be spared; shorten the rows, or take fewer in a pass"
        )


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).view(torch.uint8).split(_CHUNK)


class _Saved:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Any = tensor.detach()
        self.shape, self.dtype, self.version = tensor.shape, tensor.dtype, tensor._version
        self.host: list[Tensor] = []

    def check(self) -> None:
        """Autograd leaves this to whoever packs a tensor."""
        if self.tensor._version != self.version:
            raise RuntimeError("a tensor that a layer needs for its gradient has been modified by an inplace operation")


class _Layer:
    """What one layer saved. Its tensors are allocated and freed on the main stream, which waits for each copy."""

    def __init__(self, before: "_Layer | None", inputs: tuple[Any, ...]) -> None:
        self.before = before and weakref.ref(before)
        self.inputs = {_memory(x) for x in inputs if isinstance(x, Tensor) and can_move(x)}
        self.saved: list[weakref.ref[_Saved]] = []
        self.device: Any = None
        self.copying: tuple[Any, Any, list[Tensor]] | None = None
        """The main stream, the event of the copies, and the tensors that must outlive them."""

    def pack(self, tensor: Tensor) -> tuple["_Layer", _Saved]:
        saved = _Saved(tensor)
        is_activation = can_move(tensor) and (not tensor.requires_grad or _memory(tensor) in self.inputs)
        if is_activation and self.device in (None, tensor.device):
            self.device = tensor.device
            self.saved.append(weakref.ref(saved))
        return self, saved

    def _living(self) -> list[_Saved]:
        return [saved for reference in self.saved if (saved := reference())]

    def _copy(self, pairs: list[tuple[Tensor, list[Tensor]]], is_leaving: bool) -> None:
        module, side = torch.get_device_module(self.device), _side_stream(self.device)
        side.wait_stream(main := module.current_stream(self.device))
        with module.stream(side):
            for tensor, host in pairs:
                for here, there in zip(_chunks(tensor), host, strict=True):
                    (there if is_leaving else here).copy_(here if is_leaving else there, non_blocking=True)
        self.copying = main, side.record_event(), [tensor for tensor, _ in pairs]

    def wait(self) -> None:
        if self.copying:
            main, event, _ = self.copying
            main.wait_event(event)
            self.copying = None

    __del__ = wait

    def send(self) -> None:
        living = self._living()
        for saved in living:
            saved.check()
            pinned = self.device.type == "cuda"
            sizes = map(len, _chunks(tensor := saved.tensor.contiguous()))
            saved.tensor, saved.host = tensor, [torch.empty(n, dtype=torch.uint8, pin_memory=pinned) for n in sizes]
            _Pinned.add(tensor.nbytes)
            weakref.finalize(saved, _Pinned.add, -tensor.nbytes)
        if living:
            self._copy([(saved.tensor, saved.host) for saved in living], is_leaving=True)
        for saved in living:
            saved.tensor = None

    def fetch(self, wanted: list[_Saved]) -> None:
        if away := [saved for saved in wanted if saved.tensor is None]:
            self.wait()
            for saved in away:
                saved.tensor = torch.empty(saved.shape, dtype=saved.dtype, device=self.device)
            self._copy([(saved.tensor, saved.host) for saved in away], is_leaving=False)

    @staticmethod
    def unpack(packed: tuple["_Layer", _Saved]) -> Tensor:
        self, saved = packed
        self.fetch([saved])
        self.wait()
        if before := self.before and self.before():
            before.fetch(before._living())
        tensor: Tensor = saved.tensor
        if saved.host:
            saved.tensor = None
        else:
            saved.check()
        return tensor


class Offload:
    """One forward pass through a stack. A layer's tensors leave while the next runs, so the last layer's stay."""

    def __init__(self, layers: int) -> None:
        self._layers = layers
        self._last: _Layer | None = None
        self.size = 0
        """The bytes of the inputs that leave."""

    def run(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        if (before := self._last) is None:
            self.size = (self._layers - 1) * sum(x.nbytes for x in inputs if isinstance(x, Tensor) and can_move(x))
            check_room(self.size)
        self._last = layer = _Layer(before, inputs)
        try:
            if before:
                before.send()
            with torch.autograd.graph.saved_tensors_hooks(layer.pack, layer.unpack):
                return function(*inputs)
        finally:
            if before:
                before.wait()
