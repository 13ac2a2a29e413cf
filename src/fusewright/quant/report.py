"""What `quantize` did."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from fusewright.hf.report import module_table, without_numbers


@dataclass(frozen=True, repr=False)
class QuantizeReport:
    """Prints as a table, with the layers of a stack on one row. Every key is a module's path."""

    scheme: str
    """In words."""
    quantized: tuple[str, ...]
    kept_float: dict[str, str]
    """Why each other linear layer stayed float."""
    smoothed: dict[str, float | Literal["fitted"]]
    """The alpha of each norm or projection that was scaled into the layers that read it, unless a fit beat them all."""
    unsmoothed: dict[str, str]
    """Why one was not."""
    rolled_back: dict[str, str]
    """Those whose smoothing changed the float model's output, and by how much."""
    fused: dict[str, str]
    """The fused step that now runs there."""
    float_bytes: int
    """Of the quantised layers, before."""
    int8_bytes: int
    """Of the same layers now, with their scales, in whichever scheme."""
    kind: str = "int8"

    def _alpha_ranges(self) -> dict[str, str]:
        stacks, alphas = defaultdict(list), {path: a for path, a in self.smoothed.items() if not isinstance(a, str)}
        for path, alpha in alphas.items():
            stacks[without_numbers(path)].append(alpha)
        ends = {path: sorted({min(found := stacks[without_numbers(path)]), max(found)}) for path in alphas}
        ranges = {path: "alpha " + " to ".join(f"{alpha:g}" for alpha in both) for path, both in ends.items()}
        return dict.fromkeys(self.smoothed, "a fitted scale for each channel") | ranges

    def table(self) -> str:
        return module_table(
            {
                self.kind: dict.fromkeys(self.quantized, ""),
                "float": self.kept_float,
                "smoothed": self._alpha_ranges(),
                "unsmoothed": self.unsmoothed,
                "rolled back": self.rolled_back,
                "fused": self.fused,
            }
        )

    def __repr__(self) -> str:
        return (
            f"fusewright quantised {len(self.quantized)} layers, from {self.float_bytes / 1e6:,.1f} MB "
            f"to {self.int8_bytes / 1e6:,.1f} MB: {self.scheme}\n{self.table()}"
        )
