"""Results as a bar chart."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fusewright.bench.results import headline
from fusewright.bench.tables import NAMES, contestants_of
from fusewright.runtime.durable import write_file

_COLOURS = {
    "fusewright": "#d55e00",
    "triton": "#e69f00",
    "float": "#e69f00",
    "bfloat16": "#e69f00",
    "kept": "#e69f00",
    "fp8": "#0072b2",
    "w4a16": "#009e73",
    "torchao": "#0072b2",
    "pytorch": "#999999",
    "compile": "#0072b2",
    "both": "#56b4e9",
    "liger": "#009e73",
    "unsloth": "#cc79a7",
    "cce": "#cc79a7",
    "fla": "#56b4e9",
    "trl": "#f0e442",
    "varlen": "#009e73",
    "flex": "#0072b2",
}


def plot(path: Path, results: dict[str, Any]) -> None:
    """Each contestant's speed, as a multiple of the fastest one's in that row."""
    rows = results["rows"]
    names = contestants_of(rows)
    figure = Figure(figsize=(9, 1.3 + len(rows) * (0.1 + 0.11 * len(names))), layout="constrained")
    axes = figure.subplots()
    thickness = 0.84 / len(names)
    for slot, name in enumerate(names):
        places, speeds = [], []
        for place, row in enumerate(rows):
            if time := headline(row, name):
                places.append(place - 0.42 + (slot + 0.5) * thickness)
                speeds.append(min(filter(None, (headline(row, other) for other in names))) / time)
        axes.barh(places, speeds, thickness, label=NAMES[name], color=_COLOURS[name])
    axes.set_yticks(range(len(rows)), [f"{row['op']} {row['case']}".removeprefix("train ") for row in rows], fontsize=8)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel("speed, as a share of the fastest (longer is better)")
    axes.set_title(results["environment"]["device"])
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    write_file(path, lambda temporary: figure.savefig(temporary, dpi=110))
