"""A save replaces what fusewright wrote, and nothing else."""

import json
import os

import pytest
import torch

import fusewright as fw
from fusewright.quant.checkpoint.folder import replacing
from tests.support.quantised import floats, logits, pair
from tests.support.words import make_tokenizer


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def model():
    return pair()[1]


def assert_refused(model, folder, message):
    before = contents(folder)
    with pytest.raises(FileExistsError, match=message):
        model.save_pretrained(folder, tokenizer=make_tokenizer())
    assert contents(folder) == before


@pytest.mark.parametrize("again", [False, True], ids=["new", "over our own"])
@pytest.mark.parametrize(
    "name",
    [
        *("config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"),
        *("model-00001-of-00002.safetensors", "model.safetensors.index.json", "fusewright.scales"),
        *("chat_template.jinja", "special_tokens_map.json", "adapter_config.json", "additional_chat_templates/a.jinja"),
    ],
)
def test_a_file_that_would_be_replaced_or_loaded_is_named(name, again, model, tmp_path):
    if again:
        model.save_pretrained(tmp_path, tokenizer=make_tokenizer())
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    assert_refused(model, tmp_path, name)


def test_a_folder_or_a_link_of_that_name_is_in_the_way_too(model, tmp_path):
    (tmp_path / "tokenizer.json").mkdir()
    (tmp_path / "generation_config.json").symlink_to("elsewhere")
    assert_refused(model, tmp_path, "generation_config.json, tokenizer.json")


def test_other_files_stay_through_every_save(model, tmp_path):
    for name in ("vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "README.md", "processor_config.json"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    for size in ("50KB", "2GB", "90KB"):
        model.save_pretrained(tmp_path, tokenizer=make_tokenizer(), max_shard_size=size)
        assert before.items() <= contents(tmp_path).items()
        assert torch.equal(logits(fw.load_quantized(tmp_path)), logits(model))


def test_a_tokenizer_that_the_user_saved_may_be_saved_again_and_stays_theirs(model, tmp_path):
    make_tokenizer().save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, tokenizer=make_tokenizer())
    with pytest.raises(FileExistsError, match=r"tokenizer\.json"):
        model.save_pretrained(tmp_path, tokenizer=make_tokenizer(bos=True))


def test_a_float_model_is_not_replaced_even_if_fusewright_wrote_it(model, tmp_path):
    with replacing(tmp_path) as draft:
        floats().save_pretrained(draft)
    assert_refused(model, tmp_path, "not quantised")


def test_another_tools_int8_model_is_not_replaced(model, tmp_path):
    model.save_pretrained(tmp_path)
    (tmp_path / "fusewright-files.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["version"] = "0.21.0"
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_refused(pair("qwen2")[1], tmp_path, "config.json.* model.safetensors")


def test_replacing_removes_only_its_own_files_from_a_folder_inside(tmp_path):
    for name in ("first", "second"):
        with replacing(tmp_path) as draft:
            make_tokenizer().save_pretrained(draft)
            (draft / "adapter").mkdir()
            (draft / "adapter" / name).write_text(name)
        (tmp_path / f"adapter/{name}.mine").touch()
    assert sorted(os.listdir(tmp_path / "adapter")) == ["first.mine", "second", "second.mine"]
