"""A native extension: built ahead of time or on demand, found, and loaded."""

import importlib.util
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fusewright.extensions import binary, builder, cache
from fusewright.extensions.compilers import Architectures
from fusewright.extensions.description import Description
from fusewright.runtime import settings
from fusewright.runtime.errors import ExtensionError

if TYPE_CHECKING:
    import setuptools

_loading = threading.RLock()
_loaded: dict[str, tuple[str, Path]] = {}
"""The fingerprint and file of each name. PyTorch aborts the process if a namespace is registered twice."""


class NotBuiltError(ExtensionError):
    """Nothing is wrong: there is no binary yet, and no leave to build one."""


@dataclass(frozen=True)
class Build:
    path: Path
    seconds: float
    cached: bool
    """The cache already held it, or another process has just built it."""


class Extension(Description):
    """C++ or CUDA sources that register ops with `STABLE_TORCH_LIBRARY(<name>, m)`. `__init__` lists the arguments.

    CUDA code gets its stream from `aoti_torch_get_current_cuda_stream`.
    """

    _ops: Any = None
    """`torch.ops.<name>`, once it is loaded."""

    def build_aot(self, architectures: Architectures = None, *, optional: bool = False) -> "setuptools.Extension":
        """An entry for `setup(ext_modules=...)`, which then builds the binary into the wheel.

        The `cmdclass` must be `{"build_ext": fusewright.extensions.aot.BuildExtensions}`. If it is `optional`, a failed
        build only warns. The wheel must hold the sources too, because a binary is checked against them.
        """
        from fusewright.extensions.aot import PrebuiltExtension  # only a setup.py needs setuptools

        if not self.support_aot:
            raise ExtensionError(f"{self.name} is described with support_aot=False")
        if self.package is None:
            raise ExtensionError(f"{self.name} has no package; name the one that is to hold its binary")
        return PrebuiltExtension(self, architectures, optional)

    def build_jit(
        self, architectures: Architectures = None, *, force: bool = False, progress: builder.Progress | None = None
    ) -> Build:
        """Compiles into the cache, unless it already holds this very build and `force` is false.

        Args:
            architectures: such as `["8.0", "sm_90"]`. By default `FUSEWRIGHT_CUDA_ARCH`, or else the GPUs here with
                those in `TORCH_CUDA_ARCH_LIST`, or else 8.0, 9.0, 10.0 and 12.0. Code for 8.0 also runs on 8.6 and
                8.9, and so on. No PTX is kept.
            progress: called with the number of sources compiled so far, and their total.
        """
        if not self.support_jit:
            raise ExtensionError(f"{self.name} is described with support_jit=False; install a wheel that holds it")
        start = time.perf_counter()
        with builder.logged(self.name) as log:
            tools, manifest = builder.plan(self, architectures)
            path = cache.entry(self.name, manifest)
            if force or not _is_sound(path):
                with cache.reserved(path):
                    if force or not _is_sound(path):
                        with builder.compiled(self, tools, manifest, log, progress) as library:
                            cache.publish(library, path)
                        return Build(path, time.perf_counter() - start, False)
        return Build(path, time.perf_counter() - start, True)

    def load(self, *, build: bool | None = None) -> Any:
        """Loads the prebuilt binary, or else one from the cache, or else builds one. Returns `torch.ops.<name>`.

        `build` says whether it may compile. By default it may, unless `FUSEWRIGHT_JIT=0`. An op that has found the
        extension missing does not look again until this is called. A failure raises `ExtensionError`. One process
        builds while the others wait, for up to 15 minutes.
        """
        if self._ops is None:
            with _loading:
                self._load(settings.current.jit is not False if build is None else build)
                self._ops = getattr(torch.ops, self.name)
        return self._ops

    def find(self) -> Path | None:
        """The binary that `load` has loaded, or would try first. None if it would have to build one."""
        if self._ops is not None:
            return _loaded[self.name][1]
        return next(self._binaries([], []), None) if self.is_available() else None

    def _load(self, build: bool) -> None:
        current = self._fingerprint()
        if self.name in _loaded:
            if _loaded[self.name][0] != current:
                raise ExtensionError(f"{self.name} is already loaded from other sources; restart Python")
            return
        if not self.is_available():
            raise ExtensionError(self.absence())
        faults: list[str] = []
        mismatches: list[str] = []
        for path in self._binaries(faults, mismatches):
            try:
                return self._open(path, current)
            except ExtensionError as error:
                faults.append(str(error))
        if not (build and self.support_jit):
            gpus = f" --arch {','.join(map(str, self._gpus()))}" if mismatches and self._gpus() else ""
            remedy = (
                f"run `fusewright build {self.name}{gpus}`" if self.support_jit else "install a wheel that holds it"
            )
            message = "; ".join([*faults, *mismatches] or [f"{self.name} is not built"]) + f"; {remedy}"
            if not faults:
                raise NotBuiltError(message)
            with builder.logged(self.name):
                raise ExtensionError(message)
        path = self.build_jit([str(gpu) for gpu in self._gpus()]).path
        with builder.logged(self.name):
            self._open(path, current)

    def _open(self, path: Path, current: str) -> None:
        try:
            torch.ops.load_library(str(path))
        except OSError as error:
            raise ExtensionError(f"{path} does not load ({error.__cause__ or error})") from error
        _loaded[self.name] = current, path

    def _binaries(self, faults: list[str], mismatches: list[str]) -> Iterator[Path]:
        """Those that suit this process, best first. The lists receive why the others do not."""
        current = self._fingerprint()
        for path in [*self._prebuilt(), *cache.entries(self.name, current)]:
            try:
                mismatch = binary.read_manifest(path).mismatch(current, self._gpus())
            except ExtensionError as error:
                faults.append(str(error))
                continue
            if mismatch:
                mismatches.append(f"{path} does not suit: {mismatch}")
            else:
                yield path

    def _prebuilt(self) -> list[Path]:
        with suppress(ImportError, ValueError):
            if self.support_aot and self.package and (spec := importlib.util.find_spec(self.package)):
                paths = [Path(folder, f"{self.name}.so") for folder in spec.submodule_search_locations or ()]
                return [path for path in paths if path.exists()]
        return []


def _is_sound(path: Path) -> bool:
    with suppress(ExtensionError):
        return bool(binary.read_manifest(path))
    return False
