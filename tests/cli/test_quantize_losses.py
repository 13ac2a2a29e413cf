"""`quantize` loses neither the user's files, nor a part of the model, nor its own work."""

import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fusewright as fw
from fusewright.cli import main, models
from fusewright.quant import api
from tests.support.quantised import distances, floats, logits, text
from tests.support.tiny_models import tiny_config
from tests.support.words import make_tokenizer, words

QUANTIZE = "quantize float --data a.txt --out out --tokens 20 --windows 2 --eval-windows 1 --alpha 0.5"


def run(command=QUANTIZE):
    """The error, if there is one."""
    with mock.patch.object(sys, "argv", ["fusewright", *command.split()]), pytest.raises(SystemExit) as stopped:
        main()
    return stopped.value.code


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_refused_early(message, capsys, command=QUANTIZE):
    before = contents()
    assert re.search(message, str(run(command)))
    assert contents() == before and "Calibrating" not in capsys.readouterr().out


def edit(name, **changes):
    Path(name).write_text(json.dumps(json.loads(Path(name).read_text()) | changes))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    floats().save_pretrained("float")
    make_tokenizer().save_pretrained("float")
    Path("a.txt").write_text(words(text(shape=(400,)).clamp(max=200).tolist()))


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json", "preprocessor_config.json"])
def test_a_file_in_the_way_is_named_before_the_slow_work(name, capsys):
    Path("float/preprocessor_config.json").write_text("{}")
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert_refused_early(f"out holds {name}", capsys)


def test_its_own_data_stays_and_its_own_result_is_replaced():
    Path("out").mkdir()
    for name in ("vocab.txt", "merges.txt"):
        shutil.copy("a.txt", f"out/{name}")
    for level in ("O3", "O1"):
        assert not run(f"{QUANTIZE} --data out/vocab.txt --eval-data out/merges.txt --level {level}")
    assert Path("out/vocab.txt").read_text() == Path("out/merges.txt").read_text() == Path("a.txt").read_text()
    assert not Path("out/fusewright.scales").exists() and not list(Path("out").glob(".*"))


def test_a_runs_folder_is_refused_finished_or_not(capsys):
    assert not run("train --model float --data a.txt --out out --steps 1 --tokens 16 --batch 1 --held-out 0")
    assert_refused_early("holds a training run", capsys)
    assert not run(f"{QUANTIZE.replace('float', 'out')} --out out/int8")
    capsys.readouterr()
    for path in Path("out").glob("*.*"):
        if path.name != "fusewright-run.json":
            path.unlink()
    assert_refused_early("holds a training run", capsys)


def test_of_two_at_once_the_second_is_refused():
    calibrate, second = api.calibrate, []

    def meanwhile(*args, **kwargs):
        second.extend([run(), run()])  # the first refusal must not have freed the folder
        return calibrate(*args, **kwargs)

    with mock.patch.object(api, "calibrate", meanwhile):
        assert not run()
    assert len(second) == 2 and all("another quantize is writing out" in error for error in second)
    assert not run()


def test_a_full_disk_is_found_before_the_slow_work(capsys):
    assert not run()
    size = Path("out/model.safetensors").stat().st_size
    with mock.patch("shutil.disk_usage", return_value=SimpleNamespace(total=10**9, free=size)):
        assert not run()
    capsys.readouterr()
    with mock.patch("shutil.disk_usage", return_value=SimpleNamespace(total=10**9, free=size // 2)):
        assert_refused_early("needs at least", capsys, f"{QUANTIZE} --out new/folder")


@pytest.mark.parametrize(
    "settings", [{"temperature": 0.6, "top_k": 3}, {"length_penalty": 2.0, "early_stopping": True, "pad_token_id": -1}]
)
def test_a_generation_config_that_transformers_would_not_save_is_kept(settings):
    edit("float/generation_config.json", _from_model_config=False, **settings)
    assert not run()
    assert settings.items() <= fw.load_quantized("out").generation_config.to_dict().items()


def test_a_config_that_transformers_would_not_save_is_found_before_the_slow_work(capsys):
    edit("float/config.json", output_attentions=True)
    assert_refused_early("cannot save the model's config.*output_attentions", capsys)


def test_it_says_what_vllm_cannot_load(capsys):
    assert not run(f"{QUANTIZE} --level O2") and "vLLM 0.36 cannot load" in capsys.readouterr().out


def vision_language(kind):
    torch.manual_seed(0)
    rope = {"text_config": {"rope_parameters": {"mrope_section": [2, 3, 3]}}} if kind == "qwen2_vl" else {}
    model = transformers.AutoModelForImageTextToText.from_config(tiny_config(kind, **rope), dtype=torch.float32).eval()
    model.save_pretrained("float")
    # transformers loads Qwen's own tokenizer class for its models, whichever was saved.
    transformers.Qwen2Tokenizer({letter: n for n, letter in enumerate("Ġaw0123456789")}, []).save_pretrained("float")
    return model


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5", "qwen2_vl", "llava"])
def test_a_vision_language_checkpoint_stays_whole(kind, capsys):
    (stock := vision_language(kind)).bfloat16().save_pretrained("float")
    companions = ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"]
    others = ["processing_custom.py", "training_args.bin"]
    for name in (*companions, *others):
        Path("float", name).write_text(json.dumps({"name": name}))
    assert not run()
    assert [name for name in (*companions, *others) if Path("out", name).exists()] == companions
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("float", "out"))
    vision = [key for key in before if re.search("vis|projector", key)]
    assert vision and all(torch.equal(before[key], after[key]) for key in vision)
    assert any(tensor.dtype is torch.int8 for tensor in after.values())
    assert "float32" not in Path("out/config.json").read_text()
    theirs, notes = transformers.AutoModelForImageTextToText.from_pretrained("out", output_loading_info=True)
    assert not any(notes.values())
    ids = text().clamp(max=200)
    for loaded in (theirs, fw.load_quantized("out")):
        assert type(loaded) is type(stock) and distances(logits(loaded, ids), logits(stock, ids)).median() < 0.05
    for folder in ("float", "out"):
        assert not run(f"perplexity {folder} --data a.txt --tokens 20 --windows 1")
        assert not run(f"generate {folder} --prompt w5 --max-new-tokens 3")


@pytest.mark.parametrize("scheme", ["w8a8", "fp8"])
def test_transformers_runs_a_vision_language_model_that_was_quantised_in_bfloat16(scheme):
    model, ids = vision_language("llava").bfloat16(), text().clamp(max=200)
    exact = logits(model, ids)
    fw.quantize(model, [ids], scheme=scheme)
    model.save_pretrained("out")
    theirs = transformers.AutoModelForImageTextToText.from_pretrained("out")
    assert distances(logits(theirs, ids), exact).median() < 1.5 * distances(logits(model, ids), exact).median()
    torch.testing.assert_close(fw.load_quantized("out").state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_int8_model_still_reads_images():
    stock = vision_language("llava")
    size, patch = stock.config.vision_config.image_size, stock.config.vision_config.patch_size
    images = transformers.CLIPImageProcessorPil(size=size, crop_size=size, image_mean=[0.1, 0.2, 0.3])
    transformers.LlavaProcessor(images, make_tokenizer(), patch, chat_template="w4").save_pretrained("float")
    assert not run()
    processor = transformers.AutoProcessor.from_pretrained("out")
    assert (processor.patch_size, processor.chat_template) == (patch, "w4")
    assert list(processor.image_processor.image_mean) == [0.1, 0.2, 0.3]
    ids = torch.tensor([[stock.config.image_token_id] * (size // patch) ** 2 + [5, 6]])
    first, second = torch.randn(2, 1, 3, size, size)
    found, wanted = logits(fw.load_quantized("out"), ids, pixel_values=first), logits(stock, ids, pixel_values=first)
    assert distances(found, wanted).median() < 0.05 < distances(found, logits(stock, ids, pixel_values=second)).median()


def test_a_model_that_needs_an_image_is_refused(capsys):
    vision_language("blip")
    assert_refused_early("float does not run on text alone", capsys)


def test_a_checkpoint_that_was_stripped_of_its_vision_tower_is_a_text_model():
    vision_language("qwen3_5")
    assert type(models.load_model("float", torch.device("cpu"), None)).__name__ == "Qwen3_5ForCausalLM"
    tensors = {key: x.clone() for key, x in load_file("float/model.safetensors").items() if "visual" not in key}
    save_file(tensors, "float/model.safetensors", {"format": "pt"})
    assert not run() and type(fw.load_quantized("out")).__name__ == "Qwen3_5ForCausalLM"
