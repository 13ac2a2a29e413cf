"""The names of a checkpoint's files."""

import re

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SIDECAR = "fusewright.scales"
"""A safetensors file. With that suffix, vLLM would take it for a shard."""
PACKED = "_packed"
"""Follows the key of a 4-bit weight."""
TOKENIZER_CONFIG, TOKENIZER, CHAT_TEMPLATE = "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"
MORE_TEMPLATES = "additional_chat_templates"
RUN_RECORD = "fusewright-run.json"
"""Marks the folder of a training run."""
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def is_model_file(name: str) -> bool:
    """As opposed to the files of the tokenizer and the processor."""
    return name in (CONFIG, GENERATION_CONFIG, WEIGHTS, INDEX, SIDECAR) or bool(_SHARD.fullmatch(name))
