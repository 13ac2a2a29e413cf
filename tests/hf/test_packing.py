"""Each document of a packed batch gets what the stock model gives it alone, or the batch is refused."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorWithFlattening

import fusewright as fw
from tests.support.models import assert_same_step, loaded, ran, step, tiny
from tests.support.tiny_models import tiny_config

DOCUMENTS = [[*range(10, 17)], [*range(50, 62)], [*range(90, 95)]]
APART = "its layers, with packed documents kept apart"
MARKS = {
    "positions": {},
    "positions and bounds": {"return_flash_attn_kwargs": True},
    "bounds alone": {"return_flash_attn_kwargs": True, "return_position_ids": False},
    "index alone": {"return_seq_idx": True, "return_position_ids": False},
}


def packed(device, **options):
    batch = DataCollatorWithFlattening(**options)([{"input_ids": ids} for ids in DOCUMENTS])
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}


def in_rows(device):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in DOCUMENTS], batch_first=True).to(device)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100), "use_cache": False}


def assert_apart(model, stock, device, batch=None, tolerance=2e-4):
    assert_same_step(step(model, batch or packed(device)), step(stock, in_rows(device)), tolerance)


def pair(model_type, device, **overrides):
    stock = tiny(model_type, device, **overrides).eval()
    fw.patch(model := copy.deepcopy(stock))
    return model, stock


@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma3_text", "gpt_oss", "qwen3_next", "kimi_linear"])
def test_each_way_to_mark_documents_under_default_settings(model_type, marks, device):
    model, stock = pair(model_type, device)
    assert_apart(model, stock, device, packed(device, **MARKS[marks]), 1e-3)
    assert APART in ran(model)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_a_loaded_model_after_train(model_type, tmp_path):
    stock = loaded(tmp_path, model_type)
    fw.patch(model := copy.deepcopy(stock))
    assert_apart(model.train(), stock, "cpu", tolerance=1e-3)


@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3_next"])
def test_with_a_padding_mask(model_type, side, device):
    model, stock = pair(model_type, device, **({"sliding_window": 4} if model_type == "mistral" else {}))
    batch = packed(device)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    sides = {"none": (0, 0), "left": (3, 0), "right": (0, 3)}[side]
    batch = {name: torch.nn.functional.pad(x, sides, value=-100 * (name == "labels")) for name, x in batch.items()}
    assert_apart(model, stock, device, batch, 1e-3)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_with_an_empty_cache(cache, device):
    model, stock = pair("llama", device)
    empty = transformers.DynamicCache() if cache == "dynamic" else transformers.StaticCache(model.config, 40)
    with torch.no_grad():
        found = model(**packed(device), past_key_values=empty).loss
        torch.testing.assert_close(found, stock(**in_rows(device)).loss)


@pytest.mark.parametrize("implementation", ["eager", "flex_attention", "fusewright"])
def test_other_attention_implementations(implementation, device):
    fw.register_with_transformers()
    stock = tiny("llama", device, num_hidden_layers=1).eval()
    (model := copy.deepcopy(stock)).set_attn_implementation(implementation)
    fw.patch(model)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(model(**packed(device)).loss, stock(**in_rows(device)).loss)


def test_a_vision_language_model_that_makes_its_own_masks(device):
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.Gemma3Config(
        text_config=tiny_config("gemma3_text").to_dict(),
        vision_config=vision | {"image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    stock = transformers.Gemma3ForConditionalGeneration(config).to(device).eval()
    fw.patch(model := copy.deepcopy(stock))
    assert_apart(model, stock, device)


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_lora_and_checkpointing(reentrant, device):
    stock = get_peft_model(tiny("llama", device), LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")).train()
    fw.patch(model := copy.deepcopy(stock))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_apart(model, stock, device)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_under_the_compiler(fullgraph, device):
    torch.compiler.reset()
    model, stock = pair("llama", device, num_hidden_layers=1)
    model.compile(backend="eager", fullgraph=fullgraph)
    assert_apart(model, stock, device)


def test_a_callers_own_whole_mask_decides_alone(device):
    model, stock = pair("llama", device)
    batch = packed(device) | {"attention_mask": torch.ones(1, 1, 24, 24, dtype=torch.bool, device=device).tril()}
    assert_same_step(step(model, batch), step(stock, batch))


@pytest.mark.parametrize("model_type", ["mamba", "rwkv", "jamba"])
def test_layers_that_cannot_keep_documents_apart_refuse_them(model_type, device):
    model, stock = pair(model_type, device)
    with pytest.raises(fw.PatchError, match=r"cannot keep them apart: .*row of its own"):
        model(**packed(device))
    assert_same_step(step(model, in_rows(device)), step(stock, in_rows(device)), 1e-3)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {"trainable_token_indices": [10, 11], "modules_to_save": ["norm"]}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj"]}),
    ],
)
def test_under_pefts_other_wrappers(model_type, options, device):
    stock = get_peft_model(tiny(model_type, device), LoraConfig(init_lora_weights=False, **options))
    fw.patch(model := copy.deepcopy(stock))
    assert_apart(model, stock, device)


def test_chunks_of_attention_are_counted_from_each_documents_start(device):
    assert_apart(*pair("llama4_text", device, attention_chunk_size=5), device)


def test_positions_with_three_axes(device):
    model, stock = pair("qwen3_5_text", device)
    batch = packed(device)
    assert_apart(model, stock, device, batch | {"position_ids": batch["position_ids"].expand(3, 1, -1)}, 1e-3)


LEFT = {"attention_mask": [[0, 0, 0] + [1] * 9]}
NOT_PACKED = {
    "one document by its bounds": ("roberta", {"cu_seq_lens_q": [0, 12]}),
    "the same, padded": ("opt", {"cu_seq_lens_q": [0, 12], **LEFT}),
    "filling in the middle": ("llama", {"position_ids": [[0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7]], **LEFT}),
    "no positions": ("llama", {"position_ids": [[0] * 12], **LEFT}),
    "padding at position 0": ("mamba", {"position_ids": [[*range(9), 0, 0, 0]]}),
}


@pytest.mark.parametrize("case", NOT_PACKED)
def test_other_batches_are_not_taken_for_packed_ones(case, device):
    model_type, extra = NOT_PACKED[case]
    batch = {name: torch.tensor(x, device=device) for name, x in (extra | {"input_ids": [DOCUMENTS[1]]}).items()}
    model, stock = pair(model_type, device)
    torch.testing.assert_close(model(**batch).logits[:, 3:], stock(**batch).logits[:, 3:], rtol=1e-4, atol=1e-4)
    assert APART not in ran(model)


@pytest.mark.parametrize("source", [24, 20])
def test_a_decoder_does_not_read_its_encoders_marks_and_refuses_its_own(source, device):
    stock = transformers.AutoModelForSeq2SeqLM.from_config(tiny_config("t5gemma")).to(device).eval()
    fw.patch(model := copy.deepcopy(stock))
    ids, positions = (packed(device)[name] for name in ("input_ids", "position_ids"))
    batch = {"input_ids": ids[:, :source], "position_ids": positions[:, :source], "decoder_input_ids": ids}
    torch.testing.assert_close(model(**batch).logits, stock(**batch).logits, rtol=1e-4, atol=1e-4)
    with pytest.raises(fw.PatchError, match="cross-attention"):
        model(**batch, decoder_position_ids=positions)


def test_the_stock_behaviour_can_be_asked_for(device):
    stock = tiny("llama", device)
    fw.patch(model := copy.deepcopy(stock), attention=False, delta=False)
    assert_same_step(step(model, packed(device)), step(stock, packed(device)))
