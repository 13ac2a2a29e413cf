"""Results as tables of text, for the terminal and the docs."""

from typing import Any, NamedTuple

from fusewright.bench.results import headline

NAMES = {
    "fusewright": "fusewright",
    "triton": "its Triton backend",
    "fp8": "in FP8",
    "w4a16": "in 4 bits",
    "float": "fusewright in floats",
    "bfloat16": "fusewright in bfloat16",
    "kept": "fusewright without offloading",
    "pytorch": "PyTorch",
    "compile": "torch.compile",
    "both": "patch, then compile",
    "liger": "Liger",
    "unsloth": "Unsloth",
    "torchao": "torchao, compiled",
    "cce": "CCE",
    "fla": "FLA",
    "trl": "TRL",
    "varlen": "PyTorch's varlen",
    "flex": "FlexAttention",
}
_TITLES = {
    "everyday": "Everyday fine-tuning: wall ms a step / peak MiB",
    "fp8": "Training in FP8: wall ms a step / peak MiB",
    "step": "Training step: wall ms / peak MiB",
    "memory": "Memory-bound ops, forward and backward: {clock} ms / peak MiB",
    "compute": "Ops with matrix products, forward and backward: wall ms / peak MiB",
    "attention": "Causal attention, forward and backward: wall ms",
    "delta": "The delta rule, forward and backward unless it says forward: wall ms / peak MiB",
    "host": "Host time of one forward call: µs",
    "int8_product": "Int8 products, against PyTorch in floats and torch.compile in int8: wall ms",
    "int8_memory": "Ops that emit 8 bits: {clock} ms",
    "serve": "A whole model in int8, against itself in other forms and the stock model: wall ms",
}


class Table(NamedTuple):
    bound: str
    title: str
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        lines = [self.header, ["---"] + ["--:"] * (len(self.header) - 1), *self.rows]
        return "\n".join([f"{self.title}.", "", *("| " + " | ".join(line) + " |" for line in lines)])


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.3f}"


def _cell(row: dict[str, Any], contestant: str) -> str:
    time, result = headline(row, contestant), row["results"].get(contestant, {})
    if time is None:
        return "failed" if "failed" in result else ""
    peak = None if row["bound"] == "host" or row["bound"].startswith("int8") else result.get("peak_mib")
    return _figure(time) if peak is None else f"{_figure(time)} / {peak:.0f}"


def contestants_of(rows: list[dict[str, Any]]) -> list[str]:
    return [name for name in NAMES if any(name in row["results"] for row in rows)]


def _summary(row: dict[str, Any]) -> dict[str, str]:
    """The columns after the contestants'."""
    ours, stock = headline(row, "fusewright"), headline(row, "pytorch")
    if row["bound"] == "int8_product":
        return {"backend": row["backend"], "speed-up": f"{stock / ours:.2f}×" if ours and stock else ""}
    if row["bound"] == "attention":
        rival = max(one["wall_ms"] for name, one in row["results"].items() if name not in ("fusewright", "triton"))
        return {"backend": row["backend"], "speed-up": f"{rival / ours:.2f}×"}
    if row["bound"] == "serve":
        share = f"{row['limit_ms'] / ours:.0%}" if ours and "limit_ms" in row else ""
        return {"speed-up": f"{stock / ours:.2f}×" if ours and stock else "", "share of limit": share}
    if row["bound"] == "everyday":
        rivals = [headline(row, name) for name in row["results"] if name not in ("fusewright", "triton")]
        best, busy = min(filter(None, rivals), default=None), row["results"]["fusewright"].get("kernel_ms")
        lead = f"{best / ours:.2f}×" if ours and best else ""
        return {
            "tokens": str(row["tokens"]),
            "our kernels": _figure(busy) if busy else "–",
            "over the best rival": lead,
        }
    if row["bound"] == "fp8":
        others = {name: headline(row, name) for name in ("bfloat16", "torchao")}
        return {f"over {name}": f"{time / ours:.2f}×" if ours and time else "" for name, time in others.items()}
    if row["bound"] in ("step", "host"):
        return {}
    summary = {"share of limit": f"{row['limit_ms'] / ours:.0%}" if ours else ""}
    if row["bound"] == "delta":
        summary["over FLA"] = f"{peer / ours:.2f}×" if ours and (peer := headline(row, "fla")) else ""
    return summary


def _compile_gaps(rows: list[dict[str, Any]]) -> list[Table]:
    lines = []
    for row in rows:
        gap = row["results"].get("both", {}).get("compile_gap", {})
        if "failed" in gap:
            lines.append([row["case"], "failed", "", "", ""])
        elif gap:
            *middles, low, high = (f"{gap[f'{k}_ms'] / gap['step_ms']:+.2%}" for k in ("mean", "median", "low", "high"))
            lines.append([row["case"], str(gap["pairs"]), *middles, f"{low} to {high}"])
    title = "Time that compiling each layer and the loss adds to a patched step"
    return [Table("compile_gap", title, ["case", "pairs", "mean", "median", "95% interval"], lines)] if lines else []


def tables(results: dict[str, Any]) -> list[Table]:
    found = []
    for bound, title in _TITLES.items():
        rows = [row for row in results["rows"] if row["bound"] == bound]
        if not rows:
            continue
        contestants, lines = contestants_of(rows), []
        for row in rows:
            is_whole = bound in ("everyday", "fp8", "step", "serve", "attention")
            label = row["case"] if is_whole else f"{row['op']} {row['case']}"
            lines.append([label, *(_cell(row, name) for name in contestants), *_summary(row).values()])
        clock = "kernel" if any(r.get("kernel_ms") for r in rows[0]["results"].values()) else "wall"
        header = ["case", *(NAMES[name] for name in contestants), *_summary(rows[0])]
        found.append(Table(bound, title.format(clock=clock), header, lines))
    return found + _compile_gaps(results["rows"])
