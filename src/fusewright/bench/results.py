"""The results file.

It is JSON in format 1, with `format`, `environment`, `limits` and `rows`. A row has `op`, `case`, `bound` (the kind of
table) and each contestant's `results`: `wall_ms` and `peak_mib`, or `failed`. Ops add `backend`, `limit_ms`, `errors`
and `kernel_ms`; steps add `losses`. Other times are named by their unit, as `turns_ms` and `first_step_s` are. The
scripts in `benchmarks/` write their own keys in place of `limits` and `rows`.
"""

import json
from pathlib import Path
from typing import Any

from fusewright.runtime.durable import write_file

FORMAT = 1


def save(path: Path, results: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, **results}, indent=1) + "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, lambda draft: draft.write_text(text, encoding="utf-8"))


def load(path: Path) -> dict[str, Any]:
    try:
        results = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    found = results.get("format") if isinstance(results, dict) else None
    if found != FORMAT:
        raise ValueError(f"{path} has results format {found!r}; this fusewright reads format {FORMAT}")
    return dict(results)


def headline(row: dict[str, Any], contestant: str) -> float | None:
    """The figure a row is judged by: host µs for a tiny op, kernel ms for a memory-bound one on a GPU, else wall ms."""
    result = row["results"].get(contestant, {})
    preferred = {"host": "host_us", "memory": "kernel_ms", "int8_memory": "kernel_ms"}.get(row["bound"], "wall_ms")
    return result.get(preferred) or result.get("wall_ms")  # type: ignore[no-any-return]
