"""Comparing a patched model with its stock twin."""

import copy
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import fusewright as fw
from fusewright.hf import lazy_logits
from fusewright.hf.logits_source import LogitsSource
from tests.support.tiny_models import build, tiny_config


def perturbed(model):
    """Every vector, since norm weights of one and biases of zero would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def tiny(model_type="llama", device="cpu", **overrides):
    if "num_hidden_layers" in overrides and getattr(tiny_config(model_type), "layer_types", None):
        overrides.setdefault("layer_types", tiny_config(model_type).layer_types[-overrides["num_hidden_layers"] :])
    return perturbed(build(model_type, **overrides).train()).to(device)


def loaded(folder, model_type="llama", **overrides):
    """As users get a model: `from_pretrained` switches on more than `from_config` does, such as the hub's kernels."""
    (model := tiny(model_type, **overrides)).save_pretrained(folder)
    return type(model).from_pretrained(folder)


def four_bit(folder, device):
    """Float32 but for its NF4 layers, which multiply in bfloat16, as `prepare_model_for_kbit_training` leaves one."""
    pytest.importorskip("bitsandbytes")
    tiny(num_hidden_layers=2).save_pretrained(folder)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map={"": device})


def twins(model_type="llama", device="cpu", **overrides):
    stock = tiny(model_type, device, **{"num_hidden_layers": 2, **overrides})
    patched = copy.deepcopy(stock)
    fw.patch(patched)
    return stock, patched


def make_batch(device="cpu", seed=0):
    ids = torch.randint(3, 250, (2, 16), generator=torch.Generator().manual_seed(seed)).to(device)
    labels = ids.clone()
    labels[0, :5] = -100
    return {"input_ids": ids, "labels": labels, "use_cache": False}


def step(model, batch, loss_of=lambda outputs: outputs.loss):
    """The loss and every gradient, under a fixed seed."""
    model.zero_grad()
    torch.manual_seed(0)
    loss = loss_of(model(**batch))
    loss.backward()
    return {"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters() if p.grad is not None}}


def assert_same_step(found, wanted, tolerance=2e-4):
    assert found.keys() == wanted.keys() and len(wanted) > 1
    largest = max(value.norm() for name, value in wanted.items() if name != "loss")
    for name, value in wanted.items():
        assert found[name].dtype == value.dtype, name
        # Some gradients are zero but for rounding, such as a key projection's bias.
        bound = tolerance * (value.abs() / 10 if name == "loss" else value.norm() + 1e-3 * largest)
        assert (found[name] - value).norm() <= bound, name


def distance(found, wanted):
    """Of the worst gradient, among those that are more than noise."""
    assert found.keys() == wanted.keys()
    floor = max(float(value.norm()) for name, value in wanted.items() if name != "loss") / 1e3
    return max(float((found[name] - value).norm()) / max(float(value.norm()), floor) for name, value in wanted.items())


def ran(model):
    """Everything that the model's modules ran in their last calls."""
    return {what for record in fw.explain(model).ran.values() for what in record}


@contextmanager
def watch_logits():
    """Counts the fused losses, and the times that lazy logits were computed."""
    with (
        mock.patch.object(lazy_logits, "linear_cross_entropy", side_effect=fw.linear_cross_entropy) as fused,
        mock.patch.object(LogitsSource, "logits", autospec=True, side_effect=LogitsSource.logits) as built,
    ):
        counts = SimpleNamespace()
        yield counts
        counts.fused, counts.built = fused.call_count, built.call_count
    fused.reset_mock()
    built.reset_mock()
