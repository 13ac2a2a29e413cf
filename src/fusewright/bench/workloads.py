"""The fine-tuning steps that people really run: their batches, and each contestant's model."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewright.hf.patch import patch
from fusewright.train.shapes import random_model, training_dtype

OURS = ("fusewright", "triton", "bfloat16")
_LONGEST, _PROMPT_SHARE = 2048, 0.4
_LORA = {"r": 16, "lora_alpha": 32, "target_modules": [f"{name}_proj" for name in "q k v o gate up down".split()]}


class Workload(NamedTuple):
    label: str
    shape: str
    rows: int
    tokens: int
    """In a full row, or in the median record."""
    steps: int
    rivals: tuple[str, ...] = ("pytorch", "liger", "unsloth")
    is_padded: bool = True
    dropout: float | None = 0.0
    """LoRA's. With None, all weights are trained."""
    four_bit: bool = False
    float32: bool = False
    """The weights' dtype. Products are in bfloat16 all the same."""
    checkpoints: bool = True
    in_trl: bool = False
    in_fp8: bool = False
    """Then the rival "bfloat16" is the patch without it."""


GPU = [
    Workload("8B LoRA, 2 short records", "Llama-3-8B", 2, 200, 10),
    Workload("8B QLoRA, 2 short records", "Llama-3-8B", 2, 200, 10, four_bit=True),
    Workload("8B LoRA with dropout, 8 records", "Llama-3-8B", 8, 400, 6, dropout=0.05),
    Workload("8B QLoRA, 2 full rows", "Llama-3-8B", 2, 2048, 4, is_padded=False, four_bit=True),
    Workload(
        "0.6B in float32, 8 records", "Qwen3-0.6B", 8, 300, 12, ("pytorch", "liger", "triton"), dropout=None,
        float32=True,
    ),
    Workload(
        "0.6B, 8 full rows, no checkpointing", "Qwen3-0.6B", 8, 2048, 6, ("compile", "triton"), is_padded=False,
        dropout=None, checkpoints=False,
    ),
]  # fmt: skip
GPU_TRL = [Workload("8B LoRA, 2 short records, in SFTTrainer", "Llama-3-8B", 2, 200, 20, ("pytorch",), in_trl=True)]
_WHOLE: dict[str, Any] = {"is_padded": False, "dropout": None, "checkpoints": False}
GPU_ATTENTION = [
    Workload("Gemma 3 1B, 2x4096", "Gemma-3-1B", 2, 4096, 6, ("compile",), **_WHOLE),
    Workload("gpt-oss, 4 layers, 1x4096", "gpt-oss-20b (4 layers)", 1, 4096, 4, ("pytorch",), **_WHOLE),
]
_FP8: dict[str, Any] = _WHOLE | {"in_fp8": True}
GPU_FP8 = [
    Workload("1B, 8x2048", "Llama-3.2-1B", 8, 2048, 6, ("bfloat16", "torchao"), **_FP8),
    Workload("3B, 2x4096", "Llama-3.2-3B", 2, 4096, 4, ("bfloat16", "torchao"), **_FP8),
    Workload("8B LoRA, 2x2048", "Llama-3-8B", 2, 2048, 4, ("bfloat16",), False, checkpoints=False, in_fp8=True),
    Workload("30B-A3B, 4 layers, 8x2048", "Qwen3-30B-A3B (4 layers)", 8, 2048, 6, ("bfloat16",), **_FP8),
    GPU[2]._replace(rivals=("bfloat16",), in_fp8=True),
    Workload("1B, 2x2048", "Llama-3.2-1B", 2, 2048, 10, ("bfloat16",), **_FP8),
    Workload("0.6B, 8x2048", "Qwen3-0.6B", 8, 2048, 6, ("bfloat16",), **_FP8),
]
CPU = [Workload("135M LoRA, 4 records", "SmolLM2-135M", 4, 48, 4, ("pytorch",))]


def _length(median: int, generator: random.Random) -> int:
    return max(8, min(int(median * generator.lognormvariate(0, 0.7)), _LONGEST))


def packed_lengths(median: int, tokens: int) -> list[int]:
    """The records of one row. The last is cut."""
    generator, lengths = random.Random(0), list[int]()
    while (room := tokens - sum(lengths)) > 0:
        lengths.append(min(_length(median, generator), room))
    return lengths


def batches(work: Workload, vocabulary: int) -> Iterator[dict[str, Tensor]]:
    """Records' lengths are log-normal. Each begins with a prompt, which has no labels."""
    lengths, generator = random.Random(0), torch.Generator().manual_seed(0)
    while True:
        if not work.is_padded:
            ids = torch.randint(5, vocabulary, (work.rows, work.tokens), generator=generator)
            yield {"input_ids": ids, "labels": ids}
            continue
        ends = torch.tensor([_length(work.tokens, lengths) for _ in range(work.rows)])[:, None]
        places = torch.arange(int(ends.max()))
        real = places < ends
        ids = torch.randint(5, vocabulary, real.shape, generator=generator) * real
        labels = ids.masked_fill(~real | (places < _PROMPT_SHARE * ends), -100)
        yield {"input_ids": ids, "attention_mask": real.long(), "labels": labels}


def tokenizer() -> Any:
    """For the tools that insist on one. It sees no text."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    words = {word: index for index, word in enumerate([*special.values(), "a"])}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(words, unk_token="<unk>")), **special)


def _store_in_nf4(model: Any) -> None:
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name in [name for name, child in model.model.layers.named_modules() if type(child) is nn.Linear]:
        weight = model.model.layers.get_submodule(name).weight.data
        layer: Any = Linear4bit(weight.shape[1], len(weight), False, weight.dtype, quant_type="nf4", device="meta")
        stored: Any = Params4bit(weight, requires_grad=False, quant_type="nf4", module=layer)
        layer.weight = stored.to(weight.device)
        model.model.layers.set_submodule(name, layer)
    model.is_loaded_in_4bit = True


def _in_unsloth(work: Workload, device: torch.device, scratch: Path) -> Any:
    """It takes only a saved model."""
    from unsloth import FastLanguageModel

    if not (folder := scratch / work.shape).exists():
        random_model(work.shape, device, torch.bfloat16).save_pretrained(folder)
        tokenizer().save_pretrained(folder)
    model, _ = FastLanguageModel.from_pretrained(
        str(folder), max_seq_length=_LONGEST, dtype=torch.bfloat16, load_in_4bit=work.four_bit, fix_tokenizer=False,
        local_files_only=True,
    )  # fmt: skip
    return FastLanguageModel.get_peft_model(
        model, lora_dropout=work.dropout, use_gradient_checkpointing="unsloth", **_LORA
    )


def build(contestant: str, work: Workload, device: torch.device, scratch: Path) -> Any:
    if contestant == "unsloth":
        return _in_unsloth(work, device, scratch).train()
    model = base = random_model(work.shape, device, torch.float32 if work.float32 else training_dtype(device))
    if work.four_bit:
        _store_in_nf4(model)
    if work.checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if contestant == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=model)
    if work.dropout is not None:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(lora_dropout=work.dropout, **_LORA))  # type: ignore[arg-type]
    if contestant == "torchao":
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(base.model.layers)
    if contestant in ("compile", "torchao"):
        for layer in base.model.layers:
            layer.compile(dynamic=work.is_padded)
        base.loss_function = torch.compile(base.loss_function, dynamic=work.is_padded)
    if contestant in OURS:
        patch(model, strict=True, precision="fp8" if work.in_fp8 and contestant != "bfloat16" else None)
    return model.train()
