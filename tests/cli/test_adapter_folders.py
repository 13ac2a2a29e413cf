"""A PEFT adapter's folder in place of a model."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from fusewright.cli import models
from tests.support.blocks import with_lora
from tests.support.quantised import text
from tests.support.words import words
from tests.train.support import END, chat, invoke, save_chat_model, save_model, train, write_records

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
