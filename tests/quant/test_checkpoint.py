import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GPT2Tokenizer

import fusewright as fw
from fusewright.quant.cache.api import cache_argument
from fusewright.quant.checkpoint import shards
from fusewright.runtime.memory import peak_memory
from tests.support.processes import run_python
from tests.support.quantised import FAMILIES, assert_same_but_for_ties, distances, floats, logits, pair, text

INT8 = {"num_bits": 8, "type": "int", "symmetric": True}


def assert_same_model(found, wanted):
    a, b = found.state_dict(), wanted.state_dict()
    assert a.keys() == b.keys() and all(a[key].dtype == b[key].dtype and torch.equal(a[key], b[key]) for key in a)
    assert torch.equal(logits(found), logits(wanted))


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.fixture(scope="module")
def model():
    return pair()[1]


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(("dtype", "level"), [(torch.bfloat16, None), (torch.float16, "O3")])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_round_trip_is_exact(family, dtype, level, device, tmp_path):
    model = floats(family, device)
    for parameter in model.parameters():  # as `from_pretrained` does, which keeps the rotary frequencies in float32
        parameter.data = parameter.data.to(dtype)
    model.generation_config.update(do_sample=True, top_k=7)
    fw.quantize(model, text(device), alpha=0.5, level=level)
    model.save_pretrained(tmp_path / "a", max_shard_size="60KB")
    assert len(list(tmp_path.glob("a/model-*.safetensors"))) > 1
    fw.load_quantized(tmp_path / "a").save_pretrained(tmp_path / "b")
    loaded = fw.load_quantized(str(tmp_path / "b"), device=device)
    assert_same_model(loaded, model)
    assert loaded.generation_config.top_k == 7
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == model.config.tie_word_embeddings


def test_the_files_follow_the_format(folder):
    assert sorted(path.name for path in folder.iterdir()) == [
        "config.json",
        "fusewright-files.json",
        "generation_config.json",
        "model.safetensors",
    ]
    group = {
        "targets": ["Linear"],
        "weights": {**INT8, "strategy": "channel", "dynamic": False},
        "input_activations": {**INT8, "strategy": "token", "dynamic": True},
        "output_activations": None,
    }
    assert json.loads((folder / "config.json").read_text())["quantization_config"] == {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
        "config_groups": {"group_0": group},
    }
    found = {key: (value.dtype, value.shape) for key, value in load_file(folder / "model.safetensors").items()}
    assert found["model.layers.1.mlp.up_proj.weight"] == (torch.int8, (96, 64))
    assert found["model.layers.1.mlp.up_proj.weight_scale"] == (torch.float32, (96, 1))


def test_static_scales_are_equal_for_joined_layers_and_survive_for_the_cache(tmp_path):
    _, model, _ = pair(level="O3")
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    q, k, v = (stored[f"model.layers.0.self_attn.{name}_proj.input_scale"] for name in "qkv")
    assert q.shape == stored["model.layers.0.self_attn.q_proj.weight_scale"].shape == (1,) and q == k == v
    found, wanted = (
        logits(each, **cache_argument(each, fw.Int8Cache(each.config, static_scales=True)))
        for each in (fw.load_quantized(tmp_path), model)
    )
    assert torch.equal(found, wanted)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_as_int8(family, tmp_path):
    _, model, _ = pair(family)
    model.save_pretrained(tmp_path, int8_experts=True)
    name = "block_sparse_moe.experts.7.w3" if family == "mixtral" else "mlp.experts.7.up_proj"
    stored, stack = load_file(tmp_path / "model.safetensors"), model.model.layers[1].mlp.experts.gate_up_proj
    assert torch.equal(stored[f"model.layers.1.{name}.weight"], stack.weight.chunk(16)[15])
    assert not (tmp_path / "fusewright.scales").exists()
    assert_same_model(fw.load_quantized(tmp_path), model)


STOCK = """
import sys, torch
sys.modules["fusewright"] = None
from pathlib import Path
from transformers import AutoModelForCausalLM
for folder in Path(sys.argv[1]).iterdir():
    model, notes = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(notes.values()), (folder, notes)
    with torch.no_grad():
        torch.save(model(torch.load(folder / "ids")).logits, folder / "logits")
"""


def test_stock_transformers_loads_it_without_fusewright(tmp_path):
    cases = [(family, {}) for family in FAMILIES] + [("llama", {"ignore": "down_proj"}), ("gpt_neox", {})]
    cases += [("llama", {"level": level}) for level in ("O1", "O2", "O3")]
    cases += [("mixtral", {"level": "O3"}), ("qwen2_moe", {"ignore": "layers.0.mlp.experts"})]
    wanted = []
    for number, (family, options) in enumerate(cases):
        _, model, _ = pair(family, **options)
        model.save_pretrained(tmp_path / str(number), max_shard_size=200_000)
        torch.save(text(seed=2), tmp_path / f"{number}/ids")
        wanted.append(logits(model))
    run_python("-c", STOCK, str(tmp_path), CUDA_VISIBLE_DEVICES="")
    for number, case in enumerate(cases):
        found = torch.load(tmp_path / f"{number}/logits")
        if case == ("llama", {"level": "O3"}):
            assert_same_but_for_ties(found, wanted[number])
        # Its dynamic scales divide by 127.5, so it rounds the activations in another way.
        assert distances(found, wanted[number]).median() < (0.08 if case[1].get("level") else 0.03), case


def written_by_compressed_tensors(folder, groups, ignore):
    """That library's own writer, from a float model."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = floats("qwen2")
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=ignore))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            peaks = module.weight.abs().amax(1, keepdim=True)
            module.weight_scale.data[:] = (peaks if module.weight_scale.numel() > 1 else peaks.max()) / 127.5
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(0.09)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="int-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="80KB")
    compressor.update_config(str(folder))


def test_it_reads_another_tools_shards_and_groups(tmp_path):
    static = {**INT8, "strategy": "tensor", "dynamic": False}
    groups = {
        "all": {"targets": ["Linear"], "weights": {**INT8, "strategy": "channel"}, "input_activations": static},
        "down": {
            "targets": ["re:.*down_proj"],
            "weights": static,
            "input_activations": {**INT8, "strategy": "token", "dynamic": True},
        },
    }
    written_by_compressed_tensors(tmp_path / "a", groups, ["lm_head", "re:.*0.self_attn.o_proj"])
    model = fw.load_quantized(tmp_path / "a")
    block = model.model.layers[0]
    assert (block.mlp.up_proj.activations, block.mlp.down_proj.activations) == ("static", "token")
    assert type(block.self_attn.o_proj) is torch.nn.Linear and (tmp_path / "a/model.safetensors.index.json").exists()
    model.save_pretrained(tmp_path / "b")
    assert_same_model(fw.load_quantized(tmp_path / "b"), model)
    for name in "ab":
        assert distances(logits(model), logits(AutoModelForCausalLM.from_pretrained(tmp_path / name))).median() < 0.03


def test_older_spellings(folder, model):
    def older(tensors):
        for key in [key for key in tensors if key.endswith("weight_scale")]:
            tensors[key] = tensors[key].bfloat16().flatten()
            tensors[key.replace("scale", "zero_point")] = torch.zeros_like(tensors[key], dtype=torch.int8)

    edit_tensors(folder, older)
    edit_config(folder, lambda config: config.update(compression_config=config.pop("quantization_config")))
    assert_same_model(fw.load_quantized(folder), model)


def test_loading_builds_no_float_weights(tmp_path):
    _, model, report = pair(overrides={"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6})
    model.save_pretrained(tmp_path)
    mapped = (tmp_path / "model.safetensors").stat().st_size  # the profiler counts the file's pages too
    assert peak_memory(lambda: fw.load_quantized(tmp_path), torch.device("cpu")) - mapped < 1.5 * report.int8_bytes
    assert fw.load_quantized(tmp_path, dtype=torch.bfloat16, attn_implementation="eager").dtype is torch.bfloat16


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        ("quant_method", "gptq", "quant_method is 'gptq'"),
        ("format", "pack-quantized", "format is 'pack-quantized'"),
        ("transform_config", {"config_groups": {}}, "transform_config"),
        ("sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24-bitmask"),
        ("config_groups", None, "config_groups is None"),
        ("config_groups.group_0.weights.num_bits", 2, "weights.num_bits is 2"),
        ("config_groups.group_0.weights.num_bits", 4, "input_activations is .*, not None"),
        ("config_groups.group_0.weights.type", "float", "input_activations.type is 'int', not 'float'"),
        ("config_groups.group_0.weights.strategy", "group", "weights.strategy is 'group'"),
        ("config_groups.group_0.input_activations", None, "input_activations are not quantised"),
        ("config_groups.group_0.input_activations.symmetric", False, "symmetric is False"),
        ("config_groups.group_0.input_activations.dynamic", False, "input_activations is"),
    ],
)
def test_an_unsupported_scheme_is_named(folder, where, value, message):
    def change(config):
        *outer, last = ["quantization_config", *where.split(".")]
        for key in outer:
            config = config[key]
        config[last] = value

    edit_config(folder, change)
    with pytest.raises(ValueError, match=f"config.json has an unsupported scheme: .*{message}"):
        fw.load_quantized(folder)


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{UP}.weight_scale"), f"lacks the tensor {UP}.weight_scale"),
        (lambda t: t.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda t: t.pop(f"{UP}.weight"), f"{UP}.weight_scale belongs to no"),
        (lambda t: t.update({f"{UP}.weight": t[f"{UP}.weight"][:5]}), r"shape \(5, 64\)"),
        (lambda t: t.update({"model.norm.weight": torch.ones(3)}), r"model.norm.weight has shape \(3,\)"),
        (lambda t: t[f"{UP}.weight_scale"].fill_(torch.nan), "NaN"),
        (lambda t: t.update({f"{UP}.weight_zero_point": torch.ones(96, 1)}), "zero_point is not zero"),
    ],
)
def test_wrong_tensors_are_named(folder, change, message):
    edit_tensors(folder, change)
    with pytest.raises(ValueError, match=message):
        fw.load_quantized(folder)


def test_each_truncated_or_missing_file_is_named(tmp_path):
    pair("gpt2")[1].save_pretrained(tmp_path, max_shard_size="200KB")
    (tmp_path / "fusewright-files.json").unlink()  # only a save reads it
    for path in list(tmp_path.iterdir()):
        whole = path.read_bytes()
        for size in (0, 5, len(whole) // 2, len(whole) - 2):
            path.write_bytes(whole[:size])
            with pytest.raises(ValueError, match=f"{path.name} is truncated"):
                fw.load_quantized(tmp_path)
        path.unlink()
        if path.name != "generation_config.json":
            with pytest.raises((FileNotFoundError, ValueError), match=path.name):
                fw.load_quantized(tmp_path)
        path.write_bytes(whole)


def test_a_float_checkpoint_a_pickle_and_remote_code_are_refused(folder, tmp_path_factory):
    floats().save_pretrained(plain := tmp_path_factory.mktemp("float"))
    with pytest.raises(ValueError, match="no quantization_config"):
        fw.load_quantized(plain)
    shutil.copy(folder / "config.json", plain)
    (plain / "model.safetensors").rename(plain / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="does not unpickle"):
        fw.load_quantized(plain)
    (folder / "custom.py").write_text("raise SystemExit")
    edit_config(folder, lambda config: config.update(model_type="custom", auto_map={"AutoConfig": "custom.Config"}))
    with pytest.raises(ValueError, match="custom code"):
        fw.load_quantized(folder)


def test_scales_that_do_not_fit_or_come_from_a_later_release_are_refused(tmp_path):
    pair("gpt2")[1].save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors["transformer.h.0.mlp.c_fc.weight"].mul_(1.3))
    with pytest.raises(ValueError, match=r"fusewright\.scales does not fit"):
        fw.load_quantized(tmp_path)
    save_file({"a": torch.ones(1)}, tmp_path / "fusewright.scales", {"fusewright": "3"})
    with pytest.raises(ValueError, match="has format 3"):
        fw.load_quantized(tmp_path)


def test_format_1_still_loads():
    folder = Path(__file__).with_name("format_1")
    stored = load_file(folder / "expected.safetensors")
    assert_same_but_for_ties(logits(fw.load_quantized(folder), stored["ids"]), stored["logits"])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_failed_save_changes_nothing(folder, error):
    before, written = contents(folder), []

    def failing(*args, **kwargs):
        if len(written) == 2:
            raise error
        written.append(save_file(*args, **kwargs))

    with mock.patch.object(shards, "save_file", failing), pytest.raises(error):
        pair("gpt2")[1].save_pretrained(folder, max_shard_size="50KB")
    assert contents(folder) == before


def test_a_process_that_dies_at_any_step_leaves_one_whole_checkpoint(folder, model, tmp_path_factory):
    (folder / "notes.txt").write_text("mine")
    before, other, states = contents(folder), pair("gpt2")[1], []
    copies = tmp_path_factory.mktemp("states")

    def copying(real):
        def step(*args, **kwargs):
            states.append(shutil.copytree(folder, copies / str(len(states))))
            return real(*args, **kwargs)

        return step

    with mock.patch("os.replace", copying(os.replace)), mock.patch.object(Path, "unlink", copying(Path.unlink)):
        other.save_pretrained(folder, max_shard_size="200KB")
    assert len(states) > 10 and not (folder / "model.safetensors").exists()
    assert_same_model(fw.load_quantized(states[0]), model)
    for state in states[1:]:
        assert_same_model(fw.load_quantized(state), other)
        assert contents(state) == contents(folder)
    for state in states[:2]:
        model.save_pretrained(state)
        assert contents(state) == before


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_backbone_saves_too(family, tmp_path):
    backbone = pair(family)[1].base_model
    backbone.save_pretrained(tmp_path)
    assert torch.equal(fw.load_quantized(tmp_path)(text())[0], backbone(text())[0])


def test_a_new_tokenizer_replaces_the_old_one_and_loose_sampling_settings_are_kept(folder):
    _, model, _ = pair()
    model.save_pretrained(folder, tokenizer=GPT2Tokenizer({"b": 0}, [], chat_template="old"))
    model.generation_config.temperature = 0.6
    model.save_pretrained(folder)
    assert (folder / "chat_template.jinja").exists() and fw.load_quantized(folder).generation_config.temperature == 0.6
    model.save_pretrained(folder, tokenizer=GPT2Tokenizer({"a": 0}, []))
    assert not (folder / "chat_template.jinja").exists() and (folder / "tokenizer.json").exists()


def test_options_that_it_cannot_honour_are_refused(model, tmp_path):
    model.save_pretrained(tmp_path / "a", safe_serialization=True, push_to_hub=False)
    model.save_pretrained(tmp_path / "b", is_main_process=False)
    with pytest.raises(TypeError, match="safe_serialization=False"):
        model.save_pretrained(tmp_path / "b", safe_serialization=False)
    with pytest.raises(ValueError, match="max_shard_size"):
        model.save_pretrained(tmp_path / "b", max_shard_size="big")
    with pytest.raises(NotADirectoryError):
        model.save_pretrained(tmp_path / "a/config.json")
    assert not (tmp_path / "b").exists()
