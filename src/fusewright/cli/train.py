"""`fusewright train`."""

import signal
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer

from fusewright.cli import models
from fusewright.cli.common import DeviceOption, choose_device, make_console, option, require_package
from fusewright.cli.hub_data import as_file
from fusewright.cli.settings_file import overruled, read_settings
from fusewright.models.presets import PRESETS
from fusewright.ops.fp8.choice import device_lacks
from fusewright.runtime.device import default_device, visible_devices
from fusewright.runtime.signals import Terminated, handling, stop
from fusewright.train.adapter_folder import adapter_folder
from fusewright.train.four_bit import check_trainable
from fusewright.train.ranks import joined, local_rank
from fusewright.train.recipe import Optimizer, Recipe

_PRESET_DEFAULTS = " ".join(
    f"{name}: {preset.batch} rows of {preset.tokens} tokens, at a learning rate of {preset.learning_rate:g}."
    for name, preset in PRESETS.items()
)
_RIVALS = (
    ({"steps"}, {"epochs"}),
    ({"data"}, {"dataset", "subset", "split"}),
    ({"held_out"}, {"eval_data"}),
    ({"preset"}, {"model"}),
)
"""Flags that take one another's place."""
_SHAPING = {"lora_rank", "lora_alpha", "lora_dropout", "lora_targets"}
"""An adapter on the command line brings its own, in place of a settings file's."""
_SPELT_DEFAULTS = {"lora_targets": "all-linear", "report_to": "none"}
"""As PEFT and Trainer name them."""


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
    context: typer.Context,
    out: Annotated[
        Path,
        typer.Option(
            help="A new or empty folder, for the model, log and checkpoints. One that a live run is using is refused.",
            show_default=False,
        ),
    ],
    data: Annotated[
        Path | None, option("Data", "Plain text, JSON Lines, JSON, CSV or Parquet, as a file or a folder.")
    ] = None,
    dataset: Annotated[
        str | None,
        option(
            "Data",
            "A data set of the hub, in place of --data. It needs the datasets package, and room for a temporary copy.",
        ),
    ] = None,
    subset: Annotated[str | None, option("Data", "Of --dataset, if it has several.")] = None,
    split: Annotated[str | None, option("Data", "Of --dataset. By default train.")] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            help="A YAML file of lines such as `lora_rank: 8`, for any of these flags. The command line wins, so "
            "--steps there replaces `epochs` here. Paths start from the working folder.",
            callback=read_settings,
            is_eager=True,
        ),
    ] = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            help="Continue the run in --out, or start it if there is none. The ranks, --fsdp, --accumulate, --device "
            "and the place of the data or the folder may change; dropout draws other masks if rows are then divided "
            "differently. Other data, tokenizer, config, starting weights, length, batch, seed, --4bit, or setting of "
            "the optimizer or the adapters is refused by name. So is a damaged or missing checkpoint or result; "
            "damaged tokens are made again. A finished run gets the same checks and trains nothing; to train further, "
            "pass its folder as --model.",
        ),
    ] = False,
    preset: Annotated[str | None, option("Model", f"Pretrain a new model. {_PRESET_DEFAULTS}")] = None,
    experts: Annotated[
        bool,
        option("Model", "Make the preset a latent mixture of experts, with about as many parameters.", "--experts"),
    ] = False,
    model: Annotated[
        str | None,
        option(
            "Model",
            "Fine-tune a causal language model: a hub name, a folder such as an earlier run's, or a PEFT adapter's "
            "folder, whose training goes on with its own rank and targets, and in 4 bits only with --4bit. "
            "A model that sees later tokens is refused, "
            "and so is a quantised one, unless it has bitsandbytes' 4 bits. A vision-language model is trained on "
            "text alone, and keeps its tower and its processor's files.",
        ),
    ] = None,
    lora: Annotated[
        bool,
        option(
            "Model",
            "Train adapters in place of the weights, on the linear layers and a mixture's experts. It leaves out the "
            "head, Mamba's out_proj and dt_proj, and layers that text never reaches. The rows of the chat template's "
            "tokens are trained whole, in the embedding and the head.",
            "--lora",
        ),
    ] = False,
    lora_rank: Annotated[int | None, option("Model", "By default 16.", min=1)] = None,
    lora_alpha: Annotated[float | None, option("Model", "By default twice the rank.")] = None,
    lora_dropout: Annotated[float | None, option("Model", "By default none.")] = None,
    lora_targets: Annotated[
        str | None, option("Model", "Such as q_proj,v_proj. By default all that --lora names.")
    ] = None,
    adapter_only: Annotated[bool, option("Result", "With --lora, write no merged model.", "--adapter-only")] = False,
    save_float32: Annotated[
        bool,
        option(
            "Result",
            "Without --lora, save the weights unrounded. By default they get the base model's dtype, rounded up or "
            "down at random, since rounding to the nearest would drop the smaller updates.",
            "--save-float32",
        ),
    ] = False,
    report_to: Annotated[
        str | None, option("Result", "A reporter of Trainer's, such as tensorboard, which writes to runs/ in --out.")
    ] = None,
    four_bit: Annotated[
        bool,
        option(
            "Model",
            "With --lora, hold the frozen linear layers in 4 bits. A float checkpoint becomes NF4 with double "
            "quantisation as it is read, and the adapter is merged into its original weights. A 4-bit checkpoint "
            "keeps its format, and is dequantised for the merge. The merge maps the float model from disk and works a "
            "layer at a time on the CPU, so --out needs room for it twice. The embedding, the head, Mamba's x_proj, "
            "dt_proj and out_proj, and stacked experts stay float, so a mixture saves little memory. --fsdp is "
            "refused; under DDP each rank holds the 4-bit model.",
            "--4bit",
        ),
    ] = False,
    precision: Annotated[
        Literal["bf16", "fp8"],
        option("Model", "fp8 is faster for a wide model, from sm_89, and --resume may change it. By default bf16."),
    ] = "bf16",
    tokenizer: Annotated[
        str | None, option("Model", "A folder, a hub name or 'bytes'. By default the preset's or the model's.")
    ] = None,
    sft: Annotated[
        bool,
        option(
            "Data",
            "Write each record with the chat template, and train on the answers only. A tokenizer without a template "
            "gets a plain one. That is saved with the model, and the token that ends an answer becomes a stop token.",
            "--sft",
        ),
    ] = False,
    column: Annotated[
        str | None, option("Data", "The text's column, or with --sft several: a,b,answer. By default they are found.")
    ] = None,
    held_out: Annotated[
        float | None,
        option("Data", "The share of --data to evaluate on. By default 0.01. A short run takes a sample of it."),
    ] = None,
    eval_data: Annotated[Path | None, option("Data", "A file to evaluate on instead, all of it.")] = None,
    data_cache: Annotated[
        Path | None, option("Data", "A folder that keeps the tokens for other runs. By default they last one run.")
    ] = None,
    steps: Annotated[int | None, option("Schedule", "Optimizer steps. By default one epoch.", min=1)] = None,
    epochs: Annotated[float | None, option("Schedule", "Passes over the data, in place of --steps.")] = None,
    tokens: Annotated[
        int | None,
        option("Schedule", "Tokens a row, up to the model's positions. By default the preset's, or 1024.", min=2),
    ] = None,
    batch: Annotated[
        int | None,
        option(
            "Schedule",
            "Rows a step, over all ranks and passes: a multiple of the ranks times --accumulate, where ranks that "
            "share rows count as one. By default the preset's, or 8, shrunk to fit small data and rounded up to such "
            "a multiple.",
            min=1,
        ),
    ] = None,
    learning_rate: Annotated[
        float | None, option("Schedule", "At its peak. By default the preset's, or 2e-5, or 2e-4 with --lora.")
    ] = None,
    optimizer: Annotated[
        Optimizer,
        option(
            "Schedule",
            "By default adamw. The others are Trainer's. --fsdp takes adamw and sgd.",
        ),
    ] = "adamw",
    warmup: Annotated[
        float | None,
        option(
            "Schedule",
            "Steps, up to the run's length, or under 1 their share. By default 0.05, and at most 2,000 steps.",
        ),
    ] = None,
    weight_decay: Annotated[float | None, option("Schedule", "Of matrices. By default 0, or a preset's 0.1.")] = None,
    seed: Annotated[int, option("Schedule", "For new weights, row order and dropout.", min=0, max=2**32 - 1)] = 0,
    eval_every: Annotated[
        int | None,
        option("Schedule", "In steps. By default ten times a run. It also evaluates at the start and the end.", min=1),
    ] = None,
    save_every: Annotated[int | None, option("Schedule", "In steps. By default every five minutes.", min=1)] = None,
    accumulate: Annotated[
        int, option("Memory", "Take each step's rows in this many passes. The step stays the same size.", min=1)
    ] = 1,
    gradient_checkpointing: Annotated[
        bool, option("Memory", "Recompute each layer in the backward pass.", "--gradient-checkpointing")
    ] = False,
    offload: Annotated[bool, option("Memory", "Also keep each layer's input in host memory.", "--offload")] = False,
    fsdp: Annotated[
        bool,
        option(
            "Memory",
            "Under torchrun, shard with FSDP2 in place of DDP. Each rank holds and saves its share of the weights and "
            "of AdamW's state. The first writes the result from their files a tensor at a time, which takes the "
            "model's size again on disk.",
            "--fsdp",
        ),
    ] = False,
    split_rows: Annotated[int, option("Memory", "Under torchrun, split each row over this many ranks.", min=1)] = 1,
    device: DeviceOption = None,
) -> None:
    """Pretrain a preset, or fine-tune a Hugging Face model. It runs under torchrun too.

    AdamW has betas of 0.9 and 0.95, and gradients are clipped to a norm of 1. After the warm-up, the learning rate
    falls on a cosine to a tenth. Trained weights are float32. A GPU that has bfloat16 computes in it, and holds LoRA's
    frozen weights in it.

    Documents are packed only if a trial on a few tokens shows that the model keeps them apart, as Llama, GPT-2 and
    Qwen3-Next do. Otherwise, as with Mamba, LFM2 and BLOOM, each gets a row of its own. Neither packing nor padding
    changes the loss, a router's balancing term and length-dependent rotary scaling included. Where a layer runs as one
    fused block, the padding at a row's end is not computed.

    Progress is a bar on a terminal, and plain lines when piped. Tokens/s leaves out padding, the first step, evaluating
    and saving. A run whose loss has risen says so. One whose loss or weights are not finite stops, and keeps its last
    checkpoint. One that saved nothing and failed in its first two steps does not block the corrected command.

    Before the first step, it checks that the disk has room, that the tokenizer and the configs can be saved, and that
    no file of yours is in the result's way. If the result still cannot be written, the last step's weights are kept,
    and --resume writes it. A run removes only the files that it wrote.
    """
    flags: dict[str, Any] = locals() | dict.fromkeys(overruled(context, _RIVALS))
    data, dataset, subset, split, model = (flags[name] for name in ("data", "dataset", "subset", "split", "model"))
    if bool(data) == bool(dataset) or (data and (subset or split)):
        raise ValueError("pass either --data, or --dataset with any --subset and --split")
    if model and (adapter := adapter_folder(model)):
        flags |= {"model": adapter.base, "adapter": adapter, "lora": True}
        flags |= dict.fromkeys(overruled(context, [(_SHAPING, {"model"})]) & _SHAPING)
    flags |= {name: None for name, spelt in _SPELT_DEFAULTS.items() if flags[name] == spelt}
    recipe = Recipe(**{field.name: flags[field.name] for field in fields(Recipe) if field.name in flags})
    chosen = _device_of_rank(device)
    _check(recipe, chosen)
    with as_file(dataset, subset, split or "train") if dataset else nullcontext(recipe.data) as path:
        _run(replace(recipe, data=path), chosen)


def _check(recipe: Recipe, device: torch.device) -> None:
    """What can be known before anything is loaded."""
    for path in (recipe.data, recipe.eval_data):
        if path and not path.exists():
            raise FileNotFoundError(f"{path} does not exist; pass a data file, or a hub name as --dataset")
    if recipe.precision == "fp8" and (reason := device_lacks(device)):
        raise ValueError(f"{reason}; leave out --precision fp8")
    if recipe.four_bit or recipe.optimizer == "adamw_8bit":
        require_package("bitsandbytes", "--4bit" if recipe.four_bit else "--optimizer adamw_8bit")
    if recipe.model:
        check_trainable(recipe.model, recipe.four_bit)
    if recipe.report_to:
        from fusewright.train.trainer import check_reporter

        check_reporter(recipe.report_to)


def _run(recipe: Recipe, chosen: torch.device) -> None:
    console = make_console()
    models.prepare_transformers()
    from fusewright.train.display import Display
    from fusewright.train.run import Run

    with joined(chosen) as ranks:
        console.quiet = not ranks.first
        run = Run(recipe, ranks, Display(console))
        try:
            with handling(stop, signal.SIGTERM):
                run.complete(models.load_tokenizer, partial(models.load_stock, recipe.model or ""))
        except KeyboardInterrupt as cause:
            console.print(run.interruption_notice())
            raise typer.Exit(128 + (signal.SIGTERM if isinstance(cause, Terminated) else signal.SIGINT)) from None
