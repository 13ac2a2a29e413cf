"""`attention` inside transformers models, through `patch` and as a registered implementation."""

import copy
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import fusewright as fw
from fusewright.hf.attention import functions, masks
from fusewright.ops.attention import choice
from fusewright.testing.oracle import relative_error
from tests.support.models import assert_same_step, step, tiny
from tests.support.other_models import MODELS, padded_text
from tests.support.tiny_models import tiny_config

TEXT = ["llama", "gpt2", "gptj", "opt", "glm"]
NO_SEAM = not hasattr(transformers.models.gptj.modeling_gptj, "ALL_ATTENTION_FUNCTIONS")


@pytest.fixture
def skipped_padding(monkeypatch):
    """Counts the calls of the kernels. They run in float32, and only attention's are forced."""
    pytest.importorskip("triton")
    from fusewright.ops.attention.intervals import Call

    monkeypatch.setattr(functions, "_LEAST_QUERIES", 2)
    monkeypatch.setattr(choice, "device_refusal", lambda q: None)
    monkeypatch.setattr(choice, "triton_refusal", lambda *tensors: None)
    monkeypatch.setattr(choice, "_LEAST_QUERIES", 2)
    with mock.patch.object(Call, "forward", autospec=True, side_effect=Call.forward) as run:
        yield run


def build(name, device, padding):
    if name in MODELS:
        return MODELS[name](device, padding)
    model = tiny(name, device, num_hidden_layers=2, **({"rotary_dim": 8} if name == "gptj" else {}))
    return model.eval(), padded_text(device, padding)


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("name", [*TEXT, *MODELS])
def test_patched_loss_and_gradients_are_the_stock_ones(device, skipped_padding, name, padding):
    model, batch = build(name, device, padding)
    wanted, report = step(model, batch), fw.patch(model)
    assert_same_step(step(model, batch), wanted)
    if name == "gptj" and NO_SEAM:
        assert "does not call transformers" in report.table()
    else:
        has_mask = bool(padding and name != "vit") or name == "llama_vision"  # which pads its images
        assert "attention, which skips" in report.table() and skipped_padding.called == has_mask


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("name", [name for name in (*TEXT, *MODELS) if name != "gptj" or not NO_SEAM])
def test_registered_implementation_is_the_stock_one(device, name, padding):
    fw.register_with_transformers()
    model, batch = build(name, device, padding)
    wanted = step(model, batch)
    model.set_attn_implementation("fusewright")
    with mock.patch.object(functions, "attention", side_effect=fw.attention) as ours:
        assert_same_step(step(model, batch), wanted)
    assert ours.called and any(call.kwargs["mask"] is not None for call in ours.call_args_list) >= bool(
        padding and name != "vit"
    )


@pytest.mark.parametrize("checkpointed", [False, True])
def test_packed_documents_and_one_plan_for_all_layers(device, skipped_padding, checkpointed):
    model, batch = tiny("qwen3", device, num_hidden_layers=2), padded_text(device, None)
    batch["position_ids"] = torch.tensor(
        [[*range(5), *range(11)], [0, *range(9), *range(6)], [*range(16)]], device=device
    )
    wanted = step(model, batch)
    fw.patch(model)
    if checkpointed:
        model.gradient_checkpointing_enable()
    with mock.patch.object(masks, "_runs", side_effect=masks._runs) as recover:
        assert_same_step(step(model, batch), wanted)
    assert (recover.call_count, skipped_padding.call_count) == (1, 2 + 2 * checkpointed)


@pytest.mark.parametrize("kind", ["window", "holes", "left out"])
def test_a_window_is_skipped_and_other_masks_stay_stock(device, skipped_padding, kind):
    model, batch = tiny("mistral", device, sliding_window=4, num_hidden_layers=1), padded_text(device, "left")
    batch["attention_mask"][0, 9] = kind != "holes"
    wanted = step(model, batch)
    fw.patch(model, attention=kind != "left out")
    assert_same_step(step(model, batch), wanted)
    assert skipped_padding.called == (kind == "window")


def test_cross_attention_to_a_mostly_padded_source_is_not_taken_for_causal(device, skipped_padding):
    q, source = (torch.randn(2, 2, tokens, 8, device=device) for tokens in (6, 16))
    mask = (torch.arange(16) < torch.tensor([[7], [3]])).to(device)[:, None, None].expand(2, 1, 6, 16)
    found, _ = functions.attention_forward(None, q, source, source, mask)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, source, source, mask)
    torch.testing.assert_close(found, wanted.transpose(1, 2))
    assert skipped_padding.called


@pytest.mark.parametrize("model_type", ["bloom", "xglm", "mpt"])
def test_a_model_that_attends_by_itself_refuses_the_registered_name(model_type):
    fw.register_with_transformers()
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(model_type), attn_implementation="fusewright")
    with pytest.raises(NotImplementedError, match="another attn_implementation"):
        model(torch.tensor([[5, 6, 7]]))


def test_a_mask_that_is_changed_in_place_is_read_again(device):
    q, mask = torch.zeros(1, 1, 6, 8, device=device), torch.ones(1, 1, 6, 6, dtype=torch.bool, device=device).tril()
    assert masks.runs_of(mask, q, q) is masks.runs_of(mask, q, q) is not None
    mask[0, 0, 4, 1] = False
    assert masks.runs_of(mask, q, q) is None


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("padding", [None, "left"])
def test_generation(device, skipped_padding, cache, padding):
    fw.register_with_transformers()
    stock, batch = tiny("llama", device, num_hidden_layers=2).eval(), padded_text(device, padding)
    patched, registered = copy.deepcopy(stock), copy.deepcopy(stock)
    fw.patch(patched)
    registered.set_attn_implementation("fusewright")
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    options |= {"attention_mask": batch.get("attention_mask"), "cache_implementation": cache, "disable_compile": True}
    with fw.use_backend(None):
        wanted, *others = (
            model.generate(batch["input_ids"], **options).logits for model in (stock, patched, registered)
        )
    torch.testing.assert_close(others, [wanted] * 2, rtol=1e-4, atol=1e-4)


def test_report_and_errors_say_why_attention_is_left_alone():
    assert "does not call transformers" in fw.patch(tiny("bloom")).skipped["transformer.h.0.self_attention"]
    eager = tiny()
    eager.set_attn_implementation("eager")
    assert "stays 'eager'" in fw.patch(eager).patched["model.layers.0.self_attn"]
    with pytest.raises(NotImplementedError, match="no block_indices"):
        functions.attention_forward(eager, *torch.zeros(3, 1, 1, 2, 8), None, block_indices=[0])


@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_padding_gets_the_stock_values_and_may_be_scored(device, skipped_padding, name, padding):
    model, batch = build(name, device, padding)
    batch["labels"] = batch["input_ids"]
    wanted, logits = step(model, batch), model(**batch).logits
    fw.patch(model)
    assert_same_step(step(model, batch), wanted)
    torch.testing.assert_close(model(**batch).logits, logits, rtol=1e-4, atol=1e-4)
    assert skipped_padding.called


@pytest.mark.gpu
@pytest.mark.parametrize("padding", ["left", "right", "packed"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("tokens", [320, 1024])
def test_real_kernels_in_bfloat16(device, padding, autocast, tokens):
    model = tiny("llama", device, num_hidden_layers=2, max_position_embeddings=1024)
    batch = padded_text(device, None if padding == "packed" else padding, tokens)
    batch["labels"] = batch["input_ids"]
    batch |= {"position_ids": torch.arange(tokens, device=device)[None] % 50} if padding == "packed" else {}
    exact = copy.deepcopy(model)  # in float32, since the stock cuDNN kernel gives NaN for some padded rows
    fw.patch(model if autocast else model.bfloat16(), norms=False, mlps=False)
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        with mock.patch.object(functions, "attention", side_effect=fw.attention) as ours:
            found = step(model, batch)
    assert ours.call_count == 2
    assert all(relative_error(found[name], wanted) < 0.03 for name, wanted in step(exact, batch).items())


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["stock first", "ours first"])
@pytest.mark.parametrize("through", ["patch", "attention"])
def test_other_users_of_cudnn_stay_right_and_so_do_we(device, order, through):
    """PyTorch keys cuDNN's backward plans by q, k and v, and not by the strides of the result's gradient."""
    tokens = 272 + 16 * (order == "ours first") + 32 * (through == "patch")  # a shape that no other test has planned
    q, k, v = leaves = [torch.randn(2, 4, tokens, 64, device=device).bfloat16().requires_grad_() for _ in range(3)]
    upstream = torch.randn(2, tokens, 4, 64, device=device).bfloat16()
    sdpa = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    wanted = torch.autograd.grad(sdpa(q.double(), k.double(), v.double()), leaves, upstream.transpose(1, 2).double())

    def ours():
        if through == "attention":
            return fw.attention(q, k, v, causal=True)
        module = SimpleNamespace(is_causal=True)
        return functions.instead_of_sdpa(sdpa_attention_forward, module, q, k, v, None)[0].transpose(1, 2)

    calls = [(partial(sdpa, q, k, v), upstream.transpose(1, 2).contiguous()), (ours, upstream.transpose(1, 2))]
    calls.append((ours, calls[0][1]))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for attend, grad in calls[:: 1 if order == "stock first" else -1]:
            found = torch.autograd.grad(attend(), leaves, grad)
            assert max(map(relative_error, found, wanted)) < 0.02
