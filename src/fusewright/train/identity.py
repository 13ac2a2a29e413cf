"""What `--resume` compares of `--model`. None of it depends on where the model lies, or on how it is loaded."""

import hashlib
from typing import TYPE_CHECKING, Any

import torch

from fusewright.quant.checkpoint.layout import CONFIG
from fusewright.quant.checkpoint.load import locate
from fusewright.quant.checkpoint.shards import Tensors, read_json

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PROVENANCE = ("transformers_version", "_name_or_path")


def _flat(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        elif key not in _PROVENANCE:
            flat[prefix + key] = value
    return flat


def identity(name: str) -> dict[str, Any]:
    """The config's values, and a digest of every byte of every stored tensor, however they are sharded."""
    folder, digest = locate(name), hashlib.sha256()
    tensors = Tensors(folder)
    for key in sorted(tensors.files):
        tensor = tensors.take(key)
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return {"config": _flat(read_json(folder / CONFIG)), "model": digest.hexdigest()[:32]}


def sampled_weights(model: "PreTrainedModel") -> str:
    """All that a run of format 1 recorded of its model."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        sample = parameter.detach().flatten()[:: parameter.numel() // 256 + 1]
        digest.update(sample.bfloat16().float().numpy().tobytes())
    return digest.hexdigest()[:16]
