"""Keeps the weights of a merged model on disk until it is saved, so that it need not fit in memory."""

import gc
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from torch import Tensor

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
