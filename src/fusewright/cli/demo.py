"""`fusewright demo`."""

from typing import Annotated

import typer

from fusewright.cli.common import DeviceOption, choose_device, make_console
from fusewright.cli.race import show_race
from fusewright.quant.batches import longest_input
from fusewright.train.demo import DEFAULT_MODEL, load, records
from fusewright.train.loop import MIN_STEPS


def demo(
    model: Annotated[str, typer.Option(help="A causal language model: a hub name or a folder.")] = DEFAULT_MODEL,
    steps: Annotated[int | None, typer.Option(min=MIN_STEPS, help="By default 40 on a GPU, else 5.")] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Records a step. By default 8 on a GPU, else 4.")] = None,
    tokens: Annotated[
        int | None, typer.Option(min=2, help="In the longest record. By default 1024 on a GPU, else 128.")
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Fine-tune a small model on Python's manual for a few steps, stock and then patched, and compare."""
    console, chosen = make_console(), choose_device(device)
    defaults = (5, 4, 128) if chosen.type in ("cpu", "mps") else (40, 8, 1024)
    steps, batch, tokens = steps or defaults[0], batch or defaults[1], tokens or defaults[2]
    console.print(f"Loading {model}")
    stock, ids, notice = load(model, chosen)
    if notice:
        console.print(notice)
    show_race(stock, records(ids, steps * batch, min(tokens, longest_input(stock) or tokens)), steps, batch)
