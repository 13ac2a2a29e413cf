"""Records what FP8 costs in quality, for docs/fp8.md.

    python benchmarks/fp8_quality.py TEXT_FILE RUNS OUT.json

RUNS holds the `--out` folders of `fusewright train`, named KIND-PRECISION or KIND-PRECISION-SEED, whose held-out losses
it collects and plots. On TEXT_FILE it measures a real model's gradients under each choice of scales.
"""

import copy
import sys
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusewright as fw
from fusewright.bench import results
from fusewright.runtime.durable import write_file
from fusewright.testing.environment import versions
from fusewright.train.demo import DEFAULT_MODEL
from fusewright.train.log import read_log

KINDS = {
    "pretraining": "Pretraining 0.1b",
    "llama": "Pretraining Llama 135M",
    "full": "Fine-tuning 135M",
    "lora": "LoRA on 135M",
}
ROWS, TOKENS = 2, 512


def by_tensor(x):
    return rounded(x.reshape(1, -1)).view(x.shape)


def by_block(x):
    return rounded(x.reshape(-1, 64)).view(x.shape)


def rounded(rows):
    scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / 448
    return (rows / scales).to(torch.float8_e4m3fn).float() * scales


class Rounded(torch.autograd.Function):
    """Each product rounds its operands along its own sum."""

    @staticmethod
    def forward(ctx, rounding, weight, x):
        ctx.rounding = rounding
        ctx.save_for_backward(weight, x)
        return rounding(x) @ rounding(weight).T

    @staticmethod
    def backward(ctx, grad):
        rounding, (weight, x) = ctx.rounding, ctx.saved_tensors
        dweight = rounding(grad.flatten(0, 1).T) @ rounding(x.flatten(0, 1).T).T
        return None, dweight, rounding(grad) @ rounding(weight.T).T


def scales(text):
    """The loss, and the median and the largest relative error among the gradients of the layers' matrices."""
    stock = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32).train()
    ids = AutoTokenizer.from_pretrained(DEFAULT_MODEL)(text[: 16 * ROWS * TOKENS], return_tensors="pt")["input_ids"]
    ids, found, exact = ids[0, : ROWS * TOKENS].view(ROWS, TOKENS), {}, None
    for name, rounding in {"float32": None, "tensor": by_tensor, "row (ours)": None, "64 elements": by_block}.items():
        model = copy.deepcopy(stock)
        linears = [child for child in model.model.layers.modules() if isinstance(child, torch.nn.Linear)]
        for child in linears if rounding else ():
            child.forward = partial(Rounded.apply, rounding, child.weight)
        if "ours" in name:
            fw.patch(model, precision="fp8")
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        exact = exact or [child.weight.grad for child in linears]
        errors = torch.stack([(a.weight.grad - b).norm() / b.norm() for a, b in zip(linears, exact, strict=True)])
        found[name] = {"loss": loss.item(), "median": errors.median().item(), "largest": errors.max().item()}
    return found


def plot(path, curves):
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    for axes, title in zip(figure.subplots(1, len(KINDS)), KINDS.values(), strict=True):
        for name, points in curves[title].items():
            is_fp8, is_first = name.startswith("fp8"), not name.endswith("-1")
            style = {"color": "#d55e00", "linestyle": "--"} if is_fp8 else {"color": "#0072b2"}
            axes.plot(*zip(*points[1:], strict=True), label=("FP8" if is_fp8 else "without") * is_first, **style)
        axes.set(title=title, xlabel="step", ylabel="held-out loss")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, lambda temporary: figure.savefig(temporary, dpi=110))


def main(text_file, runs, out):
    curves = {title: {} for title in KINDS.values()}
    for log in sorted(Path(runs).glob("*/log.jsonl")):
        kind, _, name = log.parent.name.partition("-")
        curves[KINDS[kind]][name] = [(one.step, one.held_out_loss) for one in read_log(log) if one.held_out_loss]
    plot(Path(out).with_suffix(".png"), curves)
    found = scales(Path(text_file).read_text("utf-8-sig"))
    results.save(Path(out), {"environment": versions(), "curves": curves, "scales": found})


if __name__ == "__main__":
    main(*sys.argv[1:])
