"""Where Axolotl looks for `_FSDPForwardRedirection`."""

from fusewright.compat.liger.transformers.fsdp import _FSDPForwardRedirection

__all__ = ["_FSDPForwardRedirection"]
