"""`fusewright quantize`."""

import gc
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.progress import Progress, TaskID

from fusewright.cli import models
from fusewright.cli.common import DeviceOption, choose_device, make_console
from fusewright.cli.perplexity import measured
from fusewright.cli.sample import Sample
from fusewright.quant.api import quantize as convert
from fusewright.quant.checkpoint.destination import check_destination, claimed
from fusewright.quant.checkpoint.save import check_float_model, check_folder
from fusewright.quant.checkpoint.shards import is_utf_8
from fusewright.quant.perplexity import Window
from fusewright.quant.scheme import Name
from fusewright.train.adapter_folder import adapter_folder
from fusewright.train.stored_model import stored_config, stored_dtype

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LEAST_TOKENS = 32


def _alpha(text: str) -> float | Literal["auto"] | None:
    try:
        if text.lower() in ("auto", "none"):
            return "auto" if text.lower() == "auto" else None
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise typer.BadParameter(f"{text} is not a number from 0 to 1, auto or none", param_hint="--alpha")


def _split(
    sample: Sample, tokenizer: "PreTrainedTokenizerBase", calibrating: int, scoring: int, length: int
) -> tuple[list[Window], list[Window]]:
    """The windows that calibrate, and the ones after them. Of a short file, up to a quarter is held out."""
    windows = sample.windows(tokenizer, calibrating + scoring, length)
    if scoring and sample.sft and len(windows) < 2:
        raise ValueError(f"{sample.path} holds one usable record, too few to calibrate on and score; pass more")
    if scoring and not sample.sft and len(windows) < min(4, calibrating + scoring):
        if (total := sum(window.ids.numel() for window in windows)) < _LEAST_TOKENS:
            raise ValueError(
                f"{sample.path} holds {total} tokens, too few to calibrate on and score; pass a longer text"
            )
        windows = sample.windows(tokenizer, 4, max(total // 4, 2))
    kept = min(calibrating, len(windows) - min(scoring, max(len(windows) // 4, 1)))
    return windows[:kept], windows[kept : kept + scoring]


def quantize(
    model: models.ModelArgument,
    data: models.DataOption,
    out: Annotated[Path, typer.Option(help="The folder for the checkpoint.", show_default=False)],
    column: models.ColumnOption = None,
    sft: models.SftOption = False,
    scheme: Annotated[Name, typer.Option(help="Int8 or FP8 weights and activations, or 4-bit weights.")] = "w8a8",
    compensate: Annotated[
        bool | None, typer.Option(help="Make up for rounding errors, as GPTQ does. By default for 4 bits.")
    ] = None,
    alpha: Annotated[str, typer.Option(help="How far to smooth: from 0 to 1, auto or none.")] = "auto",
    level: Annotated[
        Literal["O1", "O2", "O3"] | None,
        typer.Option(help="Per-tensor weights, with per-token, per-tensor or static activations."),
    ] = None,
    per_channel: Annotated[
        bool | None,
        typer.Option("--per-channel/--per-tensor", help="The weights' scales. By default per-channel without --level."),
    ] = None,
    ignore: Annotated[list[str] | None, typer.Option(help="A module to keep float, such as down_proj.")] = None,
    windows: Annotated[
        int | None, typer.Option(min=1, help="Windows to calibrate on. By default 32 on a CPU, else 512.")
    ] = None,
    tokens: models.TokensOption = None,
    eval_data: Annotated[
        Path | None, typer.Option(help="The text for perplexity. By default, what follows the calibration windows.")
    ] = None,
    eval_windows: Annotated[int, typer.Option(min=0, help="Windows for perplexity. 0 skips it.")] = 16,
    int8_experts: Annotated[
        bool,
        typer.Option(
            "--int8-experts",
            help="Store a mixture's experts quantised, in any scheme, as vLLM expects. Without it they are stored as "
            "floats. Stock transformers cannot load them in w8a8.",
        ),
    ] = False,
    dtype: models.DtypeOption = None,
    device: DeviceOption = None,
) -> None:
    """Quantise a model, save it, and show the cost in perplexity.

    It first checks that the save can succeed, and that no other quantize uses --out. It reads MODEL and --data as
    perplexity does, and holds out at most a quarter of a short file. The result has the checkpoint's dtype.
    """
    console, chosen, smoothing = make_console(), choose_device(device), _alpha(alpha)
    if scheme != "w8a8" and (level or per_channel is not None):
        raise ValueError(f"--level, --per-channel and --per-tensor are for --scheme w8a8; leave them out for {scheme}")
    if not is_utf_8(str(out)):
        raise ValueError(f"--out {str(out)!r} is not UTF-8, so no tokenizer can be saved there; choose another name")
    with claimed(out := out.expanduser()):
        check_destination(out)
        sample = Sample(data, column, sft)
        held_out = Sample(eval_data, column, sft) if eval_data else None
        adapter = adapter_folder(model)
        source, config = (adapter.base, models.base_config(adapter)) if adapter else (model, stored_config(model))
        if models.is_quantized(config):
            raise ValueError(f"{model} is quantised already; start from its float checkpoint")
        check_folder(out, tokenizer := models.load_tokenizer(model), source)
        console.print(f"Loading {model}")
        loaded = models.load_model(model, chosen, dtype, whole=True)
        saved_dtype = (None if dtype else stored_dtype(config)) or loaded.dtype
        check_float_model(loaded, out, saved_dtype, int8_experts, 4 if scheme == "w4a16" else 8)
        length, count = models.window_length(loaded, tokens), windows or (32 if chosen.type == "cpu" else 512)
        batches, scored = _split(sample, tokenizer, count, 0 if held_out else eval_windows, length)
        if held_out and eval_windows:
            scored = held_out.windows(tokenizer, eval_windows, length)
        for line in sample.notes() + (held_out.notes() if held_out else []):
            console.print(line, soft_wrap=True)
        console.print(f"Calibrating on {sample.describe(batches, scoring=False)}")

        with Progress(console=console) as progress:
            before = measured(progress, "Scoring the float model", loaded, scored) if scored else None
            tasks: dict[str, TaskID] = {}

            def show(stage: str, done: int, total: int) -> None:
                if stage not in tasks:
                    tasks[stage] = progress.add_task(stage, total=total)
                progress.update(tasks[stage], completed=done)

            report = convert(
                loaded,
                [window.ids for window in batches],
                scheme=scheme,
                compensate=compensate,
                alpha=smoothing,
                level=level,
                per_channel=per_channel,
                ignore=ignore or (),
                progress=show,
            )
            show("Saving", 0, 1)
            if saved_dtype is not loaded.dtype:
                loaded.to(saved_dtype)
            with warnings.catch_warnings(record=True) as caveats:
                warnings.filterwarnings("always", "vLLM")
                loaded.save_pretrained(out, tokenizer=tokenizer, processor_from=source, int8_experts=int8_experts)
            show("Saving", 1, 1)
            del loaded
            gc.collect()
            if before is not None:
                loaded = models.load_model(str(out), chosen, dtype)
                models.advise_build(console, loaded)
                after = measured(progress, "Scoring the saved model", loaded, scored)

    console.print(f"\n{report!r}\n", soft_wrap=True)
    if before is not None:
        console.print(
            f"Perplexity {before:.3f} in float and {after:.3f} in {report.kind} ({after / before - 1:+.2%}), "
            f"on {(held_out or sample).describe(scored)}"
        )
    console.print(f"Wrote {out}")
    for caveat in caveats:
        console.print(str(caveat.message), soft_wrap=True)
