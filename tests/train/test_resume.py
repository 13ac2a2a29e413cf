"""A run that is killed, interrupted or broken continues to the losses of one that was not."""

import multiprocessing
import pickle
import shutil
import signal
from unittest import mock

import pytest
import torch

from fusewright.train.objective import Objective
from fusewright.train.scratch import latest_step
from tests.train.support import (
    GPU,
    REPEAT,
    STEP_END,
    assert_same_run,
    before_call,
    contents,
    curves,
    interrupted,
    invoke,
    killed,
    save_model,
    train,
    write_documents,
)

SCHEDULE = ("--steps", 6, "--tokens", 64, "--batch", 2, "--save-every", 2, "--eval-every", 3, "--held-out", 0.05)
# The function before which the process dies, which of its calls, and the checkpoint that must then be the newest.
MOMENTS = {
    "while tokenising": (("fusewright.data.corpus.write_rows", 2, ""), 0),
    "before any checkpoint": ((STEP_END, 2, ""), 0),
    "between checkpoints": ((STEP_END, 4, ""), 2),
    "with a checkpoint half written": (("fusewright.train.checkpoint.write_versioned", 2, ""), 2),
    "with a checkpoint not yet published": (("fusewright.train.checkpoint.publish", 2, ""), 2),
    "while the old checkpoint is removed": (("os.unlink", 1, "rank-0.safetensors"), 4),
    "with the last weights half written": (("fusewright.train.checkpoint.write_versioned", 3, ""), 4),
    "while the model is written": (("fusewright.quant.checkpoint.folder.flush", 1, ""), 6),
    "while the model is moved in": (("os.replace", 3, ".fusewright-ready"), 6),
    "before the run is marked finished": (("fusewright.train.folder.RunFolder.record", 1, "finished"), 6),
    "while tidying": (("fusewright.train.folder.RunFolder.tidy", 1, ""), 6),
}


@pytest.fixture(scope="module")
def unbroken(documents, tmp_path_factory):
    args, out = ("--preset", "tiny", "--experts", "--data", documents, *SCHEDULE), tmp_path_factory.mktemp("unbroken")
    train(*args, "--out", out)
    return args, out


@pytest.fixture(scope="module")
def stopped(unbroken, tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    output = interrupted(3, *unbroken[0], "--out", out)
    assert "Step 3 is saved" in output and "--resume" in output
    return out


@pytest.fixture
def copy(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "copy")


def test_generating_from_an_unfinished_run_points_to_resume(stopped):
    with pytest.raises(FileNotFoundError, match="unfinished; repeat its train command with --resume"):
        invoke("generate", stopped, "--prompt", "w10")


@pytest.mark.parametrize("name", list(MOMENTS)[3::4] if GPU else MOMENTS)
def test_sigkill(name, unbroken, tmp_path):
    (args, wanted), (moment, newest) = unbroken, MOMENTS[name]
    # Forks of a server spare each process the imports. CUDA does not survive a fork.
    context = multiprocessing.get_context("spawn" if GPU else "forkserver")
    multiprocessing.set_forkserver_preload(["fusewright.train.run", "tests.train.support", "matplotlib.figure"])
    process = context.Process(target=killed, args=(moment, (*args, "--out", tmp_path), torch.get_num_threads()))
    process.start()
    process.join(300)
    code = process.exitcode  # None if it hangs
    process.kill()
    assert code == -signal.SIGKILL
    assert latest_step(tmp_path / "checkpoints") == newest

    output = train(*args, "--out", tmp_path, "--resume")
    assert ("already" if "tidying" in name else f"after step {newest}" if newest else "from step 0") in output
    assert_same_run(tmp_path, wanted, REPEAT)
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in wanted.iterdir()}


def test_ctrl_c_saves_and_the_run_resumes_elsewhere_without_unpickling(unbroken, copy, documents, tmp_path):
    args, wanted = unbroken
    with (copy / "log.jsonl").open("a") as log:
        log.write('{"step": 4, "lo')
    refuse = {"side_effect": AssertionError("unpickled")}
    with mock.patch.object(pickle, "load", **refuse), mock.patch.object(torch, "load", **refuse):
        assert {path.suffix for path in contents(copy / "checkpoints")} == {".json", ".safetensors"}
        train(*args, "--data", shutil.copy(documents, tmp_path / "moved.jsonl"), "--out", copy, "--resume")
    assert_same_run(copy, wanted, REPEAT)


def test_sigterm_saves_also_when_it_comes_twice(unbroken, tmp_path):
    args, before = (*unbroken[0], "--out", tmp_path), signal.getsignal(signal.SIGTERM)
    assert "Step 3 is saved" in interrupted(3, *args, signals=[signal.SIGTERM] * 2)
    assert signal.getsignal(signal.SIGTERM) == before
    assert "after step 3" in train(*args, "--resume")
    assert_same_run(tmp_path, unbroken[1], REPEAT)


def test_a_second_ctrl_c_stops_at_once(unbroken, tmp_path):
    assert "Step 2 is saved" in interrupted(3, *unbroken[0], "--out", tmp_path, signals=[signal.SIGINT] * 2)


@pytest.mark.skipif(GPU, reason="a GPU does not round so small a model")
@pytest.mark.parametrize("subject", ["--preset tiny --experts", "--lora --accumulate 2 --offload"])
def test_a_run_changes_its_precision_when_it_resumes(subject, documents, tmp_path):
    model = () if "preset" in subject else ("--model", save_model(tmp_path / "base"))
    args = (*model, *subject.split(), "--data", documents, *SCHEDULE, "--learning-rate", 1e-3)
    train(*args, "--out", tmp_path / "floats")
    interrupted(3, *args, "--out", tmp_path / "out")
    assert train(*args, "--out", tmp_path / "out", "--resume", "--precision", "fp8").count("is emulated") == 1
    found, wanted = curves(tmp_path / "out"), curves(tmp_path / "floats")
    assert found["training", 3] == wanted["training", 3] and found["training", 4] != wanted["training", 4]
    assert found == pytest.approx(wanted, rel=0.005)


@pytest.mark.parametrize("options", [(), ("--lora",)], ids=["whole", "lora"])
def test_fine_tuning_with_dropout_resumes(options, documents, tmp_path):
    model = save_model(tmp_path / "gpt2", "gpt2", resid_pdrop=0.3)
    args = ("--model", model, "--data", documents, *SCHEDULE, "--learning-rate", 1e-2, *options)
    train(*args, "--out", tmp_path / "unbroken")
    interrupted(3, *args, "--out", tmp_path / "out")
    with pytest.raises(ValueError, match="the model's weights"):
        train(*args, "--model", tmp_path / "unbroken", "--out", tmp_path / "out", "--resume")
    train(*args, "--out", tmp_path / "out", "--resume")
    assert_same_run(tmp_path / "out", tmp_path / "unbroken", REPEAT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("--steps", 7), "--steps was 6 and is now 7"),
        (("--batch", 4, "--seed", 1), "--seed was 0 and is now 1, --batch was 2 and is now 4"),
        (("--tokens", 32), "--tokens was 64 and is now 32"),
        (("--learning-rate", 1), "--learning-rate was"),
        (("--sft",), "--sft was off and is now on"),
    ],
)
def test_other_settings_are_refused_by_name(change, message, unbroken, copy):
    before = contents(copy)
    with pytest.raises(ValueError, match=message):
        train(*unbroken[0], *change, "--out", copy, "--resume")
    assert contents(copy) == before


def test_other_data_is_refused(unbroken, copy, tmp_path):
    with pytest.raises(ValueError, match=r"the data \(--data\)"):
        train(*unbroken[0], "--data", write_documents(tmp_path / "other.jsonl", seed=1), "--out", copy, "--resume")


def test_a_run_is_not_overwritten(unbroken, copy):
    args, finished = unbroken
    for folder, message in ((copy, "unfinished run; pass --resume"), (finished, "a finished run")):
        before = contents(folder)
        with pytest.raises(FileExistsError, match=message):
            train(*args, "--out", folder)
        assert contents(folder) == before
    assert "finished its 6 steps already" in train(*args, "--out", finished, "--resume")
    assert contents(finished) == before


def test_a_live_run_holds_its_folder(unbroken, copy):
    def second():
        with pytest.raises(FileExistsError, match="another run is using"):
            train(*args)

    args = (*unbroken[0], "--out", copy, "--resume")
    with before_call(STEP_END, second):
        train(*args)
    assert_same_run(copy, unbroken[1], REPEAT)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("fusewright-run.json", '{"format": 3}', "has format 3"),
        ("fusewright-run.json", '{"format": 1}', "is damaged"),
        ("checkpoints/step-3/checkpoint.json", '{"format": 3}', "has format 3"),
        ("checkpoints/step-3/checkpoint.json", '{"format": 2, "step": 3, "shards": 1}', "lacks a checksum"),
        ("checkpoints/step-3/checkpoint.json", '{"format": 1, "step": 3, "shards": 0}', "lacks model/"),
        ("checkpoints/step-3/rank-0.safetensors", "cut short", "rank-0.safetensors"),
    ],
)
def test_damage_is_named(name, text, message, unbroken, copy):
    (copy / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        train(*unbroken[0], "--out", copy, "--resume")


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_divergence_stops_the_run_and_spares_the_checkpoint(fault, llama, documents, tmp_path):
    real, passes = Objective.forward, []

    def forward(self, inputs):
        loss = real(self, inputs)
        passes.extend([None] * self.training)
        if len(passes) == 4 and fault == "gradient":
            loss.register_hook(lambda gradient: gradient * torch.nan)
        return loss * torch.nan if len(passes) == 4 and fault == "loss" else loss

    with mock.patch.object(Objective, "forward", forward), pytest.raises(ValueError, match="step 4, so the run stop"):
        train("--model", llama, "--data", documents, *SCHEDULE, "--out", tmp_path)
    assert latest_step(tmp_path / "checkpoints") == 2 and not (tmp_path / "config.json").exists()


def test_a_run_is_saved_by_the_clock(llama, documents, tmp_path):
    def check():
        assert latest_step(tmp_path / "checkpoints") == 10

    with mock.patch("fusewright.train.monitor._SECONDS_A_SAVE", 0), before_call(STEP_END, check, 11):
        train("--model", llama, "--data", documents, "--steps", 11, "--tokens", 16, "--held-out", 0, "--out", tmp_path)
