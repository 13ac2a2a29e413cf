"""`fusewright demo`."""

import copy
from functools import partial
from typing import Annotated

import typer
from rich.progress import Progress

from fusewright.cli.common import DeviceOption, choose_device, make_console, table
from fusewright.hf.patch import patch
from fusewright.ops.cases import DENSE
from fusewright.runtime.device import device_facts
from fusewright.testing.backends import explain_ops
from fusewright.train.demo import DEFAULT_MODEL, load
from fusewright.train.loop import MIN_STEPS, train, windows


def demo(
    model: Annotated[str, typer.Option(help="A causal language model: a hub name or a folder.")] = DEFAULT_MODEL,
    steps: Annotated[int | None, typer.Option(min=MIN_STEPS, help="By default 20 on a GPU, else 6.")] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Windows a step. By default 8 on a GPU, else 2.")] = None,
    tokens: Annotated[
        int | None, typer.Option(min=2, help="Tokens a window. By default 1024 on a GPU, else 192.")
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Fine-tune a small model on Python's manual for a few steps, stock and then patched, and compare."""
    console, chosen = make_console(), choose_device(device)
    defaults = (6, 2, 192) if chosen.type in ("cpu", "mps") else (20, 8, 1024)
    steps, batch, tokens = steps or defaults[0], batch or defaults[1], tokens or defaults[2]
    console.print(f"Loading {model}")
    stock, ids, notice = load(model, chosen)
    if notice:
        console.print(notice)
    tokens = min(tokens, getattr(stock.config, "max_position_embeddings", None) or tokens)
    patched = copy.deepcopy(stock)
    console.print(repr(patch(patched)), soft_wrap=True)

    batches = windows(ids, steps, batch, tokens, chosen)
    console.print(f"\n{steps} steps of {batch}x{tokens} tokens on {device_facts(chosen).name}, {stock.dtype}")
    with Progress(console=console) as progress:
        runs = [
            train(subject, batches, 1e-4, partial(progress.advance, progress.add_task(name, total=steps)))
            for name, subject in (("stock", stock), ("patched", patched))
        ]

    highest = max((loss for run in runs for loss in run.losses if 0 < loss < 1e6), default=1.0)

    def bar(loss: float) -> str:
        return f"{loss:7.4f} " + "#" * (round(20 * loss / highest) if 0 < loss < 1e6 else 0)

    curves = [(str(step), *map(bar, pair)) for step, pair in enumerate(zip(*(r.losses for r in runs), strict=True), 1)]
    console.print(table(None, ("step", "stock loss", "patched loss"), curves))
    speeds = ["tokens/s", *(f"{batch * tokens / run.step_seconds:,.0f}" for run in runs)]
    peaks = ["peak MiB above weights and optimizer"]
    peaks += ["not reported" if run.peak_bytes is None else f"{run.peak_bytes / 2**20:,.0f}" for run in runs]
    console.print(table(None, ("", "stock", "patched"), [speeds, peaks], numbers=True))
    choices = explain_ops(chosen, stock.dtype, DENSE)
    console.print("Backends: " + ", ".join(f"{choice.op} {choice.backend}" for choice in choices))
