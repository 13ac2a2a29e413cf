"""LoRA and 4-bit weights inside a block's products, against PEFT and bitsandbytes."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import fusewright as fw
from fusewright.ops.projection.lora import Adapters
from tests.support.blocks import in_four_bits, layout, paths, same_step, with_lora, with_twin
from tests.support.models import assert_same_step, ran, step, tiny

pytestmark = pytest.mark.usefixtures("triton_backend", "unread_logits")


def adapted(device, model_type="qwen3", **options):
    return with_twin(with_lora(tiny(model_type, device, num_hidden_layers=1), **options))


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({}, "whole flat"),
        ({"target_modules": ["q_proj", "v_proj", "down_proj"], "use_rslora": True}, "whole flat"),
        ({"rank_pattern": {"k_proj": 1, "up_proj": 70}, "alpha_pattern": {"v_proj": 3}}, "whole flat"),
        ({"modules_to_save": ["lm_head"]}, "whole flat"),
        ({"init_lora_weights": "pissa"}, "whole flat"),
        ({"model_type": "phi3"}, "whole flat"),
        ({"model_type": "qwen2", "bias": "all", "target_modules": ["k_proj"]}, "whole flat"),
        ({"use_dora": True}, "modules flat"),
        ({"lora_bias": True, "target_modules": ["up_proj"]}, "half flat"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*(lora_bias|tie)")
def test_lora(options, path, device):
    assert same_step(*adapted(device, **options), layout("right", device)) == [path]


@pytest.mark.parametrize("change", ["disabled", "merged", "other", "two"])
def test_lora_follows_its_switches(change, device):
    results, batch = [], layout("right", device)
    for model in adapted(device):
        model(**batch)
        if change in ("other", "two"):
            torch.manual_seed(0)
            model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
            model.base_model.set_adapter(["default", "other"][change == "other" :])
        else:
            model.base_model.disable_adapter_layers() if change == "disabled" else model.merge_adapter()
        results.append(model(**batch).loss)
    torch.testing.assert_close(*results)
    assert paths(model) == ["modules flat" if change == "two" else "whole flat"]


def test_adapters_that_are_switched_off_between_the_passes(device):
    def switch_off(outputs):
        with patched.disable_adapter(), torch.no_grad():
            patched(**batch)
        return outputs.loss

    (stock, patched), batch = adapted(device), layout("right", device)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_step(step(patched, batch, switch_off), step(stock, batch))


def drawn_masks(adapters, seeds, rows):
    """Read from a kernel's result, with a gradient of ones and adapters of ones."""
    masks = []
    with mock.patch.object(adapters, "downs", [torch.ones_like(down) for down in adapters.downs]):
        for member in range(len(adapters.downs)):
            dlow = torch.zeros(rows, len(adapters.downs), 16, device=seeds.device)
            dlow[:, member, 0] = 1
            masks.append(adapters.grad_input(dlow.flatten(1), seeds))
    return masks


class Masked(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, x):
        return x * self.mask


@pytest.mark.parametrize("saving", ["keep", "recompute", "the caller's checkpoint"])
def test_dropout_against_the_masks_that_were_drawn(saving, device):
    def draw(adapters, x, real=Adapters.draw):
        drawn.setdefault(id(adapters.downs[0]), (adapters, seeds := real(adapters, x), len(x)))
        return seeds

    (stock, patched), batch, drawn = adapted(device, lora_dropout=0.3), layout("right", device), {}
    if saving == "recompute":
        patched.gradient_checkpointing_enable({"use_reentrant": False})
    elif saving != "keep":
        patched.gradient_checkpointing_enable(
            {"use_reentrant": False, "debug": False}
        )  # not one that a block takes over
    with mock.patch.object(Adapters, "draw", draw):
        found = step(patched, batch)
    names, real = {id(p): name for name, p in patched.named_parameters()}, batch["attention_mask"].bool()
    for adapters, seeds, rows in drawn.values():
        for down, flat in zip(adapters.downs, drawn_masks(adapters, seeds, rows), strict=True):
            assert flat.unique().tolist() == pytest.approx([0, 1 / 0.7])
            mask = flat.new_zeros(*real.shape, flat.shape[1]).masked_scatter(real[..., None], flat)
            stock.get_submodule(names[id(down)].partition(".lora_A")[0]).lora_dropout["default"] = Masked(mask)
    assert_same_step(found, step(stock, batch))
    assert len(drawn) == 4 and paths(patched) == ["whole flat"]


def test_dropout_follows_the_seed_and_is_off_in_evaluation(device):
    (stock, patched), batch = adapted(device, lora_dropout=0.3), layout("right", device)
    first, again, later = step(patched, batch)["loss"], step(patched, batch)["loss"], patched(**batch).loss
    assert first == again != later
    assert same_step(stock.eval(), patched.eval(), batch) == ["whole flat"]
    assert fw.verify(patched.train(), batch).ok


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_four_bit_weights(kind, double, tmp_path, device):
    stock = with_lora(in_four_bits(tmp_path, device, "qwen2", quant_type=kind, use_double_quant=double))
    stock, patched = with_twin(stock)
    if double:
        patched.gradient_checkpointing_enable({"use_reentrant": False})
    assert same_step(stock, patched, layout("right", device)) == ["whole flat"] * 2


def test_four_bit_weights_as_peft_prepares_them(tmp_path, device):
    peft, results = pytest.importorskip("peft"), []
    stock = in_four_bits(tmp_path, device, dtype=torch.float16, quant_type="nf4", quant_storage=torch.float16)
    for model in with_twin(with_lora(peft.prepare_model_for_kbit_training(stock))):
        with torch.autocast(device.type, torch.float16):
            results.append(step(model, layout("right", device), lambda outputs: 256 * outputs.loss))
    assert_same_step(*results, 0.03)
    assert paths(model) == ["whole flat"] * 2


def test_an_mlp_outside_a_block_takes_them_too(tmp_path, device):
    stock, patched = with_twin(with_lora(in_four_bits(tmp_path, device, "cohere")))
    assert same_step(stock, patched, layout("right", device)) == ["modules"] * 2
    assert "gated_mlp, in a Triton kernel" in ran(patched)
