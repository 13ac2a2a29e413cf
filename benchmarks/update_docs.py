"""Rewrites the tables between `<!-- results: NAME -->` and `<!-- end -->` in the docs from benchmarks/results/.

With `--check` it changes nothing, and fails if a table is out of date.
"""

import re
import sys
import textwrap
from pathlib import Path

import backend_table

from fusewright.bench import results
from fusewright.bench.tables import tables
from fusewright.runtime.durable import write_file

ROOT = Path(__file__).parents[1]
PAGES = (
    ROOT / "README.md",
    *(ROOT / "docs" / f"{name}.md" for name in ("benchmarks", "backends", "fp8", "long-context")),
)


def load(name: str) -> dict:
    return results.load(ROOT / f"benchmarks/results/{name}.json")


def _int8_headline(gpu: list[dict], cpu: list[dict]) -> str:
    def span(rows: list[dict]) -> str:
        linear = [row for row in rows if row["op"] == "int8_linear"]
        ratios = [results.headline(row, "pytorch") / results.headline(row, "fusewright") for row in linear]
        return f"{min(ratios):.1f} to {max(ratios):.1f}"

    return (
        f"With the native kernels built, `int8_linear` is {span(gpu)} times as fast as bfloat16 on an H100, and\n"
        f"{span(cpu)} times as fast as float32 on a CPU, [at these shapes](docs/benchmarks.md#int8)."
    )


def _step_headline(rows: list[dict]) -> str:
    def span(tokens: str, peer: str, figure: str = "wall_ms") -> str:
        pairs = [row["results"] for row in rows if row["case"].endswith(tokens)]
        ratios = [pair[peer][figure] / pair["fusewright"][figure] for pair in pairs]
        ratios = ratios if figure == "wall_ms" else [1 / ratio for ratio in ratios]
        return " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (min(ratios), max(ratios))))

    return textwrap.fill(
        f"On full rows of 8×2048 tokens without checkpointing, on an H100, a patched step is "
        f"{span('8x2048', 'compile')} times as fast as under `torch.compile`, and "
        f"{span('8x2048', 'liger')} times as fast as under Liger, in {span('8x2048', 'liger', 'peak_mib')} of Liger's "
        "memory.",
        120,
    )


def _everyday_blocks() -> dict[str, str]:
    run, cpu = load("everyday"), load("everyday_cpu")
    used, table = run["environment"], tables(run)[0]
    setup = (
        f"{used['device']}, PyTorch {used['torch']}, transformers {used['transformers']}, Unsloth {used['unsloth']}, "
        f"Liger {used['liger-kernel']}."
    )
    names = ["case", "fusewright", "PyTorch", "Liger", "Unsloth", "over the best rival"]
    columns = [table.header.index(name) for name in names]
    rows = [[row[column] for column in columns] for row in table.rows if row[0].startswith("8B")]
    short = table._replace(title=f"One {used['device']}: ms a step / peak MiB", header=names, rows=rows)
    trl, steps, kernels, small = map(load, ("everyday-trl", "attention-steps", "attention-kernels", "train_short"))
    times = trl["rows"][0]["results"]
    gains = [line[-1] for line in tables(steps)[0].rows]
    return {
        "everyday": f"{setup} {table.markdown()}",
        "everyday_headline": short.markdown(),
        "everyday_trl": f"In TRL's `SFTTrainer` at its defaults, a step of the first row took "
        f"{times['fusewright']['wall_ms']:.0f} ms patched and {times['pytorch']['wall_ms']:.0f} ms stock.",
        "train_short": f"{small['environment']['device']}. {tables(small)[0].markdown()}",
        "attention_kernels": f"{kernels['environment']['device']}. {tables(kernels)[0].markdown()}",
        "attention_calls": tables(load("attention"))[0].markdown(),
        "attention_steps": tables(steps)[0]._replace(title="Whole steps: wall ms / peak MiB").markdown(),
        "attention_headline": f"With [our attention kernel](docs/benchmarks.md#attention), Gemma 3 trains {gains[0]} "
        f"as fast as under `torch.compile`, and\ngpt-oss {gains[1]} as fast as stock.",
        "everyday_cpu": f"{cpu['environment']['device']}, two cores, float32. {tables(cpu)[0].markdown()}",
    }


def _fp8_blocks() -> dict[str, str]:
    run, quality = load("fp8"), load("fp8_quality")
    used, table = run["environment"], tables(run)[0]
    gains = sorted(line[table.header.index("over bfloat16")] for line in table.rows[:3])
    losses = ["| Held-out loss | without FP8 | with it | change |", "| --- | --: | --: | --: |"]
    for title, curves in quality["curves"].items():
        for name in (name for name in curves if name.startswith("fp8")):
            found, stock = curves[name][-1][1], curves[name.replace("fp8", "bf16")][-1][1]
            losses.append(
                f"| {title}{name[3:].replace('-', ', seed ')} | {stock:.4f} | {found:.4f} | {found / stock - 1:+.2%} |"
            )
    scales = ["| One scale for each | loss | median gradient error | largest |", "| --- | --: | --: | --: |"]
    for name, found in quality["scales"].items():
        errors = f"{found['median']:.0%} | {found['largest']:.0%}" if found["largest"] else "– | –"
        scales.append(f"| {name if found['largest'] else f'(none: {name})'} | {found['loss']:.4f} | {errors} |")
    return {
        "fp8": f"{used['device']}, PyTorch {used['torch']}, torchao {used['torchao']}. {table.markdown()}",
        "fp8_headline": 'With [`precision="fp8"`](docs/fp8.md), Llamas of 1B to 8B train '
        f"{gains[0]} to {gains[-1]} as fast as our bfloat16, without `torch.compile`.",
        "fp8_quality": "\n".join(losses),
        "fp8_scales": "One pass of SmolLM2-135M-Instruct, outlier channels and all, over 2×512 of those tokens.\n\n"
        + "\n".join(scales),
    }


def _long_blocks() -> dict[str, str]:
    run = load("long")
    short, long, longest = (row["results"]["fusewright"] for row in run["rows"])
    table = tables(run)[0]._replace(title=f"{run['environment']['device']}. A step: wall ms / peak MiB")
    each = (long["peak_mib"] - short["peak_mib"]) / (run["rows"][1]["tokens"] - run["rows"][0]["tokens"])
    scaling = ["| GPUs | ranks a row | GB that a rank sends | at GB/s | times one GPU's tokens |", "| --: " * 5 + "|"]
    for count, ranks, rate in ((8, 8, 300), (64, 32, 40)):
        sent = run["rows"][0]["tokens"] / ranks * 2 * (32 + max(8, ranks)) * 128 * 2 * (1 - 1 / ranks) * 3 * 32 / 1e9
        gain = count / (1 + 1000 * sent / rate * ranks / short["wall_ms"])
        scaling.append(f"| {count} | {ranks} | {sent:.1f} | {rate} | {gain:.1f} |")
    return {
        "long": table.markdown(),
        "long_scaling": "\n".join(scaling),
        "long_headline": f"With [offloading](docs/long-context.md), a token of an 8B model takes {each:.2f} MiB of "
        f"the GPU, and QLoRA on a row of\n500,000 tokens peaks at {longest['peak_mib'] / 1024:.0f} GiB (measured on "
        "two of its layers).",
    }


def _profile() -> str:
    run = load("profile")
    steps = run["profiles"]
    lines = [f"{run['environment']['device']}. Kernel ms a step.", "", "| kernels | " + " | ".join(steps) + " |"]
    lines.append("| --- |" + " --: |" * len(steps))
    for kind in next(iter(steps.values())):
        lines.append(f"| {kind} | " + " | ".join(f"{times[kind]:.1f}" for times in steps.values()) + " |")
    return "\n".join(lines)


def _kda_blocks() -> dict[str, str]:
    run, seconds = load("kda"), load("first_call")["seconds"]
    found = {f"kda_{table.bound}": table.markdown() for table in tables(run)}

    def span(contestant: str, forward: bool) -> str:
        rows = [row for row in run["rows"] if row["op"] == "chunk_kda" and row["case"].endswith("forward") == forward]
        ratios = [results.headline(row, "fla") / results.headline(row, contestant) for row in rows]
        return f"{min(ratios):.1f} to {max(ratios):.1f}"

    found["kda_headline"] = textwrap.fill(
        f"With the native kernels built, `chunk_kda` trains {span('fusewright', False)} times as fast as Flash Linear "
        f"Attention's on an H100, and runs forward {span('fusewright', True)} times as fast "
        f"([shapes](docs/benchmarks.md#the-delta-rule)). Without them it trains {span('triton', False)} times as fast.",
        120,
        break_on_hyphens=False,
    )
    found["kda_setup"] = textwrap.fill(
        f"FLA is {run['environment']['fla-core']}, already tuned. With empty caches, our first forward and backward "
        f"call took {seconds['triton']:.0f} s on Triton, and {seconds['native']:.0f} s on the native backend, its "
        "build included.",
        120,
    )
    return found


def _perplexities(models: dict[str, dict[str, float]]) -> str:
    lines = ["| `quantize` with | " + " | ".join(name.rpartition("/")[2] for name in models) + " |"]
    lines.append("| --- |" + " --: |" * len(models))
    for label in next(iter(models.values())):
        cells = [f"{x[label]:.2f} ({x[label] / x['float'] - 1:+.1%})" for x in models.values()]
        if label == "float":
            label, cells = "(the float model)", [cell.split()[0] for cell in cells]
        lines.append(f"| {f'`{label}`' if '=' in label else label} | " + " | ".join(cells) + " |")
    return "\n".join(lines)


def _whole_model_blocks() -> dict[str, str]:
    quality, serve, gpu = load("quality"), load("serve_cpu"), load("serve")
    (smol,) = quality["schemes"].values()
    prefill, decode = ({name: found["wall_ms"] for name, found in row["results"].items()} for row in gpu["rows"])
    costs = [smol[label] / smol["float"] - 1 for label in ('scheme="w8a8"', 'scheme="w4a16"', "llm-compressor, W4A16")]
    headline = (
        f"On an H200, a model of Llama-3-8B's shape decodes {1000 / decode['w4a16']:.0f} tokens a second in 4 bits and "
        f"{1000 / decode['fusewright']:.0f} in int8, against {1000 / decode['float']:.0f} in bfloat16 under the same "
        f"CUDA graph. In int8 it prefills {prefill['pytorch'] / prefill['fusewright']:.1f} times as fast as the stock "
        f"one. SmolLM2-135M-Instruct's [perplexity](docs/benchmarks.md#quantised-models) rises by {costs[0]:.1%} in "
        f"int8, and by {costs[1]:.0%} in 4 bits, where llm-compressor's rises by {costs[2]:.0%}."
    )
    return {
        "quality": _perplexities(quality["perplexity"]),
        "schemes": _perplexities(quality["schemes"]),
        "quality_headline": textwrap.fill(headline, 120, break_on_hyphens=False),
        "serve": f"{gpu['environment']['device']}. {tables(gpu)[0].markdown()}",
        "serve_cpu": f"{serve['environment']['device']}, two cores, float32. " + tables(serve)[0].markdown(),
    }


def _whole_run_blocks() -> dict[str, str]:
    names = ("alignment", "multimodal", "train-experts", "hybrid")
    runs = {name: load(name) for name in names}
    found = {
        name.replace("-", "_"): "\n\n".join(table.markdown() for table in tables(run)) for name, run in runs.items()
    }

    def span(run: str, op: str, peer: str) -> str:
        rows = [row for row in runs[run]["rows"] if row["op"] == op and peer in row["results"]]
        ratios = [results.headline(row, peer) / results.headline(row, "fusewright") for row in rows]
        return " to ".join(dict.fromkeys(f"{ratio:.1f}" for ratio in (min(ratios), max(ratios))))

    found["others_headline"] = textwrap.fill(
        f"A Qwen3 mixture of experts [trains](docs/benchmarks.md#experts-and-multimodal-ops) "
        f"{span('train-experts', 'train', 'liger')} times as fast as under Liger. "
        f"[DPO](docs/benchmarks.md#alignment-and-distillation) is {span('alignment', 'linear_dpo', 'liger')} times as "
        f"fast as Liger's, and distillation {span('alignment', 'linear_jsd', 'liger')} times.",
        120,
        break_on_hyphens=False,
    )
    found["hybrid_headline"] = textwrap.fill(
        "A Kimi-style hybrid of 0.5 billion parameters [trains](docs/benchmarks.md#the-hybrid-model) "
        f"{span('hybrid', 'train', 'fla')} times as fast as on FLA's kernel and stock ops.",
        120,
        break_on_hyphens=False,
    )
    return found


def blocks() -> dict[str, str]:
    ops, train, int8, curve, cpu = map(load, ("ops", "train", "int8", "loss_curve", "train_cpu"))
    found = {table.bound: table.markdown() for run in (ops, train, int8) for table in tables(run)}
    rows = [
        {**row, "case": f"{row['case']}, {run['environment']['device']}"}
        for run in map(load, ("int8_cpu", "int8_avx2"))
        for row in run["rows"]
    ]
    found["int8_cpu"] = tables({"rows": rows})[0]._replace(title="Two cores, against float32: wall ms").markdown()
    attention = tables(load("int8_attention"))[0]
    found["int8_attention"] = attention._replace(title="An H200, against SDPA on a bfloat16 cache: wall ms").markdown()
    found |= (
        _everyday_blocks()
        | _fp8_blocks()
        | _long_blocks()
        | _kda_blocks()
        | _whole_model_blocks()
        | _whole_run_blocks()
    )
    found["profile"] = _profile()
    found["step_headline"] = _step_headline(train["rows"])
    found["int8_headline"] = _int8_headline(int8["rows"], rows)
    found["cpu"] = f"{cpu['environment']['device']}, two cores, float32. " + tables(cpu)[0].markdown()

    used, limits = ops["environment"], ops["limits"]
    found["setup"] = (
        f"{used['device']}, bfloat16. PyTorch {used['torch']}, Triton {used['triton']}, transformers "
        f"{used['transformers']}, Liger {used['liger-kernel']}, Cut Cross Entropy (CCE) {used['cut-cross-entropy']}. "
        f"Measured limits: {limits['bytes_per_second'] / 1e12:.2f} TB/s and "
        f"{limits['flops_per_second'] / 1e12:.0f} TFLOP/s."
    )
    first = train["rows"][0]
    found["cold"] = (
        f"The first patched step of {first['case']} took {first['results']['fusewright']['first_step_s']:.1f} s."
    )

    stock = curve["curves"]["stock"]
    lines = ["| run | step 1 | step 10 | step 50 | step 100 | largest gap to stock |", "| --- |" + " --: |" * 5]
    for name, losses in curve["curves"].items():
        figures = [
            *(losses[step - 1] for step in (1, 10, 50, 100)),
            max(abs(a - b) for a, b in zip(losses, stock, strict=True)),
        ]
        lines.append(f"| {name} | " + " | ".join(f"{figure:.4f}" for figure in figures) + " |")
    found["curve"] = "\n".join(lines)
    return found


def main(check: bool) -> None:
    found = blocks() | {"backends": backend_table.markdown()}
    for page in PAGES:
        old = page.read_text("utf-8")
        new = re.sub(
            r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", lambda m: f"{m[1]}{found[m[2]]}\n{m[3]}", old, flags=re.S
        )
        if new != old and check:
            sys.exit(f"{page.name} is out of date; run `make docs`")
        if new != old:
            write_file(page, lambda temporary, text=new: temporary.write_text(text, "utf-8"))
    print("the docs are up to date")


if __name__ == "__main__":
    main("--check" in sys.argv)
