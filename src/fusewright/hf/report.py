"""What `patch` did."""

import re
from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class PatchReport:
    """Prints as a table, with the layers of a stack on one row."""

    patched: dict[str, str]
    """Module path: the fused op that now runs there."""
    skipped: dict[str, str]
    """Module path: why a module that looks fusable was left as it is."""

    def table(self) -> str:
        groups: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        for status, entries in (("patched", self.patched), ("skipped", self.skipped)):
            for path, text in entries.items():
                groups[status, re.sub(r"(?<![^.])\d+(?![^.])", "*", path), text].append(path)
        rows = [("status", "module", "count", "what, or why not")]
        for (status, pattern, text), paths in groups.items():
            rows.append((status, (pattern if len(paths) > 1 else paths[0]) or "(the model)", str(len(paths)), text))
        width = max(len(row[1]) for row in rows)
        return "\n".join(f"{status:<7}  {path:<{width}}  {count:>5}  {text}" for status, path, count, text in rows)

    def __repr__(self) -> str:
        summary = f"fusewright patched {len(self.patched)} modules and skipped {len(self.skipped)}"
        return f"{summary}\n{self.table()}" if self.patched or self.skipped else summary
