"""`--lora --4bit`, against stock transformers, bitsandbytes and PEFT."""

import json
import sys

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, BitsAndBytesConfig

from tests.support.models import tiny
from tests.support.processes import run_python
from tests.support.tiny_models import tiny_config
from tests.train.support import (
    REPEAT,
    ROUNDING,
    assert_same_run,
    chat,
    curves,
    in_bfloat16,
    interrupted,
    save_chat_tokenizer,
    train,
    write_chats,
)

pytest.importorskip("bitsandbytes")
CHAT = chat("Jam?", "Top shelf.")
NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.fixture
def flags(tmp_path):
    chats = write_chats(tmp_path / "chats.jsonl", CHAT)
    return "--data", chats, "--eval-data", chats, *"--sft --tokens 64 --steps 2 --learning-rate 1e-2 --lora".split()


def save_base(folder, model_type="llama", dtype=torch.float32, **overrides):
    tiny(model_type, **overrides).to(dtype).save_pretrained(folder)
    return save_chat_tokenizer(folder)


def load(folder, auto=AutoModelForCausalLM, dtype=torch.float32, **settings):
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **settings)} if settings else {}
    model = auto.from_pretrained(folder, dtype=dtype, device_map={"": "cpu"}, **options)
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False  # that kernel rounds to bfloat16
    for parameter in model.parameters():  # a 4-bit checkpoint ignores `dtype`
        if dtype != "auto" and type(parameter) is torch.nn.Parameter:
            parameter.data = parameter.data.to(dtype)
    return model


def save_in_four_bits(base, folder, auto=AutoModelForCausalLM, **settings):
    load(base, auto, "auto", **settings).save_pretrained(folder)
    return save_chat_tokenizer(folder)


@torch.no_grad()
def loss_of(model, folder):
    render = AutoTokenizer.from_pretrained(folder).apply_chat_template
    ids, answer = (
        render(CHAT, return_tensors="pt").input_ids,
        len(render(CHAT[:1], add_generation_prompt=True).input_ids),
    )
    logits = model(input_ids=ids, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[0, answer - 1 : -1], ids[0, answer:]).item()


def adapted(model, out):
    if (rows := load(out).get_input_embeddings().num_embeddings) != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(rows)
    return PeftModel.from_pretrained(model, out / "adapter")


def assert_merged(out, base, dtype):
    """`base` is a float32 model. Each weight may be a step of `dtype` from PEFT's own merge."""
    wanted, found = adapted(base, out).merge_and_unload().state_dict(), load(out).state_dict()
    torch.testing.assert_close(found, wanted, rtol=torch.finfo(dtype).eps, atol=1e-6)
    assert {weight.dtype for weight in load_file(out / "model.safetensors").values()} == {dtype}
    assert load(out, dtype="auto").dtype is dtype and "quantization" not in (out / "config.json").read_text()
    assert [path.name for path in out.iterdir() if path.is_dir()] == ["adapter"]


@pytest.mark.parametrize(
    ("model_type", "dtype", "overrides"),
    [
        ("llama", torch.bfloat16, {"tie_word_embeddings": True}),
        ("llama", torch.float16, {"tie_word_embeddings": False, "vocab_size": 259}),
        ("gpt2", torch.float32, {}),
        ("qwen3_moe", torch.bfloat16, {}),
    ],
    ids=str,
)
def test_a_float_checkpoint_trains_in_nf4_and_merges_into_its_own_weights(
    model_type, dtype, overrides, flags, tmp_path
):
    base, out = save_base(tmp_path / "base", model_type, dtype, **overrides), tmp_path / "out"
    output = train("--model", base, *flags, "--4bit", "--out", out)
    packed = sum(2 * weight.numel() for weight in load(base, **NF4).parameters() if weight.dtype is torch.uint8)
    assert f"\n{packed:,} are held in 4 bits" in output
    assert ("cannot quantise the experts" in output) == ("moe" in model_type)
    losses = curves(out)
    assert losses["held out", 2] < losses["held out", 0]
    assert losses["held out", 2] == pytest.approx(loss_of(adapted(load(base, **NF4), out), out), rel=ROUNDING)
    assert_merged(out, load(base), dtype)
    assert load_file(out / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()


@pytest.mark.parametrize(
    ("model_type", "dtype", "settings"),
    [
        ("llama", torch.bfloat16, NF4 | {"bnb_4bit_quant_storage": torch.bfloat16}),
        ("llama", torch.float32, {"bnb_4bit_quant_type": "fp4", "llm_int8_skip_modules": ["lm_head", "o_proj"]}),
        ("gpt2", torch.float32, NF4),
        ("mixtral", torch.float32, NF4),
    ],
    ids=["nf4", "fp4", "gpt2", "mixtral"],
)
def test_a_4_bit_checkpoint_is_used_as_it_is_stored(model_type, dtype, settings, flags, tmp_path):
    source, out = save_base(tmp_path / "float", model_type, dtype), tmp_path / "out"
    base = save_in_four_bits(source, tmp_path / "base", **settings)
    train("--model", base, *flags, "--4bit", "--out", out)
    losses = curves(out)
    assert losses["held out", 0] == pytest.approx(loss_of(load(base), out), rel=ROUNDING)
    assert losses["held out", 2] == pytest.approx(loss_of(adapted(load(base), out), out), rel=ROUNDING)
    assert losses["held out", 2] == pytest.approx(loss_of(load(out), out), rel=max(ROUNDING, torch.finfo(dtype).eps))
    assert load_file(out / "model.safetensors").keys() == load_file(source / "model.safetensors").keys()
    if model_type == "llama":  # transformers dequantises GPT-2's layers to another class
        assert_merged(out, load(base).dequantize(), dtype)


@pytest.mark.parametrize("model_type", ["mamba", "falcon_h1"])
def test_the_weights_that_mamba_reads_stay_float(model_type, flags, tmp_path):
    base, out = save_base(tmp_path / "base", model_type), tmp_path / "out"
    train("--model", base, *flags, "--4bit", "--out", out)
    model = load(base, **NF4, llm_int8_skip_modules=["x_proj", "dt_proj", "out_proj", "lm_head"])
    assert curves(out)["held out", 2] == pytest.approx(loss_of(adapted(model, out), out), rel=ROUNDING)
    assert_merged(out, load(base), torch.float32)


@pytest.mark.parametrize("stored", [False, True], ids=["float", "4-bit"])
@pytest.mark.parametrize(("model_type", "tied"), [("gemma3", True), ("qwen3_5", False)])
def test_a_vision_tower_comes_out_whole(model_type, tied, stored, flags, tmp_path):
    auto, source, out, tying = (
        AutoModelForImageTextToText,
        tmp_path / "float",
        tmp_path / "out",
        {"tie_word_embeddings": tied},
    )
    torch.manual_seed(0)
    auto.from_config(tiny_config(model_type, **tying, text_config=tying)).save_pretrained(source)
    base = save_in_four_bits(source, tmp_path / "base", auto, **NF4) if stored else save_chat_tokenizer(source)
    train("--model", base, *flags, "--4bit", "--out", out)
    assert load_file(out / "model.safetensors").keys() == load_file(source / "model.safetensors").keys()
    before, after = load(base, auto).dequantize() if stored else load(base, auto), load(out, auto)
    tower = {name: weight for name, weight in before.state_dict().items() if "vis" in name or "multi_modal" in name}
    assert tower and all(torch.equal(after.state_dict()[name], weight) for name, weight in tower.items())
    assert "quantization" not in (out / "config.json").read_text()
    wanted = curves(out)["held out", 2] if stored else loss_of(adapted(load(base), out), out)
    assert loss_of(after, out) == pytest.approx(wanted, rel=ROUNDING)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("stored", [False, True], ids=["float", "4-bit"])
def test_the_float_model_is_never_in_memory(stored, flags, tmp_path):
    """Pages that are mapped from a file do not count, since the system can drop them."""
    small, base = save_base(tmp_path / "small"), save_chat_tokenizer(tmp_path / "float")
    config = tiny_config("llama", hidden_size=512, intermediate_size=1024, num_hidden_layers=24)
    AutoModelForCausalLM.from_config(config).save_pretrained(base)
    size = (base / "model.safetensors").stat().st_size
    base = save_in_four_bits(base, tmp_path / "base", **NF4) if stored else base
    args = (*flags, "--4bit", "--lora-rank", 1, "--steps", 1, "--gradient-checkpointing", "--device", "cpu")
    output = run_python(
        "-m",
        "tests.train.peak_memory",
        *map(str, (tmp_path, "--model", small, base, *args)),
        MALLOC_MMAP_THRESHOLD_="65536",
    )
    rise = json.loads(output.stdout.splitlines()[-1])["run"]
    assert rise < 0.7 * size  # the 4-bit weights, and what quantising one takes on a CPU


def test_in_the_dtypes_of_a_gpu(flags, tmp_path):
    base, out = save_base(tmp_path / "base", dtype=torch.float16, attention_bias=True), tmp_path / "out"
    with in_bfloat16():
        train("--model", base, *flags, "--4bit", "--gradient-checkpointing", "--out", out)
    assert curves(out)["held out", 2] == pytest.approx(loss_of(adapted(load(base, **NF4), out), out), rel=2e-2)
    assert {weight.dtype for weight in load_file(out / "adapter/adapter_model.safetensors").values()} == {torch.float32}
    assert_merged(out, load(base), torch.float16)


def test_it_resumes_and_notices_the_flag(flags, tmp_path):
    args = ("--model", save_base(tmp_path / "base", dtype=torch.bfloat16), *flags, "--resume", "--out")
    train(*args, tmp_path / "unbroken", "--4bit")
    interrupted(1, *args, tmp_path / "out", "--4bit")
    with pytest.raises(ValueError, match="--4bit was on and is now off"):
        train(*args, tmp_path / "out")
    assert "after step 1" in train(*args, tmp_path / "out", "--4bit")
    assert_same_run(tmp_path / "out", tmp_path / "unbroken", REPEAT)
    assert "already" in train(*args, tmp_path / "out", "--4bit")
    interrupted(1, *args, tmp_path / "float")
    with pytest.raises(ValueError, match="--4bit was off and is now on"):
        train(*args, tmp_path / "float", "--4bit")


@pytest.mark.parametrize(
    ("options", "method", "message"),
    [
        ("--model base --4bit", None, "needs --lora"),
        ("--preset tiny --lora --4bit", None, "--4bit quantises a trained model"),
        ("--model base --lora --4bit --fsdp", None, "cannot shard 4-bit"),
        ("--model base --lora --4bit", {"quant_method": "gptq", "bits": 4}, "not to bitsandbytes' 4 bits"),
        ("--model base --lora --4bit", {"quant_method": "bitsandbytes", "load_in_8bit": True}, "not to bitsandbytes'"),
        ("--model base --lora", {"quant_method": "bitsandbytes", "load_in_4bit": True}, "pass --lora --4bit"),
    ],
)
def test_refusals_come_before_any_work(options, method, message, documents, tmp_path, monkeypatch):
    """The checkpoint has no weights and no tokenizer."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": method}))
    with pytest.raises(ValueError, match=message):
        train(*options.split(), "--data", documents, "--out", "out")
    assert not (tmp_path / "out").exists()


def test_without_bitsandbytes(llama, documents, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(ValueError, match="pip install bitsandbytes"):
        train("--model", llama, "--data", documents, "--lora", "--4bit", "--out", tmp_path / "out")
