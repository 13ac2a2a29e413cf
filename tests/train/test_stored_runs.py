"""Runs that earlier releases wrote. Never make them again: they stand for the folders that users have.

`format_1` is by commit e0d0c32. Beside each unfinished `run` is the log of the same command, unbroken.
"""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

from fusewright.models.presets import PRESETS
from tests.train.support import GPU, contents, curves, interrupted, invoke, train, write_documents

FIRST, SECOND = (Path(__file__).parent / f"format_{number}" for number in (1, 2))
FLAGS = json.loads((FIRST / "runs.json").read_text())
TOLERANCE = 2e-2 if GPU else 1e-4


@pytest.fixture(autouse=True)
def beside_the_inputs(monkeypatch):
    """The preset was shrunk, or its checkpoint would take megabytes."""
    monkeypatch.chdir(FIRST)
    with mock.patch.dict(PRESETS, tiny=PRESETS["tiny"]._replace(**json.loads((FIRST / "preset.json").read_text()))):
        yield


def test_a_run_of_two_ranks_under_fsdp_resumes(tmp_path):
    out = shutil.copytree(FIRST / "run", tmp_path / "run")
    args = json.loads((FIRST / "flags.json").read_text())
    assert "after step 2" in train(*args, "--model", "model", "--data", "data.jsonl", "--out", out, "--resume")
    assert curves(out) == pytest.approx(curves(FIRST), rel=TOLERANCE)


@pytest.mark.parametrize(
    "stored",
    [FIRST / "lora", FIRST / "preset", FIRST / "sft", SECOND / "lora"],
    ids=["lora", "preset", "sft", "second"],
)
def test_an_unfinished_run_resumes_on_its_tokens_and_moves_to_todays_format(stored, tmp_path):
    out = shutil.copytree(stored / "run", tmp_path / "run")
    args = (*FLAGS[stored.name], "--out", out, "--resume")
    with mock.patch("fusewright.data.corpus.write_rows", side_effect=AssertionError("tokenised again")):
        assert "after step 2" in interrupted(1, *args)
        assert json.loads((out / "fusewright-run.json").read_text())["format"] == 2
        assert "after step 3" in train(*args)
    assert curves(out) == pytest.approx(curves(stored), rel=TOLERANCE)
    assert not (out / "checkpoints").exists() and not (out / "tokens").exists()
    assert "already" in train(*args)


@pytest.mark.parametrize("stored", [FIRST / "lora/run", FIRST / "finished", SECOND / "finished"])
def test_another_model_or_other_data_is_refused(stored, tmp_path):
    out = shutil.copytree(stored, tmp_path / "run")
    other = write_documents(tmp_path / "other.jsonl")
    for change, cause in ((("--model", "finished"), "the model's weights"), (("--data", other), "the data")):
        with pytest.raises(ValueError, match=cause):
            train(*FLAGS["lora"], *change, "--out", out, "--resume")


@pytest.mark.parametrize("stored", [FIRST / "finished", SECOND / "finished"], ids=["first", "second"])
def test_a_finished_run_opens_whole(stored, tmp_path):
    out = shutil.copytree(stored, tmp_path / "run")
    args, before = (*FLAGS["lora"], "--out", out, "--resume"), contents(out)
    assert "finished its 4 steps already" in train(*args)
    assert contents(out) == before
    assert "tokens" in invoke("generate", out, "--prompt", "w10 w11", "--max-new-tokens", 4)
    (out / "model.safetensors").write_bytes(before[out / "model.safetensors"][:-4])
    with pytest.raises(ValueError, match=r"model\.safetensors is .*damaged"):
        train(*args)


def test_a_run_of_format_1_that_was_killed_after_writing_its_model_is_finished(tmp_path):
    record = shutil.copytree(FIRST / "finished", tmp_path / "run") / "fusewright-run.json"
    record.write_text(record.read_text().replace("finished", "training"))
    assert "already" in train(*FLAGS["lora"], "--out", record.parent, "--resume")
    assert json.loads(record.read_text())["state"] == "finished"
