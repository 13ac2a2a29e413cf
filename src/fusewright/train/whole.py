"""A checkpoint of which `AutoModelForCausalLM` loads only the text model, as with Qwen3.5 and Llama 4."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import nn

from fusewright.quant.checkpoint.load import locate

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


def whole_config(name: str, model: "PreTrainedModel") -> "PreTrainedConfig | None":
    """None if `model` is all that the checkpoint `name` holds."""
    from transformers import MODEL_FOR_MULTIMODAL_LM_MAPPING, AutoConfig, AutoModelForMultimodalLM

    config = AutoConfig.from_pretrained(locate(name, weights=False), trust_remote_code=False)
    if type(config) is type(model.config) or type(config) not in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return None
    with torch.device("meta"):
        _text_stack(AutoModelForMultimodalLM.from_config(config), model)  # it raises now, not after training
    return config


def _own_stack(model: "PreTrainedModel") -> nn.Module:
    """All but the head."""
    return next(child for child in model.children() if model.get_input_embeddings() in child.modules())


def _text_stack(whole: nn.Module, model: "PreTrainedModel") -> nn.Module:
    wanted = {name for name in _own_stack(model).state_dict() if ".weight." not in name}  # those are 4-bit scales
    for module in whole.modules():
        if module.state_dict().keys() == wanted:
            return module
    raise ValueError(f"{type(whole).__name__} has no place for the weights of {type(model).__name__}, once trained")


def put_back(model: "PreTrainedModel", whole: "PreTrainedModel") -> "PreTrainedModel":
    """`whole`, with the tensors of `model` in place of its text model's."""
    if type(whole) is type(model):  # the checkpoint has a tower's config, but not its weights
        return model
    if (rows := len(model.get_input_embeddings().weight)) != len(whole.get_input_embeddings().weight):
        whole.resize_token_embeddings(rows, mean_resizing=False)
    stack, head = _text_stack(whole, model), whole.get_output_embeddings()
    stack.load_state_dict(_own_stack(model).state_dict(), assign=True)
    head.load_state_dict(model.get_output_embeddings().state_dict(), assign=True)
    if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        head.weight = whole.get_input_embeddings().weight
    _follow_head(whole, model)
    return whole


@contextmanager
def text_model_of(whole: "PreTrainedModel") -> Iterator["PreTrainedModel"]:
    """What `AutoModelForCausalLM` would have loaded. It is made of the modules of `whole`, which gets its changes."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    if isinstance(whole, MODEL_FOR_CAUSAL_LM_MAPPING.get(type(whole.config), object)):
        yield whole
        return
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(whole.config))
    name = next(name for name, child in model.named_children() if child is _own_stack(model))
    model.set_submodule(name, _text_stack(whole, model))
    model.set_output_embeddings(whole.get_output_embeddings())
    yield model
    whole.set_output_embeddings(model.get_output_embeddings())
    _follow_head(whole, model)


def _follow_head(whole: "PreTrainedModel", model: "PreTrainedModel") -> None:
    """An adapter may have grown it, or untied it from the embedding."""
    text = whole.config.get_text_config()
    text.vocab_size = model.config.get_text_config().vocab_size
    if whole.get_output_embeddings().weight is not whole.get_input_embeddings().weight:
        whole.config.tie_word_embeddings = text.tie_word_embeddings = False
