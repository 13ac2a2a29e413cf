"""Probes the toolchain before a build starts, and settles which GPUs the build is for."""

import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from fusewright.runtime import settings, toolchain
from fusewright.runtime.errors import ExtensionError

Architectures = str | Sequence[str] | None

DEFAULT_ARCHITECTURES = (80, 90, 100, 120)
"""For a build with no list and no GPU. Each also serves the later GPUs of its major version."""


@dataclass(frozen=True)
class Cuda:
    version: str
    home: Path
    runtime: Path
    """The static CUDA runtime. A binary that holds it needs only the driver."""
    architectures: tuple[int, ...]


@dataclass(frozen=True)
class Compilers:
    cxx: str
    identity: str
    """The compiler's version line, and the flags that the environment adds."""
    ninja: Path
    cuda: Cuda | None


@cache
def _output(*command: str) -> str:
    try:
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, text=True, timeout=60
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise ExtensionError(f"{command[0]} does not run ({error})") from error


def _find_ninja() -> Path:
    folder = None
    if toolchain.is_installed("ninja"):  # its folder is not on PATH until the environment is activated
        import ninja

        folder = ninja.BIN_DIR
    if path := shutil.which("ninja", path=folder) or shutil.which("ninja"):
        return Path(path)
    raise ExtensionError("ninja was not found; run `pip install ninja`")


def _find_cuda() -> Cuda:
    nvcc = toolchain.find_nvcc()
    if nvcc is None:
        raise ExtensionError("nvcc was not found; install the CUDA toolkit, or set CUDA_HOME to its folder")
    if torch.version.hip:
        raise ExtensionError("this PyTorch is built for ROCm, and CUDA sources are not translated for it")
    wanted = torch.version.cuda
    if wanted and wanted.split(".")[0] != nvcc.version.split(".")[0]:
        raise ExtensionError(
            f"{nvcc.path} is CUDA {nvcc.version} but PyTorch uses CUDA {wanted}; "
            "set CUDA_HOME to a toolkit of PyTorch's major version"
        )
    # The command may be a link or a script, so ask it where it really is.
    here = re.search(r"_HERE_=(.+)", _output(nvcc.path, "--dryrun", "-c", "probe.cu"))
    home = Path(here[1] if here else Path(nvcc.path).parent).resolve().parent
    runtimes = [path for lib in ("lib64", "lib", "lib/*", "../*") for path in home.glob(f"{lib}/libcudart_static.a")]
    if not runtimes:
        raise ExtensionError(f"the CUDA toolkit in {home} has no libcudart_static.a; install its runtime package")
    known = re.findall(r"compute_(\d+)", _output(nvcc.path, "--list-gpu-arch"))
    return Cuda(nvcc.version, home, runtimes[0], tuple(sorted(set(map(int, known)))))


def probe(cuda: bool) -> Compilers:
    """Raises `ExtensionError` with the missing piece and its remedy."""
    if sys.platform == "win32":
        raise ExtensionError("extensions are not built on Windows; use WSL")
    command = shlex.split(settings.current.cxx)
    if shutil.which(command[0]) is None:
        raise ExtensionError(f"the C++ compiler {command[0]} was not found; install g++ or clang, or set CXX")
    identity = " ".join(
        [_output(*command, "--version").partition("\n")[0], *command[1:], *settings.current.build_flags]
    )
    return Compilers(settings.current.cxx, identity, _find_ninja(), _find_cuda() if cuda else None)


def visible_gpus(minimum: int) -> list[int]:
    """The architectures of the NVIDIA GPUs here, as 90 for sm_90, from `minimum` up."""
    if not (torch.version.cuda and torch.cuda.is_available()):
        return []
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return sorted({10 * major + minor for major, minor in capabilities if 10 * major + minor >= minimum})


def parse_architectures(names: str | Sequence[str]) -> list[int]:
    """Reads "9.0", "90", "sm_90" and "9.0a+PTX" alike, with commas, semicolons or spaces between them."""
    found = set()
    for name in re.findall(r"[^,;\s]+", names if isinstance(names, str) else " ".join(map(str, names))):
        match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)[af]?(?:\+PTX)?", name)
        if match is None:
            raise ExtensionError(f"{name!r} is not a CUDA architecture; write it like 9.0 or sm_90")
        found.add(int(match[1] + match[2]))
    return sorted(found)


def choose_architectures(cuda: Cuda, names: Architectures, minimum: int) -> list[int]:
    """`names` or FUSEWRIGHT_CUDA_ARCH; or else the GPUs here with those of PyTorch's list; or else the defaults."""
    usable = [architecture for architecture in cuda.architectures if architecture >= minimum]
    # PyTorch's list was not written for us, so whatever in it we cannot read or build is left out.
    hints = parse_architectures(re.findall(r"\b\d{1,2}\.\d", settings.current.torch_architectures or ""))
    chosen = (
        parse_architectures(names or settings.current.architectures or "")
        or sorted({*visible_gpus(minimum), *(hint for hint in hints if hint in usable)})
        or [architecture for architecture in DEFAULT_ARCHITECTURES if architecture in usable]
        or [minimum]
    )
    for architecture in chosen:
        if architecture not in usable:
            raise ExtensionError(
                f"sm_{architecture} cannot be built: the extension needs sm_{minimum} or later, and nvcc "
                f"{cuda.version} knows {', '.join(f'sm_{known}' for known in cuda.architectures)}"
            )
    return chosen
