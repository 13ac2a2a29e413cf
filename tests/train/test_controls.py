"""The flags that `fusewright train` passes on to PEFT and Trainer, and the forms of its result."""

import json
from importlib import import_module
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from fusewright.train.log import Entry, read_log, rising_loss_notice
from fusewright.train.narrowing import rounded_at_random
from tests.support.models import tiny
from tests.train.support import (
    REPEAT,
    ROUNDING,
    assert_same_run,
    curves,
    interrupted,
    invoke,
    save_chat_tokenizer,
    save_model,
    train,
    write_chats,
    write_documents,
)


@pytest.fixture
def flags(tmp_path):
    model, data = save_model(tmp_path / "base", num_hidden_layers=1), write_documents(tmp_path / "data.jsonl")
    return ["--model", model, "--data", data, "--steps", 4, "--tokens", 16, "--batch", 2, "--held-out", 0.1]


def test_a_settings_file_shapes_the_adapter_and_flags_override_it(flags, tmp_path):
    (settings := tmp_path / "run.yaml").write_text(
        "lora: yes\r\nlora_rank: 4\r\nlora-alpha: 5\r\nlora_dropout: 0.1\r\nlora_targets: [q_proj, v_proj]\r\n"
        "learning_rate: 2e-3  # the peak\r\nwarmup: 2\r\nsteps: 9\r\ncolumn:\r\n",
        encoding="utf-8-sig",
    )
    train(*flags, "--config", settings, "--out", out := tmp_path / "out")
    config = json.loads((out / "adapter/adapter_config.json").read_text())
    assert [config[key] for key in ("r", "lora_alpha", "lora_dropout")] == [4, 5, 0.1]
    assert sorted(config["target_modules"]) == ["q_proj", "v_proj"]
    rates = [entry.learning_rate for entry in read_log(out / "log.jsonl")[1:]]
    assert rates == pytest.approx([1e-3, 2e-3, 2e-3, 2e-4])
    with pytest.raises(ValueError, match=r"--lora-alpha was 5\.0 and is now 6\.0"):
        train(*flags, "--config", settings, "--out", out, "--resume", "--lora-alpha", 6)


@pytest.mark.parametrize(
    ("text", "typed", "wanted"),
    [
        ("epochs: 3", "--steps 2", {"steps": 2, "epochs": None}),
        ("steps: 3", "--epochs 2", {"steps": None, "epochs": 2}),
        ("epochs: 3", "", {"steps": None, "epochs": 3}),
        ("dataset: a/b\nsplit: test\nmodel: c\neval_data: d", "--held-out 0.5", {"model": None, "eval_data": None}),
    ],
)
def test_a_flag_overrides_its_rival_in_a_settings_file(text, typed, wanted, documents, tmp_path):
    (settings := tmp_path / "run.yaml").write_text(text)
    with mock.patch.object(import_module("fusewright.cli.train"), "_run") as run:
        train("--config", settings, "--preset", "tiny", "--data", documents, "--out", tmp_path, *typed.split())
    assert vars(run.call_args.args[0]).items() >= (wanted | {"data": documents}).items()


@pytest.mark.parametrize(("text", "typed"), [("steps: 1\nepochs: 1", ""), ("seed: 1", "--steps 1 --epochs 1")])
def test_rivals_from_one_place_are_refused(text, typed, documents, tmp_path):
    (settings := tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ValueError, match="both set the length"):
        train("--config", settings, "--preset", "tiny", "--data", documents, "--out", tmp_path, *typed.split())


def test_a_warmup_longer_than_the_epoch_is_refused_unless_the_run_has_begun(flags, tmp_path):
    flags[4:6] = "--epochs", 0.05, "--warmup", 1000, "--out", tmp_path / "out"
    with pytest.raises(ValueError, match=r"--warmup is 1000 steps and the run has \d,"):
        train(*flags)
    with mock.patch("fusewright.train.recipe.Recipe.check_warmup"):
        interrupted(1, *flags)
    assert "after step 1" in train(*flags, "--resume")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [0.0, 1e-8, -1e-8, 3.3e-7, -2.001e-5, 6.102e-5, 6.105e-5, -0.3])
def test_random_rounding_is_right_on_average_down_to_subnormals(value, dtype):
    torch.manual_seed(0)
    rounded = rounded_at_random(torch.full((40_000,), value), dtype)
    low, high = rounded.min(), rounded.max()
    assert rounded.dtype is dtype and torch.nextafter(low, high) == high
    assert abs(rounded.double().mean() - value) <= 0.01 * float(high - low)


@pytest.mark.parametrize(
    ("text", "message"),
    [("lr: 1", "no flag --lr"), ("seed: 1\nseed: 2", "twice"), ("seed: {a: 1}", "one value"), ("a: [", "line 1")],
)
def test_a_broken_settings_file_is_named(text, message, tmp_path):
    (settings := tmp_path / "run.yaml").write_text(text)
    assert message in " ".join(train("--config", settings, code=2).replace("│", "").split())


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--lora", "--lora-targets", "q_proj,w_proj"], "no 'w_proj', only q_proj"),
        (["--lora", "--lora-targets", "lm_head"], "no 'lm_head'"),
        (["--lora-dropout", 0.1], "--lora-dropout needs --lora"),
        (["--warmup", 2.5], "whole steps"),
        (["--warmup", 5], "--warmup is 5 steps and the run has 4"),
        (["--report-to", "paper"], "--report-to paper"),
        (["--dataset", "a/b"], "either --data"),
    ],
)
def test_refusals_leave_nothing(more, message, flags, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(*flags, *more, "--out", tmp_path / "out")
    assert not (tmp_path / "out/log.jsonl").exists()


@pytest.mark.parametrize("optimizer", ["adamw_8bit", "adafactor", "sgd"])
def test_other_optimizers_resume_exactly(optimizer, flags, tmp_path):
    flags += ["--optimizer", optimizer, "--learning-rate", 1e-2, "--weight-decay", 0.1]
    train(*flags, "--out", whole := tmp_path / "whole")
    interrupted(2, *flags, "--out", out := tmp_path / "out")
    train(*flags, "--out", out, "--resume")
    assert_same_run(out, whole, REPEAT)
    assert curves(out)["held out", 4] < curves(out)["held out", 0]


def test_tensorboard_gets_the_runs_own_steps(flags, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    flags += ["--report-to", "tensorboard", "--out", out := tmp_path / "out"]
    interrupted(2, *flags)
    train(*flags, "--resume")
    found = {}
    for file in out.rglob("events.out.*"):
        scalars = events.EventAccumulator(str(file)).Reload()
        for tag, name in (("train/loss", "training"), ("eval/loss", "held out")):
            found |= {(name, event.step): event.value for event in scalars.Scalars(tag)}
    assert found == pytest.approx(curves(out))


def test_an_adapter_alone_is_written_used_and_continued(flags, tmp_path):
    first, second, rate = tmp_path / "first", tmp_path / "second", ["--learning-rate", 1e-2]
    train(*flags, *rate, "--lora", "--lora-rank", 2, "--adapter-only", "--out", first)
    assert not list(first.glob("*.safetensors")) and not (first / "config.json").exists()
    assert "already" in train(*flags, *rate, "--lora", "--lora-rank", 2, "--adapter-only", "--out", first, "--resume")
    assert invoke("generate", first, "--prompt", "w11 w12", "--max-new-tokens", 2, notices=False).strip()

    train("--model", first, *flags[2:], *rate, "--out", second)
    assert curves(second)["held out", 0] == pytest.approx(curves(first)["held out", 4], rel=ROUNDING)
    assert curves(second)["held out", 4] < curves(second)["held out", 0]
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(flags[1]), second / "adapter").cpu()
    ids = torch.arange(10, 20)[None]
    assert adapted.peft_config["default"].r == 2
    merged = AutoModelForCausalLM.from_pretrained(second)
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("lora", [[], ["--lora"]], ids=["full", "lora"])
def test_the_result_has_the_bases_dtype_and_keeps_small_updates(lora, flags, tmp_path):
    tiny(num_hidden_layers=1).bfloat16().save_pretrained(base := flags[1])
    train(*flags, *lora, "--out", out := tmp_path / "out")
    before, after = (load_file(folder / "model.safetensors") for folder in (base, out))
    assert {weight.dtype for weight in after.values()} == {torch.bfloat16}
    assert AutoModelForCausalLM.from_pretrained(out).dtype is torch.bfloat16
    if not lora:
        train(*flags, "--save-float32", "--out", wide := tmp_path / "wide")
        exact = load_file(wide / "model.safetensors")
        wanted, found = (
            torch.cat([(weights[name].float() - before[name]).flatten() for name in before])
            for weights in (exact, after)
        )
        assert float(found @ wanted / (wanted @ wanted)) == pytest.approx(1, abs=0.1)


def test_a_data_set_by_name_trains_as_its_file_does(flags, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "words").mkdir()
    write_documents(folder / "train.jsonl")
    train(*flags, "--out", wanted := tmp_path / "wanted")
    flags[2:4] = "--dataset", folder
    interrupted(2, *flags, "--out", out := tmp_path / "out")
    train(*flags, "--out", out, "--resume")
    assert_same_run(out, wanted, REPEAT)
    with pytest.raises(ValueError, match='Unknown split "test"'):
        train(*flags, "--split", "test", "--out", tmp_path / "other")


def test_a_run_says_that_it_has_diverged(flags, tmp_path):
    assert "has diverged" in train(*flags, "--learning-rate", 3, "--out", tmp_path / "out")
    assert "fewer steps" in rising_loss_notice([Entry(0, None, 2.0), Entry(1, 2.0), Entry(2, 0.1, 3.0)])
    assert rising_loss_notice([Entry(0, None, 2.0), Entry(1, 1.0), Entry(2, 3.0, 1.9)]) is None
    assert rising_loss_notice([Entry(1, 2.0), Entry(2, 2.4)]) is None
    assert "diverged" in rising_loss_notice([Entry(0, None, 2.0), Entry(1, 6.0), Entry(2, 70.0, 1.9)])


def test_one_settings_file_starts_an_adapter_and_continues_it(flags, tmp_path):
    (settings := tmp_path / "run.yaml").write_text(
        "lora: true\nlora_rank: 4\nlora_targets: all-linear\nreport_to: none"
    )
    train(*flags, "--config", settings, "--adapter-only", "--out", first := tmp_path / "first")
    train("--model", first, *flags[2:], "--config", settings, "--out", tmp_path / "second")
    assert json.loads((tmp_path / "second/adapter/adapter_config.json").read_text())["r"] == 4


@pytest.mark.parametrize("target", ["q_proj", "lm_head"])
def test_another_tools_adapter_keeps_its_embedding_and_unties_what_it_adapts(target, flags, tmp_path):
    tiny(num_hidden_layers=1, tie_word_embeddings=True).save_pretrained(base := flags[1])
    theirs = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(target_modules=[target]))
    theirs.get_input_embeddings().weight.data.mul_(2)
    theirs.save_pretrained(folder := tmp_path / "theirs", save_embedding_layers=True)
    train("--model", folder, *flags[2:], "--learning-rate", 1e-2, "--out", out := tmp_path / "out")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), out / "adapter").cpu()
    ids, merged = torch.arange(10, 20)[None], AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, rtol=1e-4, atol=1e-4)


def test_an_adapter_names_its_base_in_full_and_takes_no_new_tokens(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny(num_hidden_layers=1, vocab_size=259).save_pretrained("base")
    train("--model", "base", *flags[2:], "--lora", "--adapter-only", "--out", "first")
    config = json.loads((tmp_path / "first/adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str((tmp_path / "base").resolve())
    chats = "--data", write_chats(tmp_path / "chats.jsonl"), "--sft", "--tokenizer", save_chat_tokenizer("words")
    with pytest.raises(ValueError, match="has no rows"):
        train("--model", "first", *chats, "--out", "second")
