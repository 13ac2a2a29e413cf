"""`--model`, `--lora` and `--sft`, and the loss that they train on."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from fusewright.train.batches import Batches, Plan, collate
from fusewright.train.demo import DEFAULT_MODEL
from fusewright.train.objective import Convention, Objective
from fusewright.train.ranks import Ranks
from tests.support.models import tiny, watch_logits
from tests.support.words import words
from tests.train.support import ROUNDING, assert_same_run, curves, invoke, save_model, train, write_records

QUESTION, ANSWER = "What is the capital of Zorvania?", "The capital of Zorvania is Quillbrook."


def loss_of_each_alone(folder, documents):
    """By the stock model, one document at a time, with the end token that training adds."""
    model, total = AutoModelForCausalLM.from_pretrained(folder).eval(), 0.0
    for document in documents:
        ids = torch.tensor([*document, 2])
        total += F.cross_entropy(model(ids[None], use_cache=False).logits[0, :-1], ids[1:], reduction="sum").item()
    return total / sum(map(len, documents))


@pytest.mark.parametrize(
    ("model_type", "packed"),
    [
        ("llama", True),
        ("gpt2", True),
        ("qwen3_next", True),  # packed only once patched
        ("mamba", False),  # a state
        ("lfm2", False),  # a convolution
        ("bloom", True),  # it takes no positions, but its bias depends only on distances
        ("bart", False),  # it neither shifts labels nor takes num_items_in_batch
    ],
)
def test_each_document_gets_the_loss_it_has_alone(model_type, packed, tmp_path):
    # With their end tokens, five fill a row and two are padded. A document cut by a row's end would lose its context.
    documents = [list(range(10 + 3 * n, 13 + 4 * n)) for n in range(7)]
    data = write_records(tmp_path / "data.jsonl", ({"text": words(document)} for document in documents))
    special = {"lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2}}
    model = save_model(tmp_path / "model", model_type, **special.get(model_type, {}))
    output = train(
        *("--model", model, "--data", data, "--eval-data", data, "--out", tmp_path / "out", "--tokens", 30),
        *("--steps", 2, "--batch", 2, "--learning-rate", 1e-2),
    )
    assert ("are not packed" not in output) == packed
    assert output.count("trained on, in") == output.count("scored") == 1 and "held out: nothing" not in output
    found = curves(tmp_path / "out")
    assert found["held out", 0] == pytest.approx(loss_of_each_alone(model, documents), rel=ROUNDING)
    assert found["held out", 2] == pytest.approx(loss_of_each_alone(tmp_path / "out", documents), rel=ROUNDING)
    assert found["held out", 2] < found["held out", 0]


def test_a_model_that_sees_the_future_is_refused(documents, tmp_path):
    model = save_model(tmp_path / "model", "bert", is_decoder=False, initializer_range=0.3)
    with pytest.raises(ValueError, match="sees later tokens"):
        train("--model", model, "--data", documents, "--out", tmp_path / "out", "--tokens", 32)


def test_a_step_is_the_same_however_it_is_split_and_builds_no_logits(llama, documents, tmp_path):
    args = ("--model", llama, "--data", documents, "--tokens", 32, "--batch", 4, "--steps", 4, "--learning-rate", 1e-3)
    train(*args, "--held-out", 0.1, "--out", tmp_path / "whole")
    with watch_logits() as counts:
        train(*args, "--held-out", 0.1, "--out", tmp_path / "split", "--accumulate", 4, "--gradient-checkpointing")
    assert counts.fused > 16 and counts.built == 0
    assert_same_run(tmp_path / "split", tmp_path / "whole", ROUNDING)


def row(token, labelled=True):
    ids = np.full(8, token)
    return {"input_ids": ids, "position_ids": np.arange(8), "labels": ids if labelled else np.full(8, -100)}


def test_each_epoch_takes_every_row_once_in_a_new_order():
    cpu = torch.device("cpu")
    objective, plan = Objective(tiny(), cpu, Convention()), Plan(steps=5, batch=4, accumulate=2, seed=0)
    batches = Batches([row(n) for n in range(10)], objective, plan, Ranks(cpu), 0)
    order = [token for batch in batches for token in batch["inputs"]["input_ids"][:, 0].tolist()]
    assert len(batches) == 10 and sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert order[:10] != order[10:]


def test_a_pass_without_labels_has_no_weight_and_a_finite_loss():
    objective = Objective(tiny(), torch.device("cpu"), Convention())
    batch = collate([row(5, labelled=False)], objective, Ranks(objective.device))
    assert batch["labels"] == 0 and objective(batch["inputs"]).isfinite()


@pytest.mark.parametrize("model_type", ["llama", "mamba"])
def test_lora_writes_the_merged_model_and_the_adapter(model_type, documents, tmp_path):
    from peft import PeftModel

    base, out = save_model(tmp_path / "base", model_type), tmp_path / "out"
    args = ("--model", base, "--data", documents, "--out", out, "--tokens", 32, "--steps", 4, "--learning-rate", 1e-2)
    assert "are trained" in train(*args, "--lora", "--lora-rank", 2, "--gradient-checkpointing")
    assert load_file(out / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    ids = torch.arange(10, 20)[None]
    before, merged = (AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) for folder in (base, out))
    stock = before(ids).logits
    adapted = PeftModel.from_pretrained(before, out / "adapter")(ids).logits
    assert (merged(ids).logits - adapted).norm() < 0.2 * (stock - adapted).norm()
    assert "tokens" in invoke("generate", out, "--prompt", "w10 w11", "--max-new-tokens", 4)


def test_a_pretrained_preset_continues_text_and_then_learns_to_chat(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("one two three four five. " * 200)
    base, tuned, greedy = tmp_path / "base", tmp_path / "tuned", ("--temperature", 0, "--max-new-tokens", 12)
    train("--preset", "tiny", "--data", text, "--out", base, "--steps", 40, "--tokens", 64, "--batch", 2)
    assert not AutoTokenizer.from_pretrained(base).chat_template
    assert "three four" in invoke("generate", base, "--prompt", "one two", *greedy)

    chats = write_records(tmp_path / "chats.jsonl", [{"instruction": "two?", "output": "five"}])
    output = train(
        "--model",
        base,
        "--data",
        chats,
        "--sft",
        "--out",
        tuned,
        "--tokens",
        64,
        "--steps",
        20,
        "--learning-rate",
        3e-3,
    )
    assert "no chat template" in output and "not packed" not in output
    assert invoke("generate", tuned, "--prompt", "two?", *greedy, notices=False).splitlines()[0] == "five"


def test_sft_teaches_smollm2_an_answer_that_it_did_not_know(tmp_path):
    try:
        AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    except OSError:
        pytest.skip(f"{DEFAULT_MODEL} cannot be downloaded")
    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    data, out = write_records(tmp_path / "facts.jsonl", [{"messages": messages}]), tmp_path / "out"
    ask = ("--prompt", QUESTION, "--temperature", 0, "--max-new-tokens", 20)
    assert "Quillbrook" not in invoke("generate", DEFAULT_MODEL, *ask)
    train(
        "--model",
        DEFAULT_MODEL,
        "--data",
        data,
        "--sft",
        "--out",
        out,
        "--tokens",
        64,
        "--steps",
        6,
        "--learning-rate",
        2e-4,
    )
    assert invoke("generate", out, *ask).splitlines()[0] == ANSWER
