"""The trained model is whole, can stop, and has learned all that `--lora` should reach."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from fusewright.train.targets import keeps_bias_with_rows
from tests.support.models import tiny, watch_logits
from tests.support.tiny_models import tiny_config
from tests.train.support import (
    END,
    GPU,
    REPEAT,
    ROUNDING,
    START,
    assert_same_run,
    chat,
    curves,
    in_bfloat16,
    interrupted,
    save_chat_model,
    save_chat_tokenizer,
    train,
    write_chats,
)

CHAT = chat("Jam?", "Top shelf.")
SHORT = ("--sft", "--tokens", 64, "--steps", 2, "--learning-rate", 1e-2)


@pytest.fixture
def chats(tmp_path):
    return write_chats(tmp_path / "chats.jsonl", CHAT)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def ids_of(folder, messages=CHAT, **options):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, return_tensors="pt", **options).input_ids


@torch.no_grad()
def assert_adapter_equals_merged(base, out):
    model, merged, ids = load(base), load(out), ids_of(out)
    if (rows := len(merged.get_input_embeddings().weight)) != len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(rows)
    stock, wanted = model(ids).logits, merged(ids).logits
    found = PeftModel.from_pretrained(model, out / "adapter")(ids).logits
    assert (found - wanted).norm() < (0.2 if GPU else 1e-4) * (stock - wanted).norm()


@pytest.mark.parametrize("subject", ["whole", "lora", "preset"])
def test_the_result_stops_where_its_turn_ends(subject, chats, tmp_path):
    """The base has never trained its markers, so their rows are zero."""
    base, out = save_chat_model(tmp_path / "base", num_hidden_layers=1, tie_word_embeddings=False), tmp_path / "out"
    model = load(base)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[259:] = 0
    model.get_output_embeddings().weight.data *= 10  # LoRA leaves it frozen, so it must allow confident answers
    model.save_pretrained(base)
    flags = {"whole": ("--model", base), "lora": ("--model", base, "--lora")}
    flags["preset"] = ("--preset", "tiny", "--tokenizer", base)
    train(*flags[subject], "--data", chats, *SHORT, "--steps", 40, "--out", out)
    prompt = ids_of(out, CHAT[:1], add_generation_prompt=True)
    reply = load(out).generate(prompt, do_sample=False, max_new_tokens=20)[0, prompt.shape[1] :]
    assert reply.tolist() == [*b"Top shelf.", END]


@pytest.mark.parametrize("rows", [320, 259], ids=["inside", "beyond"])
@pytest.mark.parametrize(("model_type", "tied"), [("llama", True), ("llama", False), ("gemma2", True), ("phi", False)])
def test_lora_trains_the_rows_of_the_templates_tokens(model_type, tied, rows, chats, tmp_path):
    shape = {"tie_word_embeddings": tied, "vocab_size": rows, "pad_token_id": START if rows > START else None}
    base, out = save_chat_model(tmp_path / "base", model_type, num_hidden_layers=2, **shape), tmp_path / "out"
    args = ("--model", base, "--data", chats, *SHORT, "--lora", "--resume")
    with watch_logits() as counts:
        output = train(*args, "--out", out)
    assert counts.fused and not counts.built
    if model_type == "phi" and not keeps_bias_with_rows():
        assert "cannot adapt this model's head" in output
        return assert_adapter_equals_merged(base, out)
    before, after = load(base).bfloat16().float() if GPU else load(base), load(out)
    before.resize_token_embeddings(max(rows, END + 1))
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        moved = (getattr(after, layer)().weight - getattr(before, layer)().weight).abs().amax(1) > 3e-3
        assert moved[START] and not moved[:256].any()
    assert moved[END]
    assert_adapter_equals_merged(base, out)
    interrupted(1, *args, "--out", tmp_path / "resumed")
    train(*args, "--out", tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", out, REPEAT)


def test_trained_rows_are_float32_beside_frozen_bfloat16(chats, tmp_path):
    base, out = save_chat_model(tmp_path / "base", "gpt_oss", num_hidden_layers=2), tmp_path / "out"
    tiny("gpt_oss", num_hidden_layers=2).bfloat16().save_pretrained(base)
    with in_bfloat16():
        train("--model", base, "--data", chats, *SHORT, "--lora", "--out", out)
    assert {weight.dtype for weight in load_file(out / "adapter/adapter_model.safetensors").values()} == {torch.float32}
    assert {weight.dtype for weight in load_file(out / "model.safetensors").values()} == {torch.bfloat16}


def test_markers_beyond_the_embedding_get_rows_without_lora(chats, tmp_path):
    base, out = save_chat_model(tmp_path / "base", num_hidden_layers=1, vocab_size=259), tmp_path / "out"
    assert "grows to 262 rows" in train("--model", base, "--data", chats, *SHORT, "--out", out)
    assert load(out)(ids_of(out)).logits.shape[-1] == 262


def test_an_adapter_for_plain_text_holds_no_rows(llama, documents, tmp_path):
    train("--model", llama, "--data", documents, "--lora", "--steps", 1, "--tokens", 32, "--out", tmp_path)
    assert all("lora_" in name for name in load_file(tmp_path / "adapter/adapter_model.safetensors"))


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss", "granitemoe", "llama4_text"])
def test_lora_reaches_stacked_experts(model_type, chats, tmp_path):
    base, out = save_chat_model(tmp_path / "base", model_type), tmp_path / "out"
    train("--model", base, "--data", chats, *SHORT, "--lora", "--out", out)
    before, after = load(base).state_dict(), load(out).state_dict()
    moved = [(after[name] - weight).abs().max() > 3e-3 for name, weight in before.items() if weight.dim() == 3]
    assert moved and all(moved)
    assert_adapter_equals_merged(base, out)


@pytest.mark.skipif(GPU, reason="transformers' DBRX fails in bfloat16 under a GPU's autocast")
def test_what_peft_cannot_adapt_is_named(chats, tmp_path):
    base = save_chat_model(tmp_path / "base", "dbrx")
    output = train("--model", base, "--data", chats, *SHORT, "--lora", "--out", tmp_path / "out")
    assert "cannot adapt this model's experts" in output


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize(
    ("model_type", "tied", "rows"),
    [("gemma3", True, 320), ("qwen3_5", False, 320), ("qwen3_5", True, 259), ("mllama", False, 320)],
)
def test_a_vision_language_checkpoint_stays_whole(model_type, tied, rows, lora, chats, tmp_path):
    base, out, tying = tmp_path / "base", tmp_path / "out", {"tie_word_embeddings": tied}
    torch.manual_seed(0)
    dtype = torch.float32 if lora else torch.bfloat16  # an exact merge can be compared with its adapter
    config = tiny_config(model_type, **tying, text_config=tying | {"vocab_size": rows})
    AutoModelForImageTextToText.from_config(config, dtype=dtype).save_pretrained(base)
    (save_chat_tokenizer(base) / "preprocessor_config.json").write_text('{"image_mean": [0.4, 0.5, 0.6]}')
    train("--model", base, "--data", chats, "--eval-data", chats, *SHORT, *["--lora"] * lora, "--out", out)

    before, after = (load_file(folder / "model.safetensors") for folder in (base, out))
    tower = [name for name in before if "vis" in name or "multi_modal" in name or "cross_attn" in name]
    assert before.keys() == after.keys() and tower
    assert all(torch.equal(before[name].float(), after[name].float()) for name in tower)
    kinds = [json.loads((folder / "config.json").read_text())["architectures"] for folder in (base, out)]
    assert kinds[0] == kinds[1] and "image_mean" in (out / "preprocessor_config.json").read_text()
    whole, ids = AutoModelForImageTextToText.from_pretrained(out, dtype=torch.float32), ids_of(out)
    answer = ids_of(out, CHAT[:1], add_generation_prompt=True).shape[1]
    loss = torch.nn.functional.cross_entropy(whole(input_ids=ids).logits[0, answer - 1 : -1], ids[0, answer:])
    assert loss.item() == pytest.approx(curves(out)["held out", 2], rel=10 * ROUNDING)
    assert END in whole.generation_config.eos_token_id
    if lora:
        adapter = load_file(out / "adapter/adapter_model.safetensors")
        assert all(weight.any() for weight in adapter.values()), "an adapter that text never reached is still zero"
        assert_adapter_equals_merged(base, out)
