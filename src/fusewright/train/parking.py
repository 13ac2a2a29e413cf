"""Keeps the weights of a merged model on disk until it is saved, so that it need not fit in memory."""

import gc
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusewright.quant.checkpoint.shards import open_file, write_file

Park = Callable[[Tensor], Tensor]
"""Returns an equal tensor that is mapped from a file."""


@contextmanager
def parking(folder: Path) -> Iterator[Park]:
    """Let go of the tensors inside the block: Windows and NFS remove no file that is mapped."""
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        paths = (Path(scratch, f"weight-{number}") for number in count())

        def park(tensor: Tensor) -> Tensor:
            write_file(path := next(paths), {"weight": tensor.contiguous()})
            mapped: Tensor = open_file(path).get_tensor("weight")
            with suppress(OSError):
                path.unlink()  # its room is then freed with the tensor
            return mapped

        yield park
        gc.collect()


class ParkingCopies(TorchFunctionMode):
    """For `save_pretrained`, which gives all weights their checkpoint's layout before it writes the first."""

    def __init__(self, park: Park) -> None:
        super().__init__()
        self.park = park

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_copy = func in (Tensor.contiguous, Tensor.clone, torch.cat, torch.stack) and result is not args[0]
        return self.park(result) if is_copy and result.nbytes >= 2**20 else result
