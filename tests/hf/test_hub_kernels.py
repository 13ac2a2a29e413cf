"""The patch beside the kernels that transformers fetches from the hub. Stand-ins take the hub's place on a CPU."""

import copy
import pickle
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import fusewright as fw
from fusewright.cli.models import load_model
from tests.support.models import assert_same_step, loaded, make_batch, ran, step, tiny

kernels = pytest.importorskip("kernels")
calls = Counter()


class Norm(nn.Module):
    def forward(self, hidden_states):
        calls["norm"] += 1
        return type(self).forward(self, hidden_states)


class Activation(nn.Module):
    def forward(self, input):
        calls["activation"] += 1
        return nn.functional.silu(input)


class Repository(kernels.LocalLayerRepository):
    def load(self):
        return globals()[self.layer_name]


@pytest.fixture
def folder(tmp_path):
    """A saved Llama, while the hub has a norm and an activation for the CPU."""
    tiny(num_hidden_layers=2).save_pretrained(tmp_path)
    layers = {"RMSNorm": "Norm", "SiLU": "Activation"}
    mapping = {name: {"cpu": Repository(Path("stand-in"), layer_name=layer)} for name, layer in layers.items()}
    with kernels.use_kernel_mapping(mapping):
        yield tmp_path


def load(folder, use_kernels=True):
    return AutoModelForCausalLM.from_pretrained(folder, use_kernels=use_kernels)


def hub_calls(model):
    calls.clear()
    step(model, make_batch())
    return dict(calls)


ALL = {"norm": 5, "activation": 2}


def test_the_patch_wins_holds_through_each_mode_and_gives_the_kernels_back(folder):
    model = load(folder)
    assert hub_calls(model) == ALL
    wanted = step(model, make_batch())
    assert fw.patch(model, strict=True) == fw.patch(tiny(num_hidden_layers=2))
    for training in (True, False, True):
        assert hub_calls(model.train(training)) == {}
        assert {"rms_norm, in plain PyTorch", "swiglu, in plain PyTorch"} <= ran(model)
        assert_same_step(step(model, make_batch()), wanted)
    fw.unpatch(model)
    assert hub_calls(model) == hub_calls(model.eval()) == ALL


def test_kernels_that_are_switched_on_or_off_under_the_patch_show_after_it(folder):
    for first, second in ((False, True), (True, False)):
        model = load(folder, first)
        fw.patch(model)
        with kernels.use_kernel_mapping({}, inherit_mapping=second):
            kernels.kernelize(model, mode=kernels.Mode.INFERENCE)
        assert hub_calls(model) == {}
        fw.unpatch(model)
        assert hub_calls(model) == (ALL if second else {})


def test_only_what_is_patched_is_taken_from_the_hub(folder):
    model, other = load(folder), load(folder)
    fw.patch(model.model.layers[0], mlps=False)
    assert hub_calls(model.train()) == {"norm": 3, "activation": 2} and hub_calls(other.train()) == ALL


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_stays_patched(folder, clone):
    fw.patch(model := load(folder))
    twin = clone(model).train()
    assert hub_calls(twin) == {} and "rms_norm, in plain PyTorch" in ran(twin)
    fw.unpatch(twin)
    assert hub_calls(twin.eval()) == ALL


def test_patching_again_repairs_a_forward_that_other_code_has_reset(tmp_path):
    report = fw.patch(model := loaded(tmp_path))
    del model.model.norm.forward
    assert "patch again" in str(fw.explain(model))
    assert fw.patch(model) == report
    step(model.train(), make_batch())
    assert [*fw.explain(model).ran["model.norm"]] == ["rms_norm, in plain PyTorch"]


def test_quantize_treats_modules_with_hub_kernels_as_any_others(folder):
    ids, models = (
        make_batch()["input_ids"],
        [load(folder), load(folder, False)],
    )
    reports = [str(fw.quantize(model, [ids])) for model in models]
    calls.clear()
    with torch.no_grad():
        torch.testing.assert_close(*(model.train().eval()(ids).logits for model in models))
    assert reports[0] == reports[1] and "activation" not in calls and calls["norm"] <= 1  # the last feeds the head


def test_our_loaders_fetch_no_kernels(folder):
    model = load_model(str(folder), torch.device("cpu"), None)
    assert hub_calls(model.train()) == {}
    fw.quantize(model.eval(), [make_batch()["input_ids"]])
    model.save_pretrained(folder / "int8")
    fw.load_quantized(folder / "int8")(make_batch()["input_ids"])
    assert not calls
