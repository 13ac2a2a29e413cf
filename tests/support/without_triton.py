"""Uses each part of the library where Triton cannot be imported: `python -m tests.support.without_triton FOLDER`."""

# ruff: noqa: E402
import sys

sys.modules["triton"] = sys.modules["fla"] = None

import importlib
import json
import pkgutil
from pathlib import Path

import torch

import fusewright as fw
import fusewright.compat
from fusewright.ops.case import Draw
from fusewright.ops.cases import CASES
from fusewright.testing.oracle import check, check_inference
from tests.support.models import assert_same_step, make_batch, step, tiny, twins
from tests.train.support import curves, invoke, write_documents

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def doctor(folder):
    found = json.loads(invoke("doctor", "--json"))
    assert found["problems"] == []
    for device in found["devices"]:
        for op, choice in device["ops"].items():
            assert op == "attention" or choice["backend"] == "torch", op
        assert device["ops"]["rms_norm"]["reasons"] == {"triton": "Triton is not installed"}


def ops(folder):
    for case in CASES:
        if case.use == "test":
            (check_inference if case.inference else check)(case, Draw(DEVICE, torch.float32))


def patch(folder):
    for model_type in ("llama", "qwen3_moe", "qwen3_next"):
        stock, patched = twins(model_type, DEVICE)
        assert_same_step(step(patched, make_batch(DEVICE)), step(stock, make_batch(DEVICE)))


def quantize(folder):
    model, ids = tiny(device=DEVICE, num_hidden_layers=2).eval(), make_batch(DEVICE)["input_ids"]
    with torch.no_grad():
        wanted = model(ids).logits
        fw.quantize(model, [ids])
        found = model(ids, past_key_values=fw.Int8Cache(model.config)).logits
    assert 0 < (found - wanted).norm() < 0.1 * wanted.norm()


def compat(folder):
    for module in pkgutil.walk_packages(fusewright.compat.__path__, "fusewright.compat."):
        importlib.import_module(module.name)
    from fusewright.compat.fla.ops.kda import chunk_kda, fused_recurrent_kda
    from fusewright.compat.liger.transformers import LigerFusedLinearCrossEntropyLoss

    draw = Draw(DEVICE, torch.float32)
    x, head, target = draw.leaf(8, 16), draw.leaf(50, 16), draw.labels(8, 50)
    wanted = torch.nn.functional.cross_entropy(x @ head.T, target)
    torch.testing.assert_close(LigerFusedLinearCrossEntropyLoss()(head, x, target), wanted)
    q, k, v, g = draw.normal(4, 1, 70, 2, 16)
    inputs = q, k, v, -g.abs(), draw.normal(1, 70, 2).sigmoid()
    chunked, recurrent = (rule(*inputs, use_qk_l2norm_in_kernel=True)[0] for rule in (chunk_kda, fused_recurrent_kda))
    torch.testing.assert_close(chunked, recurrent, atol=1e-4, rtol=1e-4)


def train(folder):
    data = write_documents(folder / "documents.jsonl")
    invoke("train", "--preset", "tiny", "--data", data, "--out", folder / "run", "--steps", 3, "--batch", 2)
    losses = curves(folder / "run")
    assert losses["held out", 3] < losses["held out", 0]


def bench(folder):
    output = invoke("bench", "rms_norm", "--against", "pytorch", "--out", folder)
    assert "failed" not in output and (folder / "rms_norm.png").exists(), output


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    for part in (doctor, ops, patch, quantize, compat, train, bench):
        part(Path(sys.argv[1]))
        print(part.__name__, "works")
