"""What a GPU does differently: autocast, and frozen weights in bfloat16."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from fusewright.hf.patch import patch
from fusewright.train.objective import Convention, Objective
from fusewright.train.probe import settle_convention
from tests.support.models import tiny
from tests.train.support import REPEAT, assert_same_run, curves, in_bfloat16, interrupted, save_model, train


@pytest.fixture(autouse=True)
def bfloat16():
    with in_bfloat16():
        yield


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=["whole", "frozen"])
@pytest.mark.parametrize(
    ("model_type", "packed"), [("llama", True), ("qwen3_next", True), ("mamba", False), ("lfm2", False)]
)
def test_rounding_hides_no_leak_between_documents(model_type, packed, weights, device):
    special = {"lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2}}
    model = tiny(model_type, **special.get(model_type, {})).to(device, weights)
    patch(model)
    assert (settle_convention(Objective(model, device, Convention())) is None) == packed


def test_a_shift_of_all_logits_does_not_prevent_packing(device):
    def shift(model, args, outputs):
        outputs.logits = outputs.logits.float() + torch.arange(outputs.logits.shape[1], device=device)[:, None]

    model = tiny().to(device)
    model.register_forward_hook(shift)
    assert settle_convention(Objective(model, device, Convention())) is None


def test_a_preset_resumes_and_then_takes_adapters(documents, tmp_path):
    args = ("--data", documents, "--steps", 4, "--tokens", 64, "--batch", 2, "--held-out", 0.05)
    preset, base, out = ("--preset", "tiny", "--experts", *args), tmp_path / "base", tmp_path / "resumed"
    assert "in bfloat16" in train(*preset, "--out", base)
    assert {weight.dtype for weight in load_file(base / "model.safetensors").values()} == {torch.float32}
    interrupted(2, *preset, "--out", out)
    train(*preset, "--out", out, "--resume")
    assert_same_run(out, base, REPEAT)

    output = train("--model", base, *args, "--lora", "--learning-rate", 1e-3, "--out", tmp_path / "tuned")
    before, after = curves(base), curves(tmp_path / "tuned")
    assert "not packed" not in output
    assert after["held out", 4] < after["held out", 0] == pytest.approx(before["held out", 4], rel=2e-2)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3_moe"])
def test_merging_keeps_updates_that_are_smaller_than_the_rounding(model_type, documents, tmp_path):
    from peft import PeftModel

    base, out = save_model(tmp_path / "base", model_type), tmp_path / "out"
    tiny(model_type).bfloat16().save_pretrained(base)
    args = ("--data", documents, "--tokens", 32, "--steps", 2, "--learning-rate", 1e-5)
    train("--model", base, "--lora", *args, "--out", out)
    assert {weight.dtype for weight in load_file(out / "model.safetensors").values()} == {torch.bfloat16}

    def flat(model):
        return torch.cat([weight.detach().flatten() for _, weight in sorted(model.named_parameters())])

    model, written = (AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16).float() for path in (base, out))
    before = flat(model)
    wanted = flat(PeftModel.from_pretrained(model, out / "adapter").merge_and_unload()) - before
    found, nearest = flat(written) - before, (before + wanted).bfloat16() - before
    assert nearest @ wanted < 0.5 * wanted @ wanted
    assert found @ wanted / (wanted @ wanted) == pytest.approx(1, abs=0.25)


def test_a_float32_base_gets_its_adapter_without_having_been_rounded(documents, tmp_path):
    from peft import PeftModel

    base, out = save_model(tmp_path / "base"), tmp_path / "out"
    train("--model", base, "--lora", "--data", documents, "--tokens", 32, "--steps", 2, "--out", out)
    wanted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), out / "adapter").merge_and_unload()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(out).state_dict(), wanted.state_dict())
