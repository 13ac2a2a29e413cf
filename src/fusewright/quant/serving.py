"""The last step of `quantize` and `load_quantized`.

The layers that read one norm then share one product. In `w8a8`, norms and SwiGLU emit int8; under O2, whose scale needs
a second pass, SiLU runs inside the gate's product instead. In `w4a16`, one token's norm and SwiGLU run inside the
product. Experts run grouped on a GPU, with their inputs in floats, and one after another on a CPU.
"""

from functools import partial
from typing import Any

from fusewright.nn.int8 import QuantizedLinear
from fusewright.quant.checkpoint.save import Foreign, save_pretrained
from fusewright.quant.fusion.install import fuse


def prepare(model: Any, foreign: Foreign) -> dict[str, str]:
    """Readies a model whose layers have just been quantised. Returns each module's fused step."""
    model.eval().requires_grad_(False)
    for path, module in model.named_modules():
        if hasattr(type(module), "save_pretrained"):  # the backbone has one too
            prefix = f"{path}." if path else ""
            inside = {name.removeprefix(prefix): foreign[name] for name in foreign if name.startswith(prefix)}
            # A strong reference, so that `load_quantized(a).save_pretrained(b)` still has its model.
            if any(isinstance(child, QuantizedLinear) for child in module.modules()):
                module.save_pretrained = partial(save_pretrained, module, inside)
    return fuse(model)
