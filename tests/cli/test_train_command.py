"""`fusewright train`: what it shows and writes, and what it refuses."""

import json
import os
import shutil
import sys
import time
from unittest import mock

import pytest
import torch
from rich.console import Console
from transformers import AutoTokenizer

from fusewright.train.display import Display
from fusewright.train.log import Entry, read_log
from fusewright.train.tokenizer import byte_tokenizer
from fusewright.train.trainer import rate_share
from tests.support.processes import run_python
from tests.train.support import before_call, interrupted, save_model, train, write_documents

SHORT = ("--tokens", 32, "--batch", 2, "--steps", 2)


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("data") / "documents.jsonl")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=1, max_position_embeddings=48)


def test_help_imports_no_transformers():
    calls = [f"app({args}, standalone_mode=False)" for args in (["--help"], ["train", "--help"])]
    code = ["import sys", "from fusewright.cli import app", *calls, "assert 'transformers' not in sys.modules"]
    output = run_python("-c", "; ".join(code), TERM="dumb").stdout
    assert "doctor" in output and "--resume" in output


def test_tiny_learns_and_reports(documents, tmp_path):
    output = train("--preset", "tiny", "--data", documents, "--out", tmp_path, "--steps", 20, "--batch", 2)
    assert all(text in output for text in ("0 dropped", "step 20/20", "tokens/s", "GiB", "held-out loss", "generate"))
    assert "fields used: 'text'" in output and "as the model sees it" in output
    assert "\x1b" not in output and "\r" not in output
    entries = read_log(tmp_path / "log.jsonl")
    assert [entry.step for entry in entries] == list(range(21))
    assert entries[-1].loss < 0.6 * entries[1].loss and entries[-1].held_out_loss < 0.6 * entries[0].held_out_loss
    assert entries[1].tokens_per_second is None and entries[2].tokens_per_second and entries[2].peak_memory_bytes
    assert entries[-1].learning_rate == pytest.approx(0.1 * entries[1].learning_rate)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert not any(path.is_dir() for path in tmp_path.iterdir())
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode


def test_speed_leaves_out_evaluating_and_saving(llama, documents, tmp_path):
    real, skipped = time.perf_counter, []
    with (
        mock.patch("time.perf_counter", lambda: real() + 1e6 * len(skipped)),
        before_call("fusewright.train.evaluate.Evaluation.loss", lambda: skipped.append(None), 2),
        before_call("fusewright.train.monitor.save_checkpoint", lambda: skipped.append(None)),
    ):
        train("--model", llama, "--data", documents, "--out", tmp_path, *SHORT, "--save-every", 1)
    assert len(skipped) == 2 and read_log(tmp_path / "log.jsonl")[-1].tokens_per_second > 0.1


def test_defaults_follow_the_model_and_the_data(llama, documents, tmp_path):
    output = train("--model", llama, "--data", documents, "--out", tmp_path, "--epochs", 2, "--held-out", 0)
    assert "steps of 8x48 tokens (2" in output and "Nothing is held out" in output


def test_a_default_run_of_one_step_says_how_to_train_longer(llama, tmp_path):
    args = ("--model", llama, "--data", write_documents(tmp_path / "few.jsonl", count=3), "--held-out", 0)
    output = train(*args, "--out", tmp_path / "default")
    assert "1 step of" in output and "(1 epoch)" in output and "pass --steps" in output
    assert "pass --steps" not in train(*args, "--out", tmp_path / "chosen", "--steps", 1)


def test_runs_share_a_data_cache(llama, documents, tmp_path):
    args = ("--model", llama, "--data", documents, *SHORT, "--data-cache", tmp_path / "cache")
    train(*args, "--out", tmp_path / "first")
    with mock.patch("fusewright.data.corpus.write_rows", side_effect=AssertionError("tokenised again")):
        train(*args, "--out", tmp_path / "second")


@pytest.mark.parametrize("name", ["run:100:x", "[bold]a[red]", "$\\frac$", "中文"])
def test_names_print_as_typed(name, llama, documents, tmp_path):
    model, data = shutil.copytree(llama, tmp_path / name), shutil.copy(documents, tmp_path / f"{name}.jsonl")
    output = train("--model", model, "--data", data, "--out", tmp_path / f"{name}-out", *SHORT)
    assert f"{model}: " in output and f"to {tmp_path / name}-out." in output
    console = Console(force_terminal=True, force_interactive=True, width=100)
    with console.capture() as capture, Display(console).tokenising(name):
        pass
    assert name in capture.get()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("options", [(), ("--lora",)], ids=["whole", "lora"])
def test_names_that_are_not_utf_8(options, llama, documents, tmp_path):
    name = os.fsdecode(b"caf\xe9")
    data, out = shutil.copy(documents, tmp_path / f"{name}.jsonl"), tmp_path / name
    args = ("--model", llama, "--data", data, "--out", out, *SHORT, *options, "--resume")
    interrupted(1, *args)
    assert "caf\\udce9" in train(*args)
    assert (out / "loss.png").exists() and "already" in train(*args)


def test_a_terminal_gets_a_bar():
    console = Console(force_terminal=True, force_interactive=True, width=100)
    with console.capture() as capture, Display(console).training(0, 10) as show:
        show(Entry(5, 2.5, 2.75, 1e-3, 1234.0, 2**30))
    assert "step  5/10  loss 2.5000  1,234 tokens/s  peak 1.0 GiB" in capture.get() and "━" in capture.get()


@pytest.mark.parametrize("steps", [1, 2, 3, 100])
def test_the_learning_rate_reaches_its_peak_and_never_zero(steps):
    shares = [rate_share(done, steps) for done in range(steps)]
    assert max(shares) == 1 and min(shares) >= 0.1


def test_the_byte_tokenizer_reloads_and_loses_nothing(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    tokenizer, text = AutoTokenizer.from_pretrained(tmp_path), "".join(map(chr, range(300))) + " 中文 , 😀 \n"
    ids = tokenizer(text)["input_ids"]
    assert ids == [tokenizer.bos_token_id, *text.encode()] and len(tokenizer) == 259
    assert tokenizer.decode(ids, skip_special_tokens=True) == text and tokenizer.chat_template


def test_a_preset_takes_a_folder_that_holds_only_a_tokenizer(llama, documents, tmp_path):
    AutoTokenizer.from_pretrained(llama).save_pretrained(tmp_path / "words")
    train("--preset", "tiny", "--tokenizer", tmp_path / "words", "--data", documents, "--out", tmp_path / "out", *SHORT)
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("w7")["input_ids"] == [7]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "pass --preset to pretrain"),
        ("--preset tiny --model LLAMA", "pass one of them"),
        ("--preset huge", "one of tiny"),
        ("--preset tiny --lora", "pass it with --model"),
        ("--model LLAMA --experts", "pass it with --preset"),
        ("--model LLAMA --lora-rank 4", "needs --lora"),
        ("--model LLAMA --steps 1 --epochs 1", "both set the length"),
        ("--model LLAMA --learning-rate nan", "positive number"),
        ("--model LLAMA --held-out 1", "under 1"),
        ("--model LLAMA --fsdp", "torchrun"),
        ("--model LLAMA --batch 3 --accumulate 2", "multiple of 2"),
        ("--model LLAMA --tokens 64", "the model has 48 positions"),
        ("--model LLAMA --eval-data missing.txt", "missing.txt does not exist"),
        ("--model LLAMA --column nothing", "nothing"),
        ("--model LLAMA --sft", "documents.jsonl"),
    ],
)
def test_bad_flags_are_explained_and_leave_nothing(flags, message, llama, documents, tmp_path):
    flags = [llama if flag == "LLAMA" else flag for flag in flags.split()]
    with pytest.raises((ValueError, OSError), match=message):
        train(*flags, "--data", documents, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_misplaced_folders_are_named(llama, documents, tmp_path):
    shutil.copy(documents, tmp_path)
    with pytest.raises(ValueError, match="is inside the data folder"):
        train("--model", llama, "--data", tmp_path, "--out", tmp_path / "out")
    with pytest.raises(NotADirectoryError, match="the tokens need a folder"):
        train("--model", llama, "--data", documents, "--out", tmp_path / "out", "--data-cache", documents)
    assert not (tmp_path / "out").exists()


def test_a_quantised_model_is_refused(llama, documents, tmp_path):
    config = shutil.copytree(llama, tmp_path / "int8") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"format": "int"}}))
    with pytest.raises(ValueError, match="is quantised"):
        train("--model", config.parent, "--data", documents, "--out", tmp_path / "out")


def test_tokens_beyond_the_model_are_refused(documents, tmp_path):
    model = save_model(tmp_path / "model", vocab_size=32)
    with pytest.raises(ValueError, match="the model has 32"):
        train("--model", model, "--data", documents, "--out", tmp_path / "out", *SHORT)


@pytest.mark.parametrize("resume", [(), ("--resume",)])
def test_a_foreign_folder_is_not_touched(resume, llama, documents):
    before = sorted(llama.iterdir()), llama.stat().st_mtime_ns
    for out, message in ((llama, "no training run"), (llama / "config.json", "is a file")):
        with pytest.raises(OSError, match=message):
            train("--model", llama, "--data", documents, "--out", out, *resume)
    assert (sorted(llama.iterdir()), llama.stat().st_mtime_ns) == before


@pytest.mark.parametrize(
    ("step", "advice", "correction"),
    [(1, "lower --tokens", "--tokens 16"), (2, "lower --tokens", "--tokens 16"), (12, "--resume", "--resume")],
)
def test_running_out_of_memory_does_not_block_the_advised_command(step, advice, correction, llama, documents, tmp_path):
    args = ("--model", llama, "--data", documents, "--out", tmp_path, *SHORT, "--steps", 12)
    with before_call("torch.Tensor.backward", mock.Mock(side_effect=torch.OutOfMemoryError()), step):
        with pytest.raises(ValueError, match=f"raise --accumulate.*{advice}"):
            train(*args)
    train(*args, "--accumulate", 2, *correction.split())
    assert [entry.step for entry in read_log(tmp_path / "log.jsonl")] == list(range(13))
