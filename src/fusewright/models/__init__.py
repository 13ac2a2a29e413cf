"""A K3-style hybrid of Kimi Delta Attention and latent attention, as a transformers model. See docs/model.md.

The classes load on first use, because transformers takes seconds to import.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusewright.models.config import KdaHybridConfig
    from fusewright.models.hybrid import KdaHybridForCausalLM, KdaHybridModel

__all__ = ["KdaHybridConfig", "KdaHybridForCausalLM", "KdaHybridModel", "register"]


def register() -> None:
    """Lets `AutoConfig`, `AutoModel` and `AutoModelForCausalLM` load the hybrid. Using one of its classes does too."""
    importlib.import_module("fusewright.models.hybrid")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fusewright.models' has no attribute {name!r}")
    return getattr(importlib.import_module("fusewright.models.hybrid"), name)
