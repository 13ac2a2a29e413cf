"""A built extension: a shared library with its manifest appended, so that one rename publishes both.

Format 1 is the library, the manifest in JSON, the manifest's length in eight little-endian bytes, then `_MAGIC`. The
manifest holds `format`, `sha256` (of the library), and the fields of `Manifest`. So a tool that rewrites the
library, such as `strip` or `auditwheel repair`, makes it count as damaged.

A binary is in the cache, or is `<name>.so` in its package. One for other sources, flags, CUDA or GPUs is passed over.
"""

import hashlib
import json
import platform
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from fusewright.runtime.errors import ExtensionError

FORMAT = 1
STABLE_ABI = (2, 10)
"""The oldest PyTorch whose stable ABI the binaries use. They load in that version and every later one."""

_MAGIC = b"fusewright"


def this_platform() -> str:
    return f"{sys.platform}-{platform.machine()}"


@dataclass(frozen=True)
class Manifest:
    fingerprint: str
    """A hash of the sources, the headers they include, and the flags."""
    abi: str
    platform: str
    compiler: str
    cuda: str | None
    """The version of nvcc, if it took part."""
    architectures: Sequence[int]

    @property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()[:16]

    def mismatch(self, fingerprint: str, gpus: Sequence[int]) -> str | None:
        """Why this process cannot use the binary. Another compiler is no reason: the machine need not have one."""
        if self.fingerprint != fingerprint:
            return "it was built from other sources or flags"
        if self.platform != this_platform():
            return f"it was built for {self.platform}"
        if torch.__version__ < self.abi:
            return f"it needs PyTorch {self.abi} or later"
        if self.cuda and self.cuda.split(".")[0] != str(torch.version.cuda).split(".")[0]:
            return f"it was built with CUDA {self.cuda}, and PyTorch with {torch.version.cuda}"
        for gpu in gpus:  # machine code runs on later GPUs of the same major version
            if not any(built // 10 == gpu // 10 and built <= gpu for built in self.architectures):
                return f"it has no code for sm_{gpu}"
        return None


def seal(library: Path, manifest: Manifest) -> None:
    digest = hashlib.sha256(library.read_bytes()).hexdigest()
    text = json.dumps({"format": FORMAT, "sha256": digest, **asdict(manifest)}).encode()
    with library.open("ab") as file:
        file.write(text + len(text).to_bytes(8, "little") + _MAGIC)


def read_manifest(path: Path) -> Manifest:
    """Checks the whole file, since the dynamic loader can crash the process on a damaged one."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ExtensionError(f"{path} cannot be read ({error.strerror})") from error
    end = len(data) - len(_MAGIC) - 8
    start = end - int.from_bytes(data[end : end + 8], "little")
    try:
        if not data.endswith(_MAGIC) or start < 0:
            raise ValueError("it has no manifest")
        fields = json.loads(data[start:end])
        if (found := fields.pop("format")) != FORMAT:
            raise ExtensionError(f"{path} has binary format {found!r}; this fusewright reads format {FORMAT}")
        if fields.pop("sha256") != hashlib.sha256(data[:start]).hexdigest():
            raise ValueError("its checksum is wrong")
        return Manifest(**fields)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ExtensionError(f"{path} is damaged ({error})") from error
