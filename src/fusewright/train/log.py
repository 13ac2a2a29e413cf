"""A run's figures: a line of JSON for each step, and the plot of them."""

import json
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from fusewright.runtime.durable import write_file

_BEYOND_DOUBT = 5
"""Times the first loss. Then even a held-out loss that fell, perhaps on a few tokens, does not clear the run."""
_WORSE, _FAR_WORSE = 1.05, 1.5
"""The second is for training losses, which are of other rows in each step."""


@dataclass
class Entry:
    step: int
    loss: float | None = None
    """Of this step's rows, before its update. Step 0 has only a held-out loss."""
    held_out_loss: float | None = None
    learning_rate: float | None = None
    tokens_per_second: float | None = None
    peak_memory_bytes: int | None = None

    def line(self) -> str:
        return json.dumps(asdict(self)) + "\n"


def read_log(path: Path) -> list[Entry]:
    """Up to the line that a kill cut short."""
    entries = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        try:
            entries.append(Entry(**json.loads(line)))
        except (ValueError, TypeError):
            break
    return entries


def rising_loss_notice(entries: list[Entry]) -> str | None:
    """What is wrong with a finished run, if its losses rose."""
    losses = [entry.loss for entry in entries if entry.loss]
    held_out = [entry.held_out_loss for entry in entries if entry.held_out_loss]
    if not losses:
        return None
    last, is_worse = fmean(losses[-min(10, 1 + len(losses) // 4) :]), held_out and held_out[-1] > _WORSE * held_out[0]
    if last > losses[0] * (1 if is_worse else _BEYOND_DOUBT if held_out else _FAR_WORSE):
        return f"The run has diverged: its loss rose from {losses[0]:.2f} to {last:.2f}. Try a lower --learning-rate."
    if is_worse:
        return (
            f"The held-out loss rose from {held_out[0]:.2f} to {held_out[-1]:.2f} while the training loss fell. "
            "Try fewer steps, or more data."
        )
    return None


def rewind_log(path: Path, step: int) -> None:
    """Forgets the steps after the checkpoint, which will be taken again."""
    kept = "".join(entry.line() for entry in read_log(path) if step and entry.step <= step)
    write_file(path, lambda draft: draft.write_text(kept, encoding="utf-8"))


def append_log(path: Path, entries: list[Entry]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(entry.line() for entry in entries)


def plot_log(log: Path, path: Path, title: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    entries = read_log(log)
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    training = [(entry.step, entry.loss) for entry in entries if entry.loss is not None]
    held_out = [(entry.step, entry.held_out_loss) for entry in entries if entry.held_out_loss is not None]
    if training:
        axes.plot(*zip(*training, strict=True), color="#d55e00", linewidth=1, label="training")
    if held_out:
        axes.plot(*zip(*held_out, strict=True), "o-", color="#0072b2", markersize=4, label="held out")
    axes.set(xlabel="step", ylabel="loss (nats a token)")
    axes.set_title(title.encode(errors="backslashreplace").decode(), parse_math=False)  # a name need not be UTF-8
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        write_file(path, lambda draft: figure.savefig(draft, dpi=110))
