"""The folder of binaries built on demand: `<cache>/extensions/<name>/<fingerprint>-<key>.so`.

The fingerprint covers the sources, their headers and the flags. The key adds the compiler, its flags from the
environment, nvcc's version, the ABI, the platform and the architectures.
"""

import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from fusewright.extensions.binary import Manifest
from fusewright.runtime import durable, settings
from fusewright.runtime.errors import ExtensionError

LOCK_TIMEOUT = 900.0
"""Seconds to wait for another process's build."""
_ABANDONED = 3600.0
"""Seconds after which a draft is taken to be a killed writer's."""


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


def _own_draft(path: Path) -> Path:
    """Writers may go on without the lock, so they cannot share the one draft that `durable.write_file` uses."""
    return durable.draft_of(path.with_name(uuid.uuid4().hex))


def _write(path: Path, write: Callable[[Path], object]) -> None:
    draft = _own_draft(path)
    try:
        write(draft)
        durable.flush(draft)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def reserved(path: Path) -> Iterator[None]:
    """Lets one process at a time build `path`. The operating system drops the lock when its holder dies.

    The lock only saves work, since publishing is atomic. So a holder that hangs, or a file system that has no locks,
    means building without it.
    """
    from filelock import FileLock, Timeout

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        probe = _own_draft(path)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise ExtensionError(
            f"the cache {path.parent} cannot be written ({error.strerror}); set FUSEWRIGHT_CACHE to a folder that can"
        ) from error
    with ExitStack() as held:
        with suppress(Timeout, NotImplementedError, OSError):
            held.enter_context(FileLock(path.with_suffix(".lock"), timeout=LOCK_TIMEOUT))
        for leftover in path.parent.glob(durable.draft_of(Path("*")).name):
            with suppress(OSError):
                if time.time() - leftover.stat().st_mtime > _ABANDONED:
                    leftover.unlink()
        yield


def publish(source: Path, path: Path) -> None:
    """Readers see the old file or the whole new one. It tries again, since network file systems fail in passing."""
    for pause in (0.1, 0.5, 2.0, None):
        try:
            return _write(path, partial(shutil.copy, source))
        except OSError as error:
            if pause is None:
                raise ExtensionError(f"{path} cannot be written ({error.strerror})") from error
            time.sleep(pause)


def write_log(name: str, text: str) -> Path | None:
    """Keeps the last failure's log in the cache, or failing that in the temporary folder."""
    with suppress(OSError):
        path = folder(name) / "failure.log"
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(path, lambda draft: draft.write_text(text, encoding="utf-8"))
        return path
    with suppress(OSError):
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix=f"{name}-", suffix=".log", delete=False) as file:
            file.write(text)
        return Path(file.name)
    return None
