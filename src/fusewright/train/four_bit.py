"""A frozen model in bitsandbytes' 4 bits. transformers quantises each weight as it reads it."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fusewright.quant.checkpoint.config import KEYS
from fusewright.train.parking import Park
from fusewright.train.stored_model import stored_config, stored_dtype

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_READ_BY_MAMBA = ("x_proj", "dt_proj", "out_proj", "lm_head")
"""It reads their weights without calling them. A list takes the place of transformers' own, which holds the head."""


def _stored_method(config: dict[str, Any]) -> Any:
    return next(
        (part[key] for part in (config, config.get("text_config") or {}) for key in KEYS if part.get(key)), None
    )


def check_trainable(name: str, four_bit: bool) -> None:
    if not (method := _stored_method(stored_config(name))):
        return
    if not (isinstance(method, dict) and method.get("load_in_4bit")):
        raise ValueError(
            f"{name} is quantised, and not to bitsandbytes' 4 bits, so it cannot be trained; pass its float checkpoint"
        )
    if not four_bit:
        raise ValueError(f"{name} is quantised to 4 bits, so only adapters can be trained on it; pass --lora --4bit")


def stored_width(name: str) -> int:
    """The bytes of each of the checkpoint's float values, or the least that they can be."""
    return 4 if stored_dtype(stored_config(name)) is torch.float32 else 2


def loading_options(name: str, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """For `from_pretrained`. A checkpoint that has 4 bits already brings its own settings."""
    from transformers import BitsAndBytesConfig

    options: dict[str, Any] = {"device_map": {"": device}}
    if not _stored_method(config := stored_config(name)):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=list(_READ_BY_MAMBA) if "mamba" in str(config).lower() else None,
        )
    return options


def layers_of(model: nn.Module) -> dict[str, Any]:
    """Not PEFT's wrappers of them, whose class has the same name."""
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    return {name: layer for name, layer in linears.items() if type(layer).__name__ == "Linear4bit"}


def settle(model: "PreTrainedModel") -> None:
    """Makes its 4-bit layers, if it has any, fit to train through."""
    if not (layers := layers_of(model)):
        return
    dtype = model.config.dtype
    for parameter in model.parameters():  # a 4-bit checkpoint's float weights come as stored, whatever was asked for
        if parameter.dtype in (torch.bfloat16, torch.float16) and not hasattr(parameter, "quant_state"):
            parameter.data = parameter.data.to(dtype)
    for layer in layers.values():
        layer.compute_dtype = dtype  # a checkpoint names its own, which is float32 unless its author chose
        layer.support_avx512bf16_for_cpu = False  # else evaluating repacks the weight for a kernel with no gradient


def count(parameter: Tensor) -> int:
    """Of its values, packed or not."""
    state = getattr(parameter, "quant_state", None)
    return int((state.shape if state else parameter.shape).numel())


def dequantise(model: "PreTrainedModel", park: Park) -> None:
    """As `model.dequantize()`, but each float weight goes to `park` before the next is made."""
    if not (layers := layers_of(model)):
        return
    from bitsandbytes.functional import dequantize_4bit

    dtype = model.dtype
    for name in list(layers):
        layer = layers.pop(name)
        weight, sizes = (
            dequantize_4bit(layer.weight.data, layer.weight.quant_state),
            (layer.in_features, layer.out_features),
        )
        with torch.device("meta"):
            if layer.source_cls is nn.Linear:
                plain = nn.Linear(*sizes)
            else:  # GPT-2's Conv1D, which is transposed
                plain, weight = layer.source_cls(*sizes[::-1]), weight.T
        plain.weight, plain.bias = nn.Parameter(park(weight.to(dtype))), layer.bias
        model.set_submodule(name, plain)
    model.hf_quantizer.remove_quantization_config(model)
    model.is_loaded_in_4bit = False
    model._weight_conversions = None  # saving would reverse the 4-bit ones too
