"""`fusewright train`."""

import signal
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer

from fusewright.cli import models
from fusewright.cli.common import DeviceOption, choose_device, make_console
from fusewright.models.presets import PRESETS
from fusewright.ops.fp8.choice import device_lacks
from fusewright.runtime.device import default_device, visible_devices
from fusewright.runtime.signals import Terminated, handling, stop
from fusewright.train.four_bit import check_installed, check_trainable
from fusewright.train.ranks import joined, local_rank
from fusewright.train.recipe import Recipe


def _option(panel: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **limits)


def _device_of_rank(name: str | None) -> torch.device:
    if (rank := local_rank()) is None:
        return choose_device(name)
    kind = name or default_device().type
    if ":" in kind:
        raise typer.BadParameter("under torchrun each rank takes its own; leave out the index", param_hint="--device")
    count = sum(device.type == kind for device in visible_devices())
    if kind != "cpu" and 0 < count <= rank:
        raise ValueError(f"this node has {count} of {kind}, and more ranks; lower torchrun's --nproc-per-node")
    return choose_device(kind if kind == "cpu" else f"{kind}:{rank}")


def train(
    data: models.DataOption,
    out: Annotated[Path, typer.Option(help="A new folder, for the model, log and checkpoints.", show_default=False)],
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out, if there is one.")] = False,
    preset: Annotated[str | None, _option("Model", f"Pretrain a new model: {', '.join(PRESETS)}.")] = None,
    experts: Annotated[bool, _option("Model", "Make the preset a mixture of experts.", "--experts")] = False,
    model: Annotated[str | None, _option("Model", "Fine-tune a causal language model: a folder or a hub name.")] = None,
    lora: Annotated[bool, _option("Model", "Train adapters in place of the weights.", "--lora")] = False,
    lora_rank: Annotated[int | None, _option("Model", "By default 16.", min=1)] = None,
    four_bit: Annotated[bool, _option("Model", "With --lora, hold the frozen weights in 4 bits.", "--4bit")] = False,
    precision: Annotated[
        Literal["bf16", "fp8"], _option("Model", "fp8 is faster for a wide model, from sm_89. By default bf16.")
    ] = "bf16",
    tokenizer: Annotated[
        str | None, _option("Model", "A folder, a hub name or 'bytes'. By default the preset's or the model's.")
    ] = None,
    sft: Annotated[bool, _option("Data", "Read conversations, and train on the answers only.", "--sft")] = False,
    column: Annotated[
        str | None, _option("Data", "The text's column, or with --sft several: a,b,answer. By default they are found.")
    ] = None,
    held_out: Annotated[float | None, _option("Data", "The share of --data to evaluate on. By default 0.01.")] = None,
    eval_data: Annotated[Path | None, _option("Data", "A file to evaluate on instead.")] = None,
    data_cache: Annotated[
        Path | None, _option("Data", "A folder that keeps the tokens for other runs. By default they last one run.")
    ] = None,
    steps: Annotated[int | None, _option("Schedule", "Optimizer steps. By default one epoch.", min=1)] = None,
    epochs: Annotated[float | None, _option("Schedule", "Passes over the data, in place of --steps.")] = None,
    tokens: Annotated[int | None, _option("Schedule", "Tokens a row. By default the preset's, or 1024.", min=2)] = None,
    batch: Annotated[
        int | None, _option("Schedule", "Rows a step, over all ranks. By default the preset's, or 8.", min=1)
    ] = None,
    learning_rate: Annotated[
        float | None, _option("Schedule", "At its peak. By default the preset's, or 2e-5, or 2e-4 with --lora.")
    ] = None,
    seed: Annotated[int, _option("Schedule", "For new weights, row order and dropout.", min=0, max=2**32 - 1)] = 0,
    eval_every: Annotated[int | None, _option("Schedule", "In steps. By default ten times a run.", min=1)] = None,
    save_every: Annotated[int | None, _option("Schedule", "In steps. By default every five minutes.", min=1)] = None,
    accumulate: Annotated[int, _option("Memory", "Take each step's rows in this many passes.", min=1)] = 1,
    gradient_checkpointing: Annotated[
        bool, _option("Memory", "Recompute each layer in the backward pass.", "--gradient-checkpointing")
    ] = False,
    offload: Annotated[bool, _option("Memory", "Also keep each layer's input in host memory.", "--offload")] = False,
    fsdp: Annotated[bool, _option("Memory", "Under torchrun, shard with FSDP2 in place of DDP.", "--fsdp")] = False,
    split_rows: Annotated[int, _option("Memory", "Under torchrun, split each row over this many ranks.", min=1)] = 1,
    device: DeviceOption = None,
) -> None:
    """Pretrain a preset, or fine-tune a Hugging Face model. It runs under torchrun too."""
    recipe = Recipe(**{name: value for name, value in locals().items() if name != "device"})
    chosen, console = _device_of_rank(device), make_console()
    for path in (data, eval_data):
        if path and not path.exists():
            raise FileNotFoundError(f"{path} does not exist; pass a data file")
    if precision == "fp8" and (reason := device_lacks(chosen)):
        raise ValueError(f"{reason}; leave out --precision fp8")
    if four_bit:
        check_installed()
    if model:
        check_trainable(model, models.stored_config(model), four_bit)
    models.prepare_transformers()
    from fusewright.train.display import Display
    from fusewright.train.run import Run

    with joined(chosen) as ranks:
        console.quiet = not ranks.first
        run = Run(recipe, ranks, Display(console))
        try:
            with handling(stop, signal.SIGTERM):
                run.complete(models.load_tokenizer, partial(models.load_stock, model or ""))
        except KeyboardInterrupt as cause:
            console.print(run.farewell())
            raise typer.Exit(128 + (signal.SIGTERM if isinstance(cause, Terminated) else signal.SIGINT)) from None
