"""A checkpoint of which `AutoModelForCausalLM` loads only the text model, as with Qwen3.5 and Llama 4."""

from typing import Any

import torch
from torch import nn

from fusewright.quant.checkpoint.load import locate


def whole_config(name: str, model: Any) -> Any:
    """None if `model` is all that the checkpoint `name` holds."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.from_pretrained(locate(name, weights=False), trust_remote_code=False)
    if type(config) is type(model.config) or not config.sub_configs:
        return None
    with torch.device("meta"):
        _text_stack(AutoModelForImageTextToText.from_config(config), model)  # it raises now, not after training
    return config


def _text_stack(whole: Any, model: Any) -> nn.Module:
    wanted = model.get_decoder().state_dict().keys()
    for module in whole.modules():
        if module.state_dict().keys() == wanted:
            return module  # type: ignore[no-any-return]
    raise ValueError(f"{type(whole).__name__} holds no {type(model.get_decoder()).__name__} to put the result into")


def put_back(name: str, model: Any) -> Any:
    """The whole checkpoint, with the tensors of `model` in place of its text model's."""
    from transformers import AutoModelForImageTextToText

    whole, notes = AutoModelForImageTextToText.from_pretrained(
        name,
        dtype=model.dtype,
        use_safetensors=True,
        trust_remote_code=False,
        use_kernels=False,
        output_loading_info=True,
    )
    if (rows := len(model.get_input_embeddings().weight)) != len(whole.get_input_embeddings().weight):
        whole.resize_token_embeddings(rows, mean_resizing=False)
    stack, head = _text_stack(whole, model), whole.get_output_embeddings()
    stack.load_state_dict(model.get_decoder().state_dict(), assign=True)
    head.load_state_dict(model.get_output_embeddings().state_dict(), assign=True)
    if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        head.weight = whole.get_input_embeddings().weight
    # If the checkpoint had the config of a tower and none of its weights, those would be random.
    inside = tuple(f"{place}." for place, module in whole.named_modules() if module in (stack, head))
    others = {key for key in whole.state_dict() if not key.startswith(inside)}
    return model if others <= set(notes["missing_keys"]) else whole
