"""`fusewright bench`."""

import datetime
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from fusewright.bench import (
    attention,
    delta,
    everyday,
    inference,
    long_rows,
    ops,
    results,
    serving,
    timing,
    training,
    workloads,
)
from fusewright.bench.peers import installed_peers
from fusewright.bench.tables import tables
from fusewright.cli import models
from fusewright.cli.common import DeviceOption, choose_device, make_console, option, require_package, table
from fusewright.cli.race import show_race
from fusewright.cli.sample import Sample
from fusewright.extensions import Extension
from fusewright.ops.attention import extensions as attention_extensions
from fusewright.ops.block import extensions as glu
from fusewright.ops.cases import CASES, HYBRID, MULTIMODAL, POST_TRAINING, convolution, int8, kda
from fusewright.ops.int8 import extensions as int8_extensions
from fusewright.ops.int8.attention import cases as int8_attention
from fusewright.ops.kda import extensions as kda_extensions
from fusewright.runtime.device import device_facts, is_hopper
from fusewright.testing.environment import versions
from fusewright.train.adapter_folder import adapter_folder
from fusewright.train.four_bit import check_trainable, loading_options
from fusewright.train.loop import MIN_STEPS
from fusewright.train.shapes import training_dtype
from fusewright.train.stored_model import stored_config

_OPS = list(dict.fromkeys(case.op for case in CASES if case.use != "test"))
_MODELS = (
    "everyday",
    "everyday-trl",
    "train",
    "train-experts",
    "attention-kernels",
    "attention-steps",
    "fp8",
    "long",
    "serve",
)
_OWN = "Your own model"
_FAMILIES = {
    "alignment": POST_TRAINING,
    "multimodal": MULTIMODAL,
    "int8": [*int8.CASES, *int8_attention.CASES],
    "kda": [*kda.CASES, *convolution.CASES],
    "hybrid": HYBRID,
}


def _check_names(names: list[str], known: list[str], hint: str) -> None:
    if unknown := [name for name in names if name not in known]:
        raise typer.BadParameter(f"{unknown[0]} is not one of {', '.join(known)}", param_hint=hint)


def _extensions_for(op: str, device: torch.device) -> list[Extension | None]:
    if op in ("int8_linear", "serve"):
        return [int8_extensions.BY_DEVICE.get(device.type)]
    serve = {
        kda_extensions.CUDA: op.startswith("chunk_"),
        glu.CUDA: op in ("gated_mlp", "train"),
        attention_extensions.CUDA: op in ("attention", "train"),
    }
    return [extension for extension, does in serve.items() if does and is_hopper(device)]


def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OP... | GROUP...]",
            help=f"By default every op: {', '.join(_OPS)}. The groups are {', '.join([*_FAMILIES, *_MODELS])}.",
        ),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(
            help="Rivals, with commas: pytorch, compile, liger, unsloth, torchao, cce, fla, trl. "
            "By default all that are here."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder for the JSON file and the plot. By default bench-results.")
    ] = None,
    device: DeviceOption = None,
    model: Annotated[str | None, option(_OWN, "Race this model's LoRA steps, stock against patched.")] = None,
    data: Annotated[Path | None, option(_OWN, "Its records, as train reads them.")] = None,
    column: Annotated[str | None, option(_OWN, "The text's column. By default it is found.")] = None,
    sft: Annotated[bool, option(_OWN, "Read conversations, and train on the answers only.", "--sft")] = False,
    four_bit: Annotated[bool, option(_OWN, "Race QLoRA, with bitsandbytes' 4 bits.", "--4bit")] = False,
    steps: Annotated[int, option(_OWN, "For each contestant. By default 20.", min=MIN_STEPS)] = 20,
    batch: Annotated[int, option(_OWN, "Records a step. By default 4.", min=1)] = 4,
    tokens: Annotated[int | None, option(_OWN, "Records are cut there. By default 512.", min=2)] = None,
) -> None:
    """Race your own model, stock against patched. Or check an op or a step, and race it against PyTorch and peers."""
    if not (model or data or four_bit):
        return _race_peers(names, against, out or Path("bench-results"), device)
    if names or against or out or not (model and data):
        raise typer.BadParameter("pass --model and --data together, with no OP, no --against and no --out")
    chosen, sample, tokenizer = choose_device(device), Sample(data, column, sft), models.load_tokenizer(model)
    loaded = _own_model(model, four_bit, chosen)
    return show_race(
        loaded, sample.records(tokenizer, steps * batch, models.window_length(loaded, tokens)), steps, batch
    )


def _own_model(name: str, four_bit: bool, device: torch.device) -> Any:
    adapter, dtype = adapter_folder(name), training_dtype(device)
    if four_bit and adapter:
        raise ValueError(f"an adapter cannot be merged into 4 bits; pass its base, {adapter.base}")
    if four_bit:
        require_package("bitsandbytes", "--4bit")
        check_trainable(name, four_bit)
        return models.load_stock(name, dtype, False, **loading_options(name, device, dtype))
    if models.is_quantized(stored_config(adapter.base if adapter else name)):
        raise ValueError(f"{name} is quantised; pass its float model, or --4bit if it has bitsandbytes' 4 bits")
    return models.load_model(name, device, str(dtype).removeprefix("torch."))


def _race_peers(names: list[str] | None, against: str | None, out: Path, device: str | None) -> None:
    from fusewright.bench.plot import plot

    console, chosen = make_console(), choose_device(device)
    available = ["pytorch", "compile", *installed_peers(chosen)]
    rivals = available if against is None else [name.strip() for name in against.split(",") if name.strip()]
    _check_names(names or [], [*_OPS, *_FAMILIES, *_MODELS], "OP")
    _check_names(rivals, available, "--against")
    out.mkdir(parents=True, exist_ok=True)
    stem = "-".join(dict.fromkeys(names)) if names else "ops"
    names, contestants, dtype = names or _OPS, ["fusewright", *rivals], training_dtype(chosen)
    use = "cpu" if chosen.type in ("cpu", "mps") else "gpu"

    environment = {"device": device_facts(chosen).name, "dtype": str(dtype), "date": str(datetime.date.today())}
    found: dict[str, Any] = {"environment": environment | versions(), "limits": {}, "rows": []}

    def keep(row: dict[str, Any]) -> None:
        found["rows"].append(row)
        results.save(out / f"{stem}.json", found)  # after each row, so that an interrupted run loses little

    with console.status("measuring the hardware's limits") as status:
        works = (workloads.CPU if use == "cpu" else workloads.GPU) * ("everyday" in names)
        works += workloads.GPU_TRL * (use == "gpu" and "everyday-trl" in names)
        works += workloads.GPU_ATTENTION * (use == "gpu" and "attention-steps" in names)
        works += workloads.GPU_FP8 * (device_facts(chosen).fp8 and "fp8" in names)
        long = [row.work for row in long_rows.ROWS if chosen.type == "cuda" and "long" in names]
        if absent := [name for work in works + long for name in everyday.missing(work)]:
            raise typer.BadParameter(f"its workloads need {absent[0]}; run `pip install {absent[0]}`", param_hint="OP")
        for row in everyday.race(works, contestants, chosen, status.update) if works else ():
            keep(row)
        for row in long_rows.race(chosen, status.update) if long else ():
            keep(row)
        for row in (
            attention.race(chosen, dtype, status.update) if use == "gpu" and "attention-kernels" in names else ()
        ):
            keep(row)
        steps = (training.CPU_ROWS if use == "cpu" else training.GPU_ROWS) if "train" in names else []
        if use == "gpu":
            steps = (
                steps + training.EXPERT_ROWS * ("train-experts" in names) + training.HYBRID_ROWS * ("hybrid" in names)
            )
        if steps:
            for row in training.race(steps, contestants, chosen, status.update):
                keep(row)
        ops_named = {*names, *(case.op for name in names for case in _FAMILIES.get(name, ()))}
        named = [case for case in CASES if case.op in ops_named]
        if (cases := [case for case in named if case.use == use]) or "serve" in names:
            found["limits"] = timing.measure_limits(chosen, dtype)
        if "serve" in names:
            shape = serving.CPU_ROW if use == "cpu" else serving.GPU_ROW
            for row in serving.race(shape, chosen, found["limits"], status.update):
                keep(row)
        for case in cases:
            status.update(str(case))
            kind = inference if case.inference else delta if case.tolerance and use == "gpu" else ops
            keep(kind.race(case, contestants, chosen, dtype, found["limits"]))

    if not found["rows"]:
        raise typer.BadParameter(f"{', '.join(names)} has no benchmark on {chosen}", param_hint="OP")
    console.print(f"{environment['device']}, {environment['dtype']}")
    if limits := found["limits"]:
        console.print(
            f"Limits: {limits['bytes_per_second'] / 1e9:.0f} GB/s, {limits['flops_per_second'] / 1e12:.3g} TFLOP/s"
        )
    for part in tables(found):
        console.print(table(part.title, part.header, part.rows, numbers=True))
    for row in found["rows"]:
        for name, result in row["results"].items():
            if "failed" in result:
                console.print(f"{name} failed on {row['op']} {row['case']}: {result['failed']}")
    for extension in dict.fromkeys(one for row in found["rows"] for one in _extensions_for(row["op"], chosen)):
        if extension and extension.is_available() and not extension.find():
            console.print(f"{extension.name} is not built, so it did not race; run `fusewright build`")
    plot(out / f"{stem}.png", found)
    console.print(f"Wrote {out / stem}.json and {out / stem}.png")
