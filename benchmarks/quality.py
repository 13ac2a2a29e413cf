"""Records what quantising costs two pretrained models in perplexity, on the real kernels.

    python benchmarks/quality.py CALIBRATION_FILE TEST_FILE OUT.json

The docs' figures use WikiText-2's raw validation and test splits. If llm-compressor is installed, its GPTQ recipes get
the same windows of the first model.
"""

import copy
import datetime
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusewright as fw
from fusewright.bench import results
from fusewright.data.documents import read_documents
from fusewright.data.tokens import token_windows
from fusewright.quant.cache.api import cache_argument
from fusewright.quant.perplexity import Window, perplexity
from fusewright.testing.environment import versions

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
TOKENS = 512
SETTINGS = {
    "the default": {},
    "alpha=0.5": {"alpha": 0.5},
    "alpha=None": {"alpha": None},
    'level="O1"': {"level": "O1"},
    'level="O2"': {"level": "O2"},
    'level="O3"': {"level": "O3"},
}
SCHEMES = {
    'scheme="w8a8"': {"scheme": "w8a8"},
    'scheme="w8a8", compensate=True': {"scheme": "w8a8", "compensate": True},
    'scheme="fp8"': {"scheme": "fp8"},
    'scheme="w4a16"': {"scheme": "w4a16"},
    'scheme="w4a16", compensate=False': {"scheme": "w4a16", "compensate": False},
}


def with_int8_cache(model, windows) -> float:
    def add_cache(module, args, kwargs):
        return args, {**kwargs, "use_cache": True, **cache_argument(model, fw.Int8Cache(model.config))}

    with model.register_forward_pre_hook(add_cache, with_kwargs=True):
        return perplexity(model, windows)


def with_llm_compressor(stock, tokenizer, batches, windows) -> dict[str, float]:
    """SmolLM2's width of 576 takes groups of 64, here as in `quantize`."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    def four_bits(target: str, size: int) -> dict:
        weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": size}
        return {"targets": [target], "weights": weights}

    groups = {"down": four_bits("re:.*down_proj", 128), "others": four_bits("re:.*(q|k|v|o|gate|up)_proj", 64)}
    recipes = {
        "W8A8": [
            SmoothQuantModifier(smoothing_strength=0.8),
            GPTQModifier(targets="Linear", scheme="W8A8", ignore=["lm_head"]),
        ],
        "W4A16": [GPTQModifier(ignore=["lm_head"], config_groups=groups)],
    }
    data = Dataset.from_list([{"input_ids": ids[0].tolist(), "attention_mask": [1] * TOKENS} for ids in batches])
    found, sizes = {}, {"max_seq_length": TOKENS, "num_calibration_samples": len(batches)}
    for name, recipe in recipes.items():
        oneshot(model=(model := copy.deepcopy(stock)), processor=tokenizer, dataset=data, recipe=recipe, **sizes)
        found[f"llm-compressor, {name}"] = perplexity(model, windows)
    return found


def measure(
    name: str, settings: dict, count: int, calibration_file: str, test_file: str, device: torch.device
) -> dict[str, float]:
    """It calibrates on `count` windows, and scores twice as many."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_safetensors=True).to(device)
    batches = token_windows(read_documents(calibration_file), tokenizer, count, TOKENS)
    windows = list(map(Window, token_windows(read_documents(test_file), tokenizer, 2 * count, TOKENS)))
    found = {"float": perplexity(stock, windows)}
    for label, options in settings.items():
        fw.quantize(model := copy.deepcopy(stock), batches, **options)
        found[label] = perplexity(model, windows)
        if not options:
            found[f"{label}, with Int8Cache"] = with_int8_cache(model, windows)
        print(name, found, flush=True)
    if settings is SCHEMES and find_spec("llmcompressor"):
        found |= with_llm_compressor(stock, tokenizer, batches, windows)
    return found


def main(calibration_file: str, test_file: str, out: str) -> None:
    facts = fw.device_facts()
    x = torch.ones(TOKENS, 64, device=facts.device)
    backend = fw.explain(fw.int8_linear, x, x.to(torch.int8), x[:, 0].clone()).backend
    environment = {"device": facts.name, "backend": backend, "date": str(datetime.date.today()), **versions()}
    rest = calibration_file, test_file, facts.device
    found = {name: measure(name, SETTINGS, 8, *rest) for name in MODELS}
    schemes = {MODELS[0]: measure(MODELS[0], SCHEMES, 16, *rest)}
    results.save(Path(out), {"environment": environment, "perplexity": found, "schemes": schemes})


if __name__ == "__main__":
    main(*sys.argv[1:])
