"""A hash of what goes into a binary. It does not depend on where the files lie, so that a wheel can move."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from fusewright.runtime.errors import ExtensionError

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\r\n]+)[">]', re.MULTILINE)


def fingerprint(sources: Sequence[Path], include_dirs: Sequence[Path], options: object) -> str:
    """Covers the sources, and each header that they reach beside themselves or in `include_dirs`."""
    digest = hashlib.sha256(repr(options).encode())
    files, seen = list(sources), set(sources)
    for file in files:  # the list grows as headers are found
        try:
            text = file.read_bytes()
        except OSError as error:
            raise ExtensionError(f"the source {file} cannot be read ({error.strerror})") from error
        digest.update(f"{file.name} {len(text)} ".encode() + text)
        for name in _INCLUDE.findall(text):
            for folder in (file.parent, *include_dirs):
                header = (folder / name.decode(errors="replace")).resolve()
                if header not in seen and header.is_file():
                    seen.add(header)
                    files.append(header)
    return digest.hexdigest()[:16]
