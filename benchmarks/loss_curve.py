"""Trains the Qwen3-0.6B shape from random weights on real text, stock and patched, and records both loss curves.

    python benchmarks/loss_curve.py TEXT_FILE OUT.json [TOKENIZER]

The stock model runs twice, since its attention is not deterministic: that gap is the noise to judge the patch's by.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

import fusewright as fw
from fusewright.bench import results
from fusewright.testing.environment import versions
from fusewright.train.demo import DEFAULT_MODEL
from fusewright.train.loop import train, windows
from fusewright.train.shapes import random_model, training_dtype

SHAPE, STEPS, BATCH, TOKENS, LEARNING_RATE = "Qwen3-0.6B", 100, 4, 512, 1e-4


def main(text_file: str, out: str, tokenizer: str = DEFAULT_MODEL) -> None:
    facts = fw.device_facts()
    ids = AutoTokenizer.from_pretrained(tokenizer)(Path(text_file).read_text("utf-8-sig"), verbose=False)["input_ids"]
    batches = windows(ids, STEPS, BATCH, TOKENS, facts.device)
    curves = {}
    for name in ("stock", "stock again", "patched"):
        model = random_model(SHAPE, facts.device, training_dtype(facts.device))
        if name == "patched":
            fw.patch(model, strict=True)
        curves[name] = train(model, batches, LEARNING_RATE).losses
        gap = (torch.tensor(curves[name]) - torch.tensor(curves["stock"])).abs()
        print(f"{name}: {curves[name][0]:.4f} to {curves[name][-1]:.4f}, at most {gap.max():.4f} from stock")
    environment = {"device": facts.name, "text": Path(text_file).name, **versions()}
    results.save(Path(out), {"environment": environment, "curves": curves})


if __name__ == "__main__":
    main(*sys.argv[1:])
