"""Runs a module's `CHECKS` on several gloo ranks. With a GPU, they all share it."""

import importlib
import os
import sys
import tempfile
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from fusewright.runtime.toolchain import triton_version


class Rank(NamedTuple):
    index: int
    count: int
    device: torch.device
    folder: str

    def share(self, x, lengths):
        return x.split(list(lengths), 1)[self.index]

    def lengths(self, tokens):
        """Uneven. Of four ranks, one has a single token."""
        return (tokens // 3, tokens - tokens // 3) if self.count == 2 else (tokens // 3, 1, 7, tokens - tokens // 3 - 8)

    @property
    def backends(self):
        """Triton's interpreter is slow, so it gets two ranks only."""
        return [None] + ["triton"] * bool(triton_version() and (self.count == 2 or self.device.type == "cuda"))


def summed(tensor):
    dist.all_reduce(total := tensor.detach().clone())
    return total


def _run(index, count, folder, module, names):
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    sys.modules.setdefault("fla", None)
    local = "0" if torch.cuda.is_available() else str(index)
    os.environ.update(RANK=str(index), LOCAL_RANK=local, WORLD_SIZE=str(count), LOCAL_SIZE=str(count))
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=5), count, index)
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    for check in importlib.import_module(f"tests.support.{module}").CHECKS:
        if not names or check.__name__ in names:
            check(Rank(index, count, device, folder))
            if index == 0:
                print("ok:", check.__name__, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    module, count, *names = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_run, (int(count), folder, module, names), nprocs=int(count))
