"""Rewrites the tables between `<!-- results: NAME -->` and `<!-- end -->` in the docs from benchmarks/results/.

With `--check` it changes nothing, and fails if a table is out of date.
"""

import re
import sys
from pathlib import Path

from fusewright.bench import results
from fusewright.bench.tables import tables

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md")


def blocks() -> dict[str, str]:
    ops, train, curve = (results.load(ROOT / f"benchmarks/results/{n}.json") for n in ("ops", "train", "loss_curve"))
    found = {table.bound: table.markdown() for run in (ops, train) for table in tables(run)}
    cpu = results.load(ROOT / "benchmarks/results/train_cpu.json")
    found["cpu"] = f"{cpu['environment']['device']}, two cores, float32. " + tables(cpu)[0].markdown()

    used, limits = ops["environment"], ops["limits"]
    found["setup"] = (
        f"{used['device']}, bfloat16, {used['date']}. PyTorch {used['torch']}, Triton {used['triton']}, transformers "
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
    found = blocks()
    for page in PAGES:
        old = page.read_text("utf-8")
        new = re.sub(
            r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", lambda m: f"{m[1]}{found[m[2]]}\n{m[3]}", old, flags=re.S
        )
        if new != old and check:
            sys.exit(f"{page.name} is out of date; run `make docs`")
        if new != old:
            results.write_atomically(page, lambda temporary, text=new: temporary.write_text(text, "utf-8"))
    print("the docs are up to date")


if __name__ == "__main__":
    main("--check" in sys.argv)
