"""Times the first forward and backward pass of `chunk_kda` with empty caches: `first_call.py OUT.json`.

Each backend gets a process of its own. The native one's time includes building its extension.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import fusewright as fw
from fusewright.bench import results
from fusewright.bench.ops import make_step
from fusewright.ops.case import Draw
from fusewright.ops.kda.cases import delta_case


def first_call() -> float:
    case, draw = delta_case(fw.chunk_kda, 4, 4096, 32, 128, gate="softplus"), Draw(torch.device("cuda"), torch.bfloat16)
    inputs = case.inputs(draw)
    torch.cuda.synchronize()
    start = time.perf_counter()
    make_step(case, case.function, inputs, draw)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main(out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        children = {}
        for backend in ("triton", "native"):
            caches = {name: f"{folder}/{backend}/{name}" for name in ("TRITON_CACHE_DIR", "FUSEWRIGHT_CACHE")}
            changed = os.environ | caches | {"FUSEWRIGHT_BACKEND": backend}
            children[backend] = subprocess.Popen([sys.executable, __file__], env=changed, stdout=subprocess.PIPE)
        seconds = {backend: float(child.communicate()[0]) for backend, child in children.items()}
    results.save(out, {"environment": {"device": torch.cuda.get_device_name()}, "seconds": seconds})
    print(seconds)


if __name__ == "__main__":
    main(Path(sys.argv[1])) if sys.argv[1:] else print(first_call())
