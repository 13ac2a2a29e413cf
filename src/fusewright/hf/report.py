"""What `patch` did."""

import re
from collections import defaultdict
from dataclasses import dataclass


def without_numbers(path: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)


def module_table(entries_by_status: dict[str, dict[str, str]]) -> str:
    """The layers of a stack share a row, where their text is the same."""
    groups: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for status, entries in entries_by_status.items():
        for path, text in entries.items():
            groups[status, without_numbers(path), text].append(path)
    rows = [("status", "module", "count", "what, or why not")]
    for (status, pattern, text), paths in groups.items():
        rows.append((status, (pattern if len(paths) > 1 else paths[0]) or "(the model)", str(len(paths)), text))
    first, second = max(map(len, entries_by_status)), max(len(row[1]) for row in rows)
    return "\n".join(f"{status:<{first}}  {path:<{second}}  {count:>5}  {text}" for status, path, count, text in rows)


@dataclass(frozen=True, repr=False)
class PatchReport:
    """Prints as a table, with the layers of a stack on one row.

    A module with nothing to fuse, such as an ungated MLP, is in neither dict. Where only one of an attention module's
    rotation and attention is fused, its entry in `patched` says why.
    """

    patched: dict[str, str]
    """Module path: the fused op that now runs there."""
    skipped: dict[str, str]
    """Module path: why a module that looks fusable was left as it is."""

    def table(self) -> str:
        return module_table({"patched": self.patched, "skipped": self.skipped})

    def __repr__(self) -> str:
        summary = f"fusewright patched {len(self.patched)} modules and skipped {len(self.skipped)}"
        return f"{summary}\n{self.table()}" if self.patched or self.skipped else summary
