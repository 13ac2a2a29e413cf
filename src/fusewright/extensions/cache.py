"""The folder of binaries built on demand: `<cache>/extensions/<name>/<fingerprint>-<key>.so`."""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fusewright.extensions.binary import Manifest
from fusewright.runtime import settings
from fusewright.runtime.errors import ExtensionError

LOCK_TIMEOUT = 900.0
"""Seconds to wait for another process's build."""
_ABANDONED = 3600.0


def folder(name: str) -> Path:
    return Path(settings.current.cache, "extensions", name)


def entry(name: str, manifest: Manifest) -> Path:
    return folder(name) / f"{manifest.fingerprint}-{manifest.key}.so"


def entries(name: str, fingerprint: str) -> list[Path]:
    """The binaries of these sources, from any compiler and for any GPU, newest first."""
    found = []
    with suppress(OSError):
        for path in folder(name).glob(f"{fingerprint}-*.so"):
            with suppress(OSError):
                found.append((path.stat().st_mtime_ns, path))
    return [path for _, path in sorted(found, reverse=True)]


def _private_name(beside: Path) -> Path:
    return beside.with_name(f".writing-{uuid.uuid4().hex}")


@contextmanager
def reserved(path: Path) -> Iterator[None]:
    """Lets one process at a time build `path`. The operating system drops the lock when its holder dies.

    The lock only saves work, since publishing is atomic. So a holder that hangs, or a file system that has no locks,
    means building without it.
    """
    from filelock import FileLock, Timeout

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        probe = _private_name(path)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise ExtensionError(
            f"the cache {path.parent} cannot be written ({error.strerror}); set FUSEWRIGHT_CACHE to a folder that can"
        ) from error
    with ExitStack() as held:
        with suppress(Timeout, NotImplementedError, OSError):
            held.enter_context(FileLock(path.with_suffix(".lock"), timeout=LOCK_TIMEOUT))
        for leftover in path.parent.glob(".writing-*"):
            with suppress(OSError):
                if time.time() - leftover.stat().st_mtime > _ABANDONED:
                    leftover.unlink()
        yield


def publish(source: Path, path: Path) -> None:
    """Readers see the old file or the whole new one. It tries again, since network file systems fail in passing."""
    for pause in (0.1, 0.5, 2.0, None):
        private = _private_name(path)
        try:
            shutil.copy(source, private)
            with private.open("rb") as file:
                os.fsync(file.fileno())
            os.replace(private, path)
            return
        except OSError as error:
            with suppress(OSError):
                private.unlink()
            if pause is None:
                raise ExtensionError(f"{path} cannot be written ({error.strerror})") from error
            time.sleep(pause)


def write_log(name: str, text: str) -> Path | None:
    """Keeps the last failure's log in the cache, or failing that in the temporary folder."""
    with suppress(OSError):
        path = folder(name) / "failure.log"
        path.parent.mkdir(parents=True, exist_ok=True)
        private = _private_name(path)
        private.write_text(text, encoding="utf-8")
        return private.replace(path)
    with suppress(OSError):
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix=f"{name}-", suffix=".log", delete=False) as file:
            file.write(text)
        return Path(file.name)
    return None
