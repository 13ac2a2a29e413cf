"""Each causal LM that transformers can build at toy size: saved, loaded, patched and put in training mode."""

import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusewright as fw
from tests.support.blocks import layout
from tests.support.models import assert_same_step, loaded, make_batch, step, watch_logits
from tests.support.tiny_models import all_types

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("unread_logits")]

OVERRIDES = {
    # Reformer reseeds from the clock in every layer, and BigBird rebuilds its attention in the first call.
    "reformer": {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0},
    "big_bird": {"attention_type": "original_full"},
    # At the defaults, moving the stock weights by one ulp moves the gradients by 0.2%.
    "cpmant": {"init_std": 0.05},
    "dory": {"num_hidden_layers": 1},
    # Scales whose defaults are 1.
    "granite": {"logits_scaling": 8.0},
    "gemma2": {"final_logit_softcapping": 0.5},
}
# Types that the builder cannot shrink, or that need more than token ids, in some supported transformers.
UNBUILT = {
    *("dots3_note", "dots3_note_text", "gemma3n", "gemma4_assistant", "gemma4_unified_assistant", "git"),
    *("kolibri1_1", "musicgen", "musicgen_melody", "zamba"),
}
TYPES = [name for name in all_types() if name not in UNBUILT]
# The only types that may build their logits, and why.
BUILDS_LOGITS = {
    "prophetnet": "its loss is log_softmax, then nll_loss",
    "dory": "its head is not a plain linear layer",
    "ergo": "its head is not a plain linear layer",
}
# The only types in which a kind of module may run its own code, since it computes more than the op does.
OWN_CODE = {
    "norm": "axk2 qwen4 qwen4_text qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text",
    "mlp": "bitnet deepseek_v4 dory falcon_h1 gemma3n_text minimax_m3_vl_text seed_oss zamba2",
    "experts": "ergo inkling_text llama4 llama4_text longcat_flash",
    "delta": "",
}
# The only types that may refuse packed documents.
REFUSES_PACKING = {
    # A recurrence, a convolution or compressed keys would carry one into the next.
    *"bamba deepseek_v4 falcon_h1 falcon_mamba granitemoehybrid inkling_text inkling2_text inkling2_loop_text".split(),
    *"jamba lfm2_moe lfm3 mamba mamba2 minimax nemotron_h recurrent_gemma rwkv xlstm zamba2 zaya".split(),
    # They make their own positions or masks.
    *"bart bigbird_pegasus blenderbot blenderbot-small blt cpmant marian mbart mvp openai-gpt pegasus plbart".split(),
    *"prophetnet reformer roformer trocr xlm xlnet".split(),
    # So do these, when they are given a mask or in transformers 5.17.
    *"bert bert-generation big_bird camembert data2vec-text doge electra ernie megatron-bert moshi rembert".split(),
    *"roberta roberta-prelayernorm roc_bert xlm-roberta xlm-roberta-xl xmod".split(),
}
# Their indexed attention takes packed documents in a batch of one row only.
ONE_PACKED_ROW = {"axk2", "deepseek_v32", "glm_moe_dsa", "hy_v4", *(name for name in TYPES if name.startswith("qwen4"))}


def kind_of(module):
    """By names alone, which is not how `patch` tells."""
    name, children = type(module).__name__, module._modules
    if "RMSNorm" in name:
        return "norm"
    if children.keys() >= {"gate_proj", "up_proj", "down_proj"} or children.keys() >= {"gate_up_proj", "down_proj"}:
        return "mlp"
    if "Experts" in name and "down_proj" in module._parameters:
        return "experts"
    return "delta" if "Delta" in name else None


def unfused_kinds(model):
    """Of the modules that the last step called."""
    ran = fw.explain(model).ran
    own = {"the model's own code"}
    return {
        kind
        for path, module in model.named_modules()
        if (kind := kind_of(module)) and any(p.grad is not None for p in module.parameters())
        if own.issuperset(ran.get(path, own))
    }


@pytest.mark.parametrize("model_type", TYPES)
def test_float32(model_type, tmp_path, device):
    model, batch = loaded(tmp_path, model_type, **OVERRIDES.get(model_type, {})).to(device), make_batch(device)
    padded, trains = layout("right", device, 16), model_type != "phimoe"  # its router draws for each token
    wanted, wanted_padded = step(model.train(), batch), step(model.train(trains), padded)
    fw.patch(model.eval())
    with (
        fw.use_backend("triton" if device.type == "cuda" else None),  # or norms of this size would go to PyTorch
        watch_logits() as counts,
    ):
        assert_same_step(step(model.train(trains), padded), wanted_padded)
        assert_same_step(step(model.train(), batch), wanted)
    assert model_type in BUILDS_LOGITS or (counts.fused > 0 and counts.built == 0)
    assert not [kind for kind in unfused_kinds(model) if model_type not in OWN_CODE[kind].split()]

    def last_document(first):
        ids = torch.cat([batch["input_ids"][:1, first : first + 7], batch["input_ids"][1:, :9]], 1)
        with torch.no_grad():
            return model.eval()(ids, position_ids=torch.tensor([[*range(7), *range(9)]], device=device)).logits[0, 7:]

    try:
        torch.testing.assert_close(last_document(0), last_document(8), rtol=1e-4, atol=1e-4)
    except (fw.PatchError, ValueError) as error:
        assert model_type in REFUSES_PACKING and "apart" in str(error)


def layouts(device, tokens=320):
    """Pairs of a batch and one that means the same to the stock model. They share one shape, as a user's do."""
    ids = torch.randint(3, 250, (2, tokens), generator=torch.Generator().manual_seed(0)).to(device)
    real = (torch.arange(tokens) < torch.tensor([[tokens], [150]])).to(device)

    def padded(real):
        labels = ids.masked_fill(~(real & real.roll(1, 1)), -100)
        return {"input_ids": ids, "attention_mask": real.long(), "labels": labels}

    full, positions = {"input_ids": ids, "labels": ids}, torch.arange(tokens // 2, device=device).repeat(2, 2)
    for name, batch in (
        ("full", full),
        ("right", padded(real)),
        ("full again", full),
        ("left", padded(real.flip(1))),
        ("pads labelled", padded(real) | {"labels": ids}),
    ):
        yield name, batch | {"use_cache": False}, batch
    packed = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    yield "packed", packed, {name: x.view(4, -1) for name, x in packed.items()}


def gradient(model, batch):
    found = step(model, batch)
    return torch.cat([found[name].float().flatten() for name in sorted(found) if name != "loss"])


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", sorted(set(TYPES) - {"reformer", "xlstm"}))  # one length only; no bfloat16
def test_bfloat16_on_each_layout_in_turn(model_type, tmp_path, device):
    stock = loaded(tmp_path, model_type, **OVERRIDES.get(model_type, {})).to(device, torch.bfloat16)
    exact, model, errors = copy.deepcopy(stock).float(), copy.deepcopy(stock), {}
    fw.patch(model)
    model.train().eval()  # dropout would draw other masks in another dtype
    for name, batch, same in layouts(device):
        with sdpa_kernel(SDPBackend.MATH):
            wanted, rounded = (gradient(one, same | {"use_cache": False}) for one in (exact, stock))
        bound = max(0.03, 2 * float((rounded - wanted).norm() / wanted.norm()))
        try:
            errors[name] = float((gradient(model, batch) - wanted).norm() / wanted.norm()), bound
        except (fw.PatchError, ValueError) as error:
            assert name == "packed" and model_type in REFUSES_PACKING | ONE_PACKED_ROW and "apart" in str(error)
    print(model_type, *(f"{name}: {error:.3f}/{bound:.3f}" for name, (error, bound) in errors.items()))
    assert not {name: pair for name, pair in errors.items() if not pair[0] <= pair[1]}
