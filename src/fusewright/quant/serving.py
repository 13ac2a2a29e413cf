"""The last step of `quantize` and `load_quantized`."""

from functools import partial
from typing import Any

from fusewright.quant.checkpoint.save import Foreign, save_pretrained
from fusewright.quant.fusion.install import fuse


def prepare(model: Any, foreign: Foreign) -> dict[str, str]:
    """Readies a model whose layers have just become int8. Returns each module's fused step."""
    model.eval().requires_grad_(False)
    # A strong reference, so that `load_quantized(a).save_pretrained(b)` still has its model.
    model.save_pretrained = partial(save_pretrained, model, foreign)
    return fuse(model)
