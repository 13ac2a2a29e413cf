"""The main job, whole: a saved model is loaded, patched, and trained by Trainer on real, padded text."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import fusewright as fw
from fusewright.hf.block.description import WHOLE
from fusewright.ops.block import extensions
from tests.support.models import ran

TEXTS = [text for text in topics.values() if len(text) > 300]  # Python's reference manual


def losses(name, tokenizer, folder, patch, tokens, rows, steps, **settings):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert not patch or fw.patch(model, strict=True).patched
    records = [
        tokenizer(text, truncation=True, max_length=tokens - (37 * index) % (tokens // 2))
        for index, text in enumerate(TEXTS)
    ]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=rows,
        max_steps=steps,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    collate, padded = DataCollatorForLanguageModeling(tokenizer, mlm=False), []
    model.register_forward_pre_hook(
        lambda _, args, batch: padded.append(0 in batch["attention_mask"]), with_kwargs=True
    )
    trainer = transformers.Trainer(model, arguments, collate, records)
    trainer.train()
    assert all(padded)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], model


def test_smollm2_on_a_cpu(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    settings = {"tokens": 48, "rows": 2, "steps": 4, "use_cpu": True, "learning_rate": 1e-4}
    wanted, _ = losses(name, tokenizer, tmp_path, False, **settings)
    found, model = losses(name, tokenizer, tmp_path, True, **settings)
    assert found == pytest.approx(wanted, rel=1e-3) and max(found) < 6
    assert {f"{op}, in plain PyTorch" for op in ("rms_norm", "rope", "swiglu", "linear_cross_entropy")} <= ran(model)


@pytest.mark.gpu
def test_a_llama_on_its_tuned_path(tmp_path):
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel()
    inner.train_from_iterator(
        TEXTS, trainers.BpeTrainer(vocab_size=4096, special_tokens=["<pad>"], show_progress=False)
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>")
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=32000, num_hidden_layers=2, **sizes)  # Llama-3.2-1B's layers
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    if native := extensions.CUDA.is_available() and fw.device_facts().capability == (9, 0):
        extensions.CUDA.load(build=True)
    settings = {"tokens": 2048, "rows": 4, "steps": 20, "bf16": True, "learning_rate": 1e-4, "warmup_steps": 5}
    wanted, _ = losses(tmp_path / "model", tokenizer, tmp_path, False, **settings)
    found, model = losses(tmp_path / "model", tokenizer, tmp_path, True, **settings)
    print(fw.explain(model), found, wanted, sep="\n")
    assert found == pytest.approx(wanted, rel=5e-3) and found[-1] < found[0] - 2
    mlp = f"gated_mlp, in a {'native' if native else 'Triton'} kernel"
    assert {mlp, WHOLE, "the loss, a chunk of logits at a time"} <= ran(model)
