"""What `demo` and `bench --model` show."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import typer
from rich.progress import Progress

from fusewright.bench import own
from fusewright.cli.common import make_console, table
from fusewright.quant.perplexity import Window
from fusewright.runtime.device import device_facts

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def show_race(model: "PreTrainedModel", records: Sequence[Window], steps: int, rows: int) -> None:
    """Ends with the verdict, and with a status of 1 if the losses differ."""
    console, batches = make_console(), own.padded_batches(records, steps, rows, model.device)
    console.print(
        f"LoRA with gradient checkpointing: {steps} steps of {rows} padded records, on "
        f"{device_facts(model.device).name} in {str(model.dtype).removeprefix('torch.')}"
    )
    with Progress(console=console, transient=True) as progress:
        tasks = {name: progress.add_task(name, total=steps) for name in ("stock", "patched")}
        found = own.race(model, batches, lambda name: progress.advance(tasks[name]))
    runs = found.stock, found.patched
    lines = [
        ["loss on the first batch, before", *(f"{run.losses[0]:.4f}" for run in runs)],
        ["and after", *(f"{run.losses[-1]:.4f}" for run in runs)],
        ["ms a step", *(f"{1000 * run.step_seconds:,.0f}" for run in runs)],
        ["MiB above the weights", *(f"{run.peak_bytes / 2**20:,.0f}" if run.peak_bytes else "?" for run in runs)],
    ]
    console.print(table(None, ("", "stock", "patched"), lines, numbers=True))
    console.print(found.verdict(), soft_wrap=True)
    if not found.agrees:
        raise typer.Exit(1)
