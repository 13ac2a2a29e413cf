"""`fusewright perplexity`."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import Progress

from fusewright.cli import models
from fusewright.cli.common import DeviceOption, choose_device, make_console
from fusewright.cli.sample import Sample
from fusewright.quant.perplexity import Window
from fusewright.quant.perplexity import perplexity as measure

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def measured(progress: Progress, label: str, model: "PreTrainedModel", windows: Sequence[Window]) -> float:
    return measure(model, windows, partial(progress.advance, progress.add_task(label, total=len(windows))))


def perplexity(
    model: models.ModelArgument,
    data: models.DataOption,
    column: models.ColumnOption = None,
    sft: models.SftOption = False,
    windows: Annotated[int, typer.Option(min=1, help="How many windows to score, from the file's start.")] = 16,
    tokens: models.TokensOption = None,
    dtype: models.DtypeOption = None,
    device: DeviceOption = None,
) -> None:
    """Measure how well a float or quantised model predicts a file's text. Lower is better.

    MODEL needs safetensors weights, and an adapter is merged into its base. The data is joined by blank lines, with
    conversations through the chat template, and cut from the start into windows. Each begins with the tokenizer's start
    token, if it adds one. With --sft, each record is one window. Vision-language models get text alone. On a CPU the
    default of float32 doubles a 16-bit model's memory.
    """
    console, chosen = make_console(stderr=True), choose_device(device)
    sample, tokenizer = Sample(data, column, sft), models.load_tokenizer(model)
    loaded = models.load_model(model, chosen, dtype)
    models.advise_build(console, loaded)
    scored = sample.windows(tokenizer, windows, models.window_length(loaded, tokens))
    for line in sample.notes():
        console.print(line, soft_wrap=True)
    with Progress(console=console, transient=True) as progress:
        found = measured(progress, "Scoring", loaded, scored)
    print(f"Perplexity {found:.3f} on {sample.describe(scored)}")
