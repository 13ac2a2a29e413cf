"""Folders that releases wrote. `format_1` is by commit e0d0c32, and `manifest_1` adds the list of files.

Each has an `expected.safetensors` from the model that was saved: ids, their logits, and its state.
"""

import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import fusewright as fw
from tests.support.quantised import assert_same_but_for_ties, logits, pair
from tests.support.words import make_tokenizer

HERE = Path(__file__).parent
FOLDERS = [*(f"format_1/{name}" for name in ("layers", "static", "experts", "stacked_experts", "shards")), "manifest_1"]
EXPECTED = "expected.safetensors"


def copied(name, tmp_path):
    return shutil.copytree(HERE / name, tmp_path / "out", copy_function=shutil.copyfile)


@pytest.fixture(scope="module")
def model():
    return pair()[1]


@pytest.mark.parametrize("name", FOLDERS)
def test_it_opens_whole_and_gives_the_recorded_values(name):
    stored, loaded = load_file(HERE / name / EXPECTED), fw.load_quantized(HERE / name)
    assert_same_but_for_ties(logits(loaded, stored.pop("ids")), stored.pop("logits"))
    assert any(tensor.dtype is torch.int8 for tensor in stored.values())
    torch.testing.assert_close({f"state.{key}": x for key, x in loaded.state_dict().items()}, stored, rtol=0, atol=0)


@pytest.mark.parametrize("name", FOLDERS)
def test_a_save_replaces_it_and_nothing_else(name, model, tmp_path):
    folder = copied(name, tmp_path)
    (folder / "vocab.txt").write_text("mine")
    model.save_pretrained(folder, tokenizer=make_tokenizer())
    model.save_pretrained(tmp_path / "fresh", tokenizer=make_tokenizer())
    assert set(os.listdir(folder)) == {*os.listdir(tmp_path / "fresh"), "vocab.txt", EXPECTED}
    assert torch.equal(logits(fw.load_quantized(folder)), logits(model))
    assert len(AutoTokenizer.from_pretrained(folder)) == 320


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json", "generation_config.json"])
def test_without_a_manifest_a_file_of_another_time_is_the_users(name, model, tmp_path):
    folder = copied("format_1/layers", tmp_path)
    (folder / name).write_text('{"mine": 1}')
    os.utime(folder / name, (time.time() + 60,) * 2)
    with pytest.raises(FileExistsError, match=f"holds {name}, which"):
        model.save_pretrained(folder, tokenizer=make_tokenizer())


def test_a_save_that_was_cut_off_before_manifests_is_finished(tmp_path):
    folder = copied("format_1/layers", tmp_path)
    ready = shutil.copytree(HERE / "format_1/shards", folder / ".fusewright-ready-1")
    (ready / ".old-files-remain").touch()
    (folder / "config.json").unlink()
    stored = load_file(ready / EXPECTED)
    assert_same_but_for_ties(logits(fw.load_quantized(folder), stored["ids"]), stored["logits"])
    assert not (folder / "model.safetensors").exists() and (folder / "tokenizer.json").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 2}', "has format 2"), ('{"format": 1, "files": {"../a": ""}}', "is damaged"), ("{", "is truncated")],
)
def test_a_manifest_that_cannot_be_read_stops_a_save_but_no_load(text, message, model, tmp_path):
    folder = copied("manifest_1", tmp_path)
    (folder / "fusewright-files.json").write_text(text)
    with pytest.raises(ValueError, match=f"fusewright-files.json {message}"):
        model.save_pretrained(folder)
    fw.load_quantized(folder)
