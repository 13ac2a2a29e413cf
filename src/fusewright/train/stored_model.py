"""What a model's folder says of it, before it is loaded."""

from pathlib import Path
from typing import Any

import torch

from fusewright.quant.checkpoint.folder import READY
from fusewright.quant.checkpoint.layout import CONFIG, RUN_RECORD
from fusewright.quant.checkpoint.load import locate
from fusewright.quant.checkpoint.shards import read_json


def is_run_without_model(folder: Path) -> bool:
    """It is unfinished, or wrote only an adapter."""
    return (folder / RUN_RECORD).is_file() and not any((folder / file).exists() for file in (CONFIG, READY))


def stored_config(name: str) -> dict[str, Any]:
    if is_run_without_model(folder := Path(name).expanduser()):
        raise FileNotFoundError(f"the run in {folder} is unfinished; repeat its train command with --resume")
    return read_json(locate(name, weights=False) / CONFIG)


def stored_dtype(config: dict[str, Any]) -> torch.dtype | None:
    name = config.get("dtype") or config.get("torch_dtype")
    return getattr(torch, name) if name in ("float32", "bfloat16", "float16") else None
