"""A PEFT adapter's folder in place of a model."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import fusewright as fw
from fusewright.cli import models
from tests.support.blocks import with_lora
from tests.support.quantised import distances, logits, text
from tests.support.tiny_models import tiny_config
from tests.support.words import words
from tests.train.support import (
    END,
    chat,
    curves,
    invoke,
    save_chat_model,
    save_chat_tokenizer,
    save_model,
    train,
    write_chats,
    write_records,
)

IDS, SCORING = text(shape=(100,)), "--data a.txt --tokens 20 --device cpu".split()


@pytest.fixture(autouse=True)
def adapted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("base", num_hidden_layers=2)
    Path("a.txt").write_text(words(IDS.tolist()))
    model = with_lora(AutoModelForCausalLM.from_pretrained("base"), modules_to_save=["norm"]).eval()
    model.save_pretrained("adapter")
    return model


def test_each_command_gives_what_peft_gives(adapted):
    windows = IDS.view(-1, 20)
    wanted = [math.exp(adapted(input_ids=some, labels=some).loss.item()) for some in (windows, windows[2:4])]
    found = [float(invoke("perplexity", name, *SCORING, notices=False).split()[1]) for name in ("adapter", "base")]
    assert found[0] == pytest.approx(wanted[0], rel=1e-4) != found[1]

    output = invoke("quantize", "adapter", *SCORING, "--out", "out", "--windows", 2, "--eval-windows", 2)
    before, after = map(float, re.search(r"Perplexity (\S+) in float and (\S+) in int8", output).groups())
    assert before == pytest.approx(wanted[1], rel=1e-4) and after == pytest.approx(before, rel=0.05)

    new = adapted.generate(input_ids=torch.tensor([[10]]), max_new_tokens=4, do_sample=False)[0, 1:]
    options = "--prompt w10 --max-new-tokens 4 --temperature 0 --device cpu".split()
    assert invoke("generate", "adapter", *options, notices=False).split() == words(new.tolist()).split()


def test_the_adapter_that_train_wrote_is_its_merged_model_and_stops_as_that_does():
    save_chat_model("chat", vocab_size=264, num_hidden_layers=1)
    data = write_records(Path("chats.jsonl"), [{"messages": chat(f"q{n}", "a")} for n in range(8)])
    train("--model", "chat", "--data", data, "--sft", "--lora", "--steps", 2, "--out", "run", "--device", "cpu")
    found, wanted = (models.load_model(name, torch.device("cpu"), None) for name in ("run/adapter", "run"))
    torch.testing.assert_close(found.state_dict(), wanted.state_dict())
    assert END in found.generation_config.eos_token_id


def save_vision_model(kind="qwen3_5", tied=False, rows=320):
    torch.manual_seed(0)
    tying = {"tie_word_embeddings": tied}
    config = tiny_config(kind, **tying, text_config=tying | {"vocab_size": rows})
    AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained("vision")
    save_chat_tokenizer("vision")
    data = write_chats(Path("chats.jsonl"))
    return "--data", data, "--eval-data", data, "--sft", "--steps", 2, "--learning-rate", 1e-2, "--device", "cpu"


def load_whole(folder):
    return AutoModelForImageTextToText.from_pretrained(folder)


@pytest.mark.parametrize("more", [[], ["--4bit"]], ids=["float", "4-bit"])
def test_pefts_adapter_of_a_whole_vision_model_is_continued(more):
    flags = save_vision_model()
    if more:
        pytest.importorskip("bitsandbytes")
    with_lora(load_whole("vision")).save_pretrained("theirs")
    train("--model", "theirs", *flags, *more, "--out", "run")
    assert curves(Path("run"))["held out", 2] < curves(Path("run"))["held out", 0]
    before, after = (load_file(f"{folder}/adapter_model.safetensors") for folder in ("theirs", "run/adapter"))
    assert before.keys() == after.keys() and any("visual" in key for key in before)
    assert all(torch.equal(before[key], after[key]) == ("visual" in key) for key in before)
    wanted = PeftModel.from_pretrained(load_whole("vision"), "run/adapter", torch_device="cpu").merge_and_unload()
    torch.testing.assert_close(load_whole("run").state_dict(), wanted.state_dict())


def test_an_adapter_of_the_tower_alone_is_not_trained_on_text():
    flags = save_vision_model()
    with_lora(load_whole("vision"), target_modules=["qkv"], modules_to_save=["merger"]).save_pretrained("theirs")
    with pytest.raises(ValueError, match="only layers that text never reaches"):
        train("--model", "theirs", *flags, "--out", "run")


@pytest.mark.parametrize(
    ("kind", "tied", "rows"), [("qwen3_5", False, 259), ("qwen3_5", True, 259), ("mllama", False, 320)]
)
def test_our_adapter_of_a_vision_models_text_part_serves_as_its_merged_model(kind, tied, rows):
    """With 259 rows, the adapter grows the embedding and the head."""
    train("--model", "vision", *save_vision_model(kind, tied, rows), "--lora", "--out", "run")
    merged, found = load_whole("run"), models.load_model("run/adapter", torch.device("cpu"), None, whole=True)
    torch.testing.assert_close(found.state_dict(), merged.state_dict())
    assert found.config.get_text_config().vocab_size == merged.config.get_text_config().vocab_size

    options = "--prompt Jam? --max-new-tokens 4 --temperature 0 --device cpu".split()
    answers = [invoke("generate", name, *options, notices=False) for name in ("run/adapter", "run")]
    assert answers[0] == answers[1]
    if rows > END:
        assert answers[0] != invoke("generate", "vision", *options, notices=False)
    else:
        assert answers[0].strip()
        with pytest.raises(ValueError, match="holds token 261, but the model has 259"):
            invoke("generate", "vision", *options)

    invoke("quantize", "run/adapter", *SCORING, "--out", "out", "--windows", 2, "--eval-windows", 0)
    quantised, ids = fw.load_quantized("out"), text().clamp(max=200)
    assert type(quantised) is type(merged) and END in quantised.generation_config.eos_token_id
    assert distances(logits(quantised, ids), logits(merged, ids)).median() < 0.05


@pytest.mark.parametrize(
    ("loader", "targets"), [(AutoModelForImageTextToText, ["qkv"]), (AutoModelForCausalLM, ["up_proj", "lm_head"])]
)
def test_an_adapter_of_the_tower_or_of_a_tied_head_is_merged_into_the_whole(loader, targets):
    save_vision_model(tied=True)
    with_lora(theirs := loader.from_pretrained("vision"), target_modules=targets).save_pretrained("theirs")
    models.load_model("theirs", torch.device("cpu"), None, whole=True).save_pretrained("merged")
    merged, ids = load_whole("merged"), text().clamp(max=200)
    torch.testing.assert_close(logits(merged, ids), logits(theirs.eval(), ids), rtol=1e-4, atol=1e-4)
    towers = [model.model.visual.blocks[0].attn.qkv.weight for model in (merged, load_whole("vision"))]
    assert torch.equal(*towers) == ("qkv" not in targets) != merged.config.tie_word_embeddings


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("pickle", "pickles are not read"),
        ("no base", "names no base model"),
        ("moved base", "needs its base model.*base_model_name_or_path"),
        ("another base", "cannot merge the adapter adapter into base"),
        ("a missing tensor", "missing adapter keys"),
    ],
)
def test_faults_are_named(fault, message):
    weights, settings = Path("adapter/adapter_model.safetensors"), Path("adapter/adapter_config.json")
    if fault == "pickle":
        weights.rename(weights.with_suffix(".bin"))
    elif fault == "another base":
        save_model("base", num_hidden_layers=2, intermediate_size=48)
    elif fault == "a missing tensor":
        tensors = load_file(weights)
        del tensors[next(name for name in tensors if "lora_B" in name)]
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, weights)
    else:
        base = None if fault == "no base" else "./moved/away"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"base_model_name_or_path": base}))
    with pytest.raises((ValueError, OSError), match=message):
        invoke("perplexity", "adapter", *SCORING)
