"""Neither the user's files nor a finished run are lost, and `--resume` notices what has changed or is damaged."""

import errno
import json
import shutil
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.train.support import (
    REPEAT,
    STEP_END,
    assert_same_run,
    before_call,
    contents,
    interrupted,
    train,
    write_documents,
)

TRAINS = "fusewright.train.trainer.RecipeTrainer.train"


@pytest.fixture(scope="module")
def args(llama, documents):
    return "--model", llama, "--data", documents, "--steps", 4, "--tokens", 32, "--batch", 2, "--resume"


@pytest.fixture(scope="module")
def runs(args, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    interrupted(2, *args, "--out", root / "unfinished")
    train(*args, "--out", root / "finished")
    train(*args, "--lora", "--out", root / "lora")
    return root


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return {folder / name: b"mine" for name in names}


def no_training():
    return mock.patch(TRAINS, side_effect=AssertionError("it trained"))


def test_only_the_runs_own_files_are_removed(args, runs, tmp_path):
    out = shutil.copytree(runs / "unfinished", tmp_path / "out")
    (store,) = (path.name for path in (out / "tokens").iterdir() if path.is_dir())
    mine = contents(shutil.copytree(out / "checkpoints/step-2", out / "checkpoints/step-2-best"))
    steps = (f"checkpoints/step-{step}/notes.txt" for step in (1, 2, 3, 4, 99))
    mine |= put(out, *steps, "checkpoints/a.pt", "tokens/a.txt", f"tokens/{store}/a.txt", "vocab.txt", "README.md")
    for _ in range(2):
        train(*args, "--out", out, "--save-every", 1)
        left = contents(out)
        assert mine.items() <= left.items()
        assert {path.parent for path in left.keys() - mine.keys()} == {out}
    assert_same_run(out, runs / "finished", REPEAT)


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json", "adapter/README.md", "log.jsonl", "loss.png"])
def test_a_file_in_the_way_is_named_before_training(name, args, tmp_path):
    with pytest.raises(KeyError), mock.patch(TRAINS, side_effect=KeyError):
        train(*args, "--lora", "--out", tmp_path)
    mine = put(tmp_path, name)
    with no_training(), pytest.raises(FileExistsError, match=name):
        train(*args, "--lora", "--out", tmp_path)
    assert mine.items() <= contents(tmp_path).items()


def test_a_failed_start_keeps_what_was_put_among_the_tokens(args, tmp_path):
    def fail():
        put(tmp_path, "tokens/words.lock")
        raise ValueError("bad data")

    with before_call("fusewright.train.run.prepare_corpus", fail), pytest.raises(ValueError, match="bad data"):
        train(*args, "--out", tmp_path)
    assert (tmp_path / "tokens/words.lock").exists()


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("writer", ["transformers.PreTrainedModel.save_pretrained", "matplotlib.figure.Figure.savefig"])
def test_a_failed_last_write_is_finished_without_training(writer, lora, args, runs, tmp_path):
    args = (*args, "--out", tmp_path, *["--lora"] * lora)
    with mock.patch(writer, side_effect=OSError(errno.ENOSPC, "No space left on device")):
        with pytest.raises(OSError, match=r"No space left.*--resume"):
            train(*args)
    with no_training():
        assert "after step 4" in train(*args)
    assert_same_run(tmp_path, runs / ("lora" if lora else "finished"), REPEAT)
    assert not (tmp_path / "checkpoints").exists()


def test_a_file_that_comes_in_the_way_while_training_loses_nothing(args, runs, tmp_path):
    with before_call(STEP_END, lambda: put(tmp_path, "tokenizer.json")), pytest.raises(OSError, match="tokenizer"):
        train(*args, "--out", tmp_path)
    assert (tmp_path / "tokenizer.json").rename(tmp_path / "mine.json").read_text() == "mine"
    with no_training():
        train(*args, "--out", tmp_path)
    assert_same_run(tmp_path, runs / "finished", REPEAT)


def test_a_disk_that_is_too_small_is_found_before_training(args, llama, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=(llama / "model.safetensors").stat().st_size)
    with mock.patch("shutil.disk_usage", return_value=usage), no_training(), pytest.raises(OSError, match="disk space"):
        train(*args, "--out", tmp_path)


def test_generation_settings_that_transformers_would_not_save_are_kept(args, llama, tmp_path):
    model, settings = shutil.copytree(llama, tmp_path / "model"), {"temperature": 0.6, "length_penalty": 2.0}
    (model / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": 0}))
    train(*args, "--model", model, "--out", tmp_path / "out")
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config.to_dict()
    assert (settings | {"eos_token_id": [0, 2]}).items() <= found.items()


@pytest.mark.parametrize("state", ["unfinished", "finished"])
def test_resume_compares_the_whole_model_and_the_data(state, args, runs, llama, documents, tmp_path):
    out = shutil.copytree(runs / state, tmp_path / "out")
    nudged, rotated = (shutil.copytree(llama, tmp_path / name) for name in ("nudged", "rotated"))
    weights = load_file(llama / "model.safetensors")
    weights["model.embed_tokens.weight"][7, 3] *= 1 + 1e-6
    save_file(weights, nudged / "model.safetensors", {"format": "pt"})
    config = json.loads((llama / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 5.0
    (rotated / "config.json").write_text(json.dumps(config))
    for change, cause in (
        (("--model", nudged), "the model's weights"),
        (("--model", rotated), r"rope_theta in the model's config \(--model\) was 10000.0 and is now 5.0"),
        (("--data", write_documents(tmp_path / "other.jsonl", seed=1)), "the data"),
        (("--tokenizer", "bytes"), "the tokenizer"),
    ):
        with no_training(), pytest.raises(ValueError, match=cause):
            train(*args, *change, "--out", out)
    with no_training(), pytest.raises(ValueError, match="--steps was 4"):
        train(*args[:4], *args[6:], "--out", out)

    AutoModelForCausalLM.from_pretrained(llama).save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    moved = ("--model", tmp_path / "sharded", "--tokenizer", llama, "--data", shutil.copy(documents, tmp_path))
    train(*args, *moved, "--out", out)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: path.unlink()], ids=["changed", "deleted"])
@pytest.mark.parametrize(
    ("run", "name"),
    [
        ("unfinished", "checkpoints/step-2/rank-0.safetensors"),
        ("unfinished", "checkpoints/step-2/checkpoint.json"),
        ("finished", "model.safetensors"),
        ("lora", "adapter/adapter_model.safetensors"),
    ],
)
def test_damaged_weights_are_named(run, name, harm, args, runs, tmp_path):
    harm((out := shutil.copytree(runs / run, tmp_path / "out")) / name)
    with no_training(), pytest.raises((ValueError, OSError), match=r"step-2|safetensors") as caught:
        train(*args, *["--lora"] * (run == "lora"), "--out", out)
    assert "damaged" in str(caught.value) or f"{name} is missing" in str(caught.value)
