"""The hybrid's loss and gradients, against transformers' Kimi Linear and against plain PyTorch in float64."""

import copy
import re
from itertools import accumulate
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers import KimiLinearConfig, KimiLinearForCausalLM

import fusewright as fw
from fusewright.bench.plain_hybrid import plain_loss
from fusewright.ops.kda.cases import recurrence
from tests.support.models import assert_same_step, perturbed, step, watch_logits

WITHOUT_K3 = {
    "hidden_act": "silu", "residual_block_layers": None, "linear_lower_bound": None, "linear_output_gate": "low_rank",
    "q_lora_rank": None, "attention_output_gate": False, "moe_latent_size": None,
}  # fmt: skip
RENAMED = {
    "forget_gate.f_a_proj": "f_proj.0", "forget_gate.f_b_proj": "f_proj.1", "forget_gate.": "",
    "g_a_proj": "g_proj.0", "g_b_proj": "g_proj.1",
}  # fmt: skip


def in_our_names(tensors):
    found = {}
    for name, value in tensors.items():
        name = re.sub("|".join(RENAMED), lambda match: RENAMED[match[0]], name)
        if ".conv1d." in name:
            found |= {
                name.replace("conv1d", f"{n}_conv1d"): part for n, part in zip("qkv", value.chunk(3), strict=True)
            }
        else:
            found[name] = value.flatten() if name.endswith("A_log") else value
    return found


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach().float(), **{name: p.grad.float() for name, p in model.named_parameters()}}


def exact_step(model, ids):
    wide = copy.deepcopy(model).double()
    return gradients(wide, plain_loss(wide, ids, recurrence))


@pytest.mark.parametrize("padded", [False, True])
def test_without_k3s_additions_it_is_kimi_linear(hybrid, ids, device, padded):
    ours = hybrid(**WITHOUT_K3, num_local_experts=6, routed_scaling_factor=2.446, tie_word_embeddings=False)
    shared = {name: value for name, value in ours.config.to_dict().items() if hasattr(KimiLinearConfig, name)}
    shared = {name: value for name, value in shared.items() if name not in ("model_type", "transformers_version")}
    config = KimiLinearConfig(**shared, num_key_value_heads=2, mlp_layer_types=["dense"] + 4 * ["sparse"])
    stock = perturbed(KimiLinearForCausalLM(config)).to(device).train()
    for bias in stock.buffers():
        bias.normal_(std=0.1)
    ours.load_state_dict(in_our_names(stock.state_dict()))
    mask = torch.arange(21, device=device) >= torch.tensor([[0], [6 * padded]], device=device)
    labels = ids.masked_fill(~(mask & mask.roll(1, 1)), -100)
    batch = {"input_ids": ids, "labels": labels, "attention_mask": mask.long(), "use_cache": False}
    assert_same_step(step(ours, batch), in_our_names(step(stock, batch)))
    torch.testing.assert_close(ours(**batch).logits[mask], stock(**batch).logits[mask], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"num_local_experts": 5, "num_hidden_layers": 3}], ids=["dense", "experts"])
def test_k3s_additions_against_float64(hybrid, ids, backend, options):
    model = hybrid(**options)
    with watch_logits() as counts:
        found = step(model, {"input_ids": ids, "labels": ids})
    assert_same_step(found, exact_step(model, ids))
    assert (counts.fused, counts.built) == (1, 0)


@pytest.mark.parametrize("master", [torch.float32, torch.bfloat16])
def test_bfloat16_is_as_close_as_plain_pytorchs(hybrid, ids, device, master):
    model = hybrid(linear_head_dim=128, initializer_range=0.05).bfloat16().to(master)
    exact, narrow = exact_step(model, ids), copy.deepcopy(model).bfloat16()
    stock = gradients(narrow, plain_loss(narrow, ids, recurrence))
    with torch.autocast(device.type, torch.bfloat16, enabled=master is torch.float32):
        loss = model(ids, labels=ids).loss
    for name, found in gradients(model, loss).items():
        assert (found - exact[name]).norm() <= 2 * (stock[name] - exact[name]).norm() + 0.02 * exact[name].norm(), name


def packed_batch(ids, form):
    lengths = [5, 1, 15, 18, 3]
    positions = torch.cat([torch.arange(length) for length in lengths]).view(2, 21).to(ids.device)
    marks = {
        "position_ids": positions,
        "cu_seq_lens_q": torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=ids.device),
        "seq_idx": (positions == 0).cumsum(1),
    }
    return lengths, {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100), form: marks[form]}


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("form", ["position_ids", "cu_seq_lens_q", "seq_idx"])
def test_packed_documents_get_what_they_would_alone(hybrid, ids, form, rows):
    model = hybrid(num_local_experts=4)
    lengths, batch = packed_batch(ids, form)
    batch = {name: value.view(rows, -1) if value.dim() == 2 else value for name, value in batch.items()}
    alone = [part[None] for part in ids.flatten().split(lengths)]
    total = sum(F.cross_entropy(model(part).logits[0, :-1], part[0, 1:], reduction="sum") for part in alone)
    wanted = gradients(model, total / (42 - len(lengths)))
    assert_same_step(gradients(model, model(**batch).loss), wanted)


def test_rows_laid_end_to_end_as_on_a_gpu_give_the_same(hybrid, ids):
    model, (_, batch) = hybrid(), packed_batch(ids, "cu_seq_lens_q")
    wanted = step(model, batch)
    with mock.patch("fusewright.models.sequences.device_refusal", return_value=None):
        assert_same_step(step(model, batch), wanted)


def test_packed_documents_stay_apart_in_bfloat16(hybrid, ids):
    model = hybrid(linear_head_dim=128).bfloat16()
    _, batch = packed_batch(ids, "position_ids")
    changed = ids.clone()
    changed[0, :5], changed[1, :18] = 7, 9
    first, second = (model.model(each, position_ids=batch["position_ids"])[0] for each in (ids, changed))
    assert torch.equal(first[0, 5:], second[0, 5:]) and torch.equal(first[1, 18:], second[1, 18:])
    alone = model.model(ids[:1, 6:])[0][0]
    assert (first[0, 6:] - alone).norm() <= 0.05 * alone.norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_neither_gradients_nor_loads(hybrid, ids, backend, reentrant):
    model = hybrid(num_local_experts=4, num_hidden_layers=3)
    _, batch = packed_batch(ids, "position_ids")
    wanted, router = step(model, batch), model.model.layers[1].mlp.gate
    load, router.load = router.load, None
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(step(model, batch), wanted)
    assert torch.equal(router.load, load) and load.sum() == 2 * ids.numel()


def test_patch_and_compile_change_nothing(hybrid, ids, device):
    model, batch = hybrid(num_hidden_layers=3, num_local_experts=4), {"input_ids": ids, "labels": ids}
    wanted = step(model, batch)
    assert not fw.patch(model, strict=True).skipped
    assert_same_step(step(model, batch), wanted)
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(step(model, batch), wanted)


def test_lora_trains_every_adapter(hybrid, ids):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(hybrid(), peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    found = step(model, {"input_ids": ids, "labels": ids})
    assert all(found[name].any() for name, p in model.named_parameters() if p.requires_grad)
    torch.testing.assert_close(model.merge_and_unload()(ids, labels=ids).loss.detach(), found["loss"])


def test_balancing_evens_the_load(hybrid, device):
    model = hybrid(num_local_experts=8, num_hidden_layers=2, expert_bias_rate=0.02)
    router, x = model.model.layers[1].mlp.gate, torch.randn(512, 32, device=device) + 1
    loads = []
    for _ in range(60):
        router(x)
        loads.append(router.load)
        model.balance_experts()
    assert loads[0].max() > 300 and loads[-1].max() < 170 and loads[-1].min() > 85
    bias = router.e_score_correction_bias.clone()
    router.eval()(x)
    model.balance_experts()
    assert torch.equal(router.e_score_correction_bias, bias)
