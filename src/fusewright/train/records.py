"""The JSON files that describe a run and its checkpoints."""

import json
from pathlib import Path
from typing import Any

from fusewright.quant.checkpoint.manifest import digest
from fusewright.quant.checkpoint.shards import read_json
from fusewright.runtime.durable import write_file

FORMAT = 2


def read_versioned(path: Path, **kinds: type) -> dict[str, Any]:
    """`kinds` are the fields that it must have."""
    verify(path)
    found = read_json(path)
    if (version := found.get("format")) not in range(1, FORMAT + 1):
        raise ValueError(
            f"{path} has format {version}, and this fusewright reads up to {FORMAT}; use the one that wrote it"
        )
    for name, kind in kinds.items():
        if not isinstance(found.get(name), kind):
            raise damaged(path, f"it has format {version}, but no {name}")
    return found


def write_versioned(path: Path, **fields: Any) -> None:
    text = json.dumps({"format": FORMAT, **fields}, indent=1) + "\n"
    write_file(path, lambda draft: draft.write_text(text, encoding="utf-8"))


def damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} is damaged: {cause}; restore it, or choose another --out")


def verify(path: Path, recorded: str | None = None) -> None:
    """Without a recorded checksum, the file need only be there."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; restore it, or choose another --out")
    if recorded is not None and digest(path) != recorded:
        raise damaged(path, "it has changed since it was written")
