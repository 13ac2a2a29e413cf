"""Padded batches, adapters and 4-bit weights for the tests of blocks."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusewright as fw
from fusewright.hf.block.description import BY_MODULES, HALF, UNPADDED, WHOLE
from tests.support.models import assert_same_step, step, tiny

LAYOUTS = ("full", "right", "left", "both sides", "amid", "pads labelled", "an empty row")


def layout(name, device="cpu", tokens=21, seed=0):
    ids = torch.randint(3, 250, (3, tokens), generator=torch.Generator().manual_seed(seed))
    place, lengths = torch.arange(tokens), torch.tensor([[tokens], [tokens // 4], [tokens * 2 // 3]])
    real = {
        "full": place >= 0 * lengths,
        "left": place >= tokens - lengths,
        "both sides": (place >= torch.tensor([[0], [2], [3]])) & (place < lengths),
        "amid": (place < lengths) & (place % 7 != 2),
        "an empty row": place < lengths * torch.tensor([[1], [0], [1]]),
    }.get(name, place < lengths)
    labels = ids if name == "pads labelled" else ids.masked_fill(~real, -100)
    batch = {"input_ids": ids, "attention_mask": real.long(), "labels": labels}
    return {key: value.to(device) for key, value in batch.items()} | {"use_cache": False}


def layers_of(model):
    return [layer for layer in model.modules() if type(layer).__name__.endswith("DecoderLayer")]


def paths(model):
    """How each decoder layer ran: "whole", "half" or "modules", with "flat" if it left padding out."""
    ran, names = fw.explain(model).ran, {module: name for name, module in model.named_modules()}
    words = {WHOLE: "whole", HALF: "half", BY_MODULES: "modules", UNPADDED: "flat"}
    return [
        " ".join(word for what, word in words.items() if what in ran.get(names[layer], ()))
        for layer in layers_of(model)
    ]


def same_step(stock, patched, batch, tolerance=2e-4):
    assert_same_step(step(patched, batch), step(stock, batch), tolerance)
    return paths(patched)


def with_twin(stock):
    fw.patch(patched := copy.deepcopy(stock))
    return stock, patched


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False} | options
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(**options)).train()


def in_four_bits(folder, device, model_type="llama", dtype=torch.float32, **options):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    tiny(model_type, num_hidden_layers=2).save_pretrained(folder)
    options = {f"bnb_4bit_{name}": value for name, value in ({"compute_dtype": dtype} | options).items()}
    config = BitsAndBytesConfig(load_in_4bit=True, **options)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map={"": device}, dtype=dtype
    )


class largest_tensor(TorchDispatchMode):
    """Of those that operators make inside the block."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result
