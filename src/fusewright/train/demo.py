"""The model and the text of `fusewright demo`."""

import random
from pathlib import Path
from pydoc_data.topics import topics
from typing import TYPE_CHECKING, NamedTuple

import torch

from fusewright.quant.perplexity import Window
from fusewright.runtime.errors import first_line
from fusewright.train.shapes import random_model, training_dtype

if TYPE_CHECKING:
    from transformers import PreTrainedModel

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Loaded(NamedTuple):
    model: "PreTrainedModel"
    ids: list[int]
    notice: str | None
    """Set if the default model could not be had, and a stand-in is used."""


def records(ids: list[int], count: int, longest: int) -> list[Window]:
    """Passages whose lengths are log-normal, as those of chats are, about a third of the longest."""
    chance = random.Random(0)
    lengths = [max(2, min(int(longest / 3 * chance.lognormvariate(0, 0.7)), longest)) for _ in range(count)]
    starts = [chance.randrange(max(1, len(ids) - length)) for length in lengths]
    return [Window(torch.tensor([ids[start : start + length]])) for start, length in zip(starts, lengths, strict=True)]


def load(name: str, device: torch.device) -> Loaded:
    """The model, and Python's own reference manual as its tokens."""
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.utils import logging

    logging.set_verbosity_error()
    text, dtype = "\n\n".join(topics.values()), training_dtype(device)
    try:
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, use_safetensors=True, trust_remote_code=False, use_kernels=False
        )
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub client has no common base for its failures
        cause = first_line(error)
        if name != DEFAULT_MODEL:
            raise ValueError(
                f"cannot load {name!r} as a {'folder' if Path(name).exists() else 'hub model'}: {cause}"
            ) from error
        notice = (
            f"Offline? {name} could not be loaded ({cause}) Using random weights of its shape, and bytes as tokens."
        )
        return Loaded(random_model("SmolLM2-135M", device, dtype), list(text.encode()), notice)
    return Loaded(model.to(device), tokenizer(text, verbose=False)["input_ids"], None)
