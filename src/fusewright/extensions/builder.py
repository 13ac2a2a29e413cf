"""Compiles an extension in a private folder on the local disk."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fusewright.extensions import binary, cache
from fusewright.extensions.compilers import Architectures, Compilers, choose_architectures, probe
from fusewright.extensions.description import COMMON_FLAGS, Description
from fusewright.runtime import settings
from fusewright.runtime.errors import ExtensionError

Progress = Callable[[int, int], object]
"""Takes the number of sources compiled so far, and their total."""


def plan(extension: Description, architectures: Architectures) -> tuple[Compilers, binary.Manifest]:
    """The tools that would build it here, and the manifest that the binary would get."""
    extension.assert_compatible()
    tools = probe(extension.device_type == "cuda")
    return tools, binary.Manifest(
        fingerprint=extension._fingerprint(),
        abi="{}.{}".format(*binary.STABLE_ABI),
        platform=binary.this_platform(),
        compiler=tools.identity,
        cuda=tools.cuda.version if tools.cuda else None,
        architectures=choose_architectures(tools.cuda, architectures, extension._minimum) if tools.cuda else [],
    )


@contextmanager
def logged(name: str) -> Iterator[list[str]]:
    """Writes a failure to a log, after what the block added, and puts the log's path in the error."""
    log: list[str] = []
    try:
        yield log
    except (ExtensionError, OSError) as error:
        header = f"{name}, PyTorch {torch.__version__}, CXX={settings.current.cxx}\n"
        path = cache.write_log(name, "".join([header, *log, f"{error}\n"]))
        raise ExtensionError(f"{name}: {error}" + (f". The log is {path}" if path else "")) from error


def _recipe(extension: Description, compilers: Compilers, architectures: Sequence[int]) -> dict[str, Any]:
    cxx, nvcc = [*COMMON_FLAGS, "-g0", "-fvisibility=hidden"], [*COMMON_FLAGS, "-Xcompiler=-fvisibility=hidden"]
    include_dirs = list(extension.include_dirs)
    # Keeping libtorch among the dependencies brings libtorch_cuda with it, wherever PyTorch has one.
    link = ["-Wl,--no-as-needed", "-ltorch", "-Wl,--exclude-libs,ALL"] if sys.platform == "linux" else []
    if cuda := compilers.cuda:
        # Hopper's own matrix instructions exist in sm_90a only, which runs on every sm_90 GPU.
        codes = ["90a" if architecture == 90 else architecture for architecture in architectures]
        nvcc += ["-DUSE_CUDA", "--threads=4", *(f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes)]
        cxx.append("-DUSE_CUDA")
        include_dirs.append(cuda.home / "include")
        link += [str(cuda.runtime), "-ldl", "-lrt", "-lpthread"]
    return {
        "name": extension.name,
        "cuda_home": str(cuda.home) if cuda else None,
        "sources": list(map(str, extension.sources)),
        "include_dirs": list(map(str, include_dirs)),
        "extra_compile_args": {"cxx": [*cxx, *extension.cxx_flags], "nvcc": [*nvcc, *extension.nvcc_flags]},
        "extra_link_args": link,
    }


def _first_error(log: Sequence[str]) -> str:
    """The compiler's own first complaint, or else the builder's last line."""
    lines = [line.strip() for line in log if line.strip() and not line.startswith(("[", " "))]
    complaints = (line for line in lines if re.search(r"\b(error|fatal)\s*:|undefined reference|cannot find", line))
    return next(complaints, lines[-1] if lines else "no output")[:300]


@contextmanager
def compiled(
    extension: Description, compilers: Compilers, manifest: binary.Manifest, log: list[str], progress: Progress | None
) -> Iterator[Path]:
    """Gives the sealed binary, which lasts until the block ends. The tools' output is added to `log`."""
    with tempfile.TemporaryDirectory(prefix=f"{extension.name}-", ignore_cleanup_errors=True) as folder:
        recipe = _recipe(extension, compilers, manifest.architectures)
        Path(folder, "recipe.json").write_text(json.dumps(recipe), encoding="utf-8")
        with subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("torch_builder.py")), "recipe.json"],
            cwd=folder,
            env=settings.child_environment(str(compilers.ninja.parent), CXX=compilers.cxx, NINJA_STATUS="[%f/%t] "),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as child:
            for line in child.stdout or ():
                log.append(line)
                if progress and (step := re.match(r"\[(\d+)/(\d+)\] ", line)):
                    progress(int(step[1]), int(step[2]))
        if child.returncode:
            raise ExtensionError(f"the build failed ({_first_error(log)})")
        (library,) = Path(folder, "out").iterdir()
        binary.seal(library, manifest)
        yield library
