"""What the commands that take a model share: their options, and loading it."""

import atexit
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import torch
import typer
from rich.console import Console

from fusewright.models import register
from fusewright.nn.int8 import ACTIVATIONS, QuantizedLinear
from fusewright.ops.int8.extensions import BY_DEVICE
from fusewright.quant.batches import check_length, longest_input, run
from fusewright.quant.checkpoint.config import KEYS
from fusewright.quant.checkpoint.folder import READY
from fusewright.quant.checkpoint.layout import GENERATION_CONFIG, TOKENIZER_CONFIG
from fusewright.quant.checkpoint.load import load_quantized
from fusewright.quant.checkpoint.shards import is_utf_8
from fusewright.runtime.errors import first_line
from fusewright.train import four_bit
from fusewright.train.adapter_folder import AdapterFolder, adapter_folder
from fusewright.train.adapters import merge
from fusewright.train.shapes import training_dtype
from fusewright.train.stored_model import stored_config, stored_dtype
from fusewright.train.whole import text_model_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A causal language model, as a folder or a hub name, or a PEFT adapter's folder."
    ),
]
DataOption = Annotated[Path, typer.Option(help="Plain text, JSON Lines, JSON, CSV or Parquet.", show_default=False)]
ColumnOption = Annotated[str | None, typer.Option(help="The column that holds the text. By default it is found.")]
SftOption = Annotated[bool, typer.Option("--sft", help="Read records as train --sft does, and score only answers.")]
TokensOption = Annotated[
    int | None, typer.Option(min=2, help="Tokens a window. By default 512, or the model's limit if that is less.")
]
DtypeOption = Annotated[
    Literal["float32", "bfloat16", "float16"] | None,
    typer.Option(help="To compute in. By default float32 on a CPU, and elsewhere the checkpoint's."),
]


def _readable(name: str) -> str:
    """A link stands in for a folder whose name is not UTF-8. It stays, as saving a tokenizer copies its files."""
    if is_utf_8(name):
        return name
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
    (link := Path(folder, "model")).symlink_to(Path(name).resolve(), target_is_directory=True)
    return str(link)


def base_config(adapter: AdapterFolder) -> dict[str, Any]:
    try:
        config = stored_config(adapter.base)
    except OSError as error:
        raise FileNotFoundError(
            f"the adapter {adapter.path} needs its base model: {error}. Correct base_model_name_or_path in its config"
        ) from error
    if is_quantized(config):
        raise ValueError(f"the base of {adapter.path}, {adapter.base}, is quantised; pass the merged model instead")
    return config


def is_quantized(config: dict[str, Any]) -> bool:
    return any(config.get(key) for key in KEYS)


def prepare_transformers() -> None:
    """Quietens it, and tells it of fusewright's own architecture."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    register()


def load_tokenizer(name: str) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    prepare_transformers()
    if adapter := adapter_folder(name):
        base_config(adapter)
        name = adapter.holder_of(TOKENIZER_CONFIG)
    if (Path(name) / READY).exists() or not (Path(name) / TOKENIZER_CONFIG).is_file():
        stored_config(name)  # it finishes a cut-off save, and explains a wrong name
    try:
        tokenizer = AutoTokenizer.from_pretrained(_readable(name), trust_remote_code=False)
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:  # what transformers builds from no files
            raise ValueError("it has no vocabulary")
    except Exception as error:  # the hub client and the tokenizers have no common base for their failures
        raise ValueError(f"cannot load a tokenizer from {name}: {first_line(error)}; save one there") from error
    return tokenizer


def _auto_classes(config: dict[str, Any], whole: bool) -> list[Any]:
    """In the order to try them. Of some vision-language models, the causal class builds the text model alone."""
    from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM
    from transformers.models.auto import modeling_auto

    kind = str(config.get("model_type"))
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    multimodal = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(kind)
    if multimodal and not causal:
        return [AutoModelForMultimodalLM]
    if whole and multimodal not in (None, causal) and causal not in (config.get("architectures") or ()):
        return [AutoModelForMultimodalLM, AutoModelForCausalLM]
    return [AutoModelForCausalLM]


def _check_reads_text(name: str, model: "PreTrainedModel") -> None:
    try:
        with torch.no_grad():
            run(model, torch.ones(1, 2, dtype=torch.int64))
    except Exception as error:  # the model's own code, which may need an image
        raise ValueError(f"{name} does not run on text alone, as the commands need: {first_line(error)}") from error


def _merge_into(model: "PreTrainedModel", adapter: AdapterFolder) -> None:
    from transformers import GenerationConfig

    try:
        with nullcontext(model) if adapter.adapts_the_whole else text_model_of(model) as adapted:
            merge(adapter.add_to(adapted), seed=0)
    except Exception as error:  # PEFT has no common base for its failures
        raise ValueError(f"cannot merge the adapter {adapter.path} into {adapter.base}: {first_line(error)}") from error
    if (holder := adapter.holder_of(GENERATION_CONFIG)) != adapter.base:
        model.generation_config = GenerationConfig.from_pretrained(holder)


def load_model(name: str, device: torch.device, dtype_name: str | None, whole: bool = False) -> "PreTrainedModel":
    """Float or quantised, or with an adapter merged in. `whole` keeps the parts that text never reaches."""
    prepare_transformers()
    if adapter := adapter_folder(name):
        base_config(adapter)
        _merge_into(model := load_model(adapter.base, device, dtype_name, whole or adapter.adapts_the_whole), adapter)
        return model
    config = stored_config(name)
    dtype = getattr(torch, dtype_name) if dtype_name else stored_dtype(config)
    if not dtype_name and (device.type == "cpu" or dtype is torch.bfloat16):
        dtype = training_dtype(device)
    if is_quantized(config):
        if not (model := load_quantized(name, device=device, dtype=dtype)).can_generate():
            raise ValueError(f"{name} is a {type(model).__name__}; the commands take causal language models")
        return model
    return load_stock(name, dtype, whole, device)


def load_stock(
    name: str, dtype: torch.dtype | None, whole: bool, device: torch.device | None = None, **options: Any
) -> "PreTrainedModel":
    """With transformers' own `from_pretrained`, which gets the `options`."""
    for auto in _auto_classes(stored_config(name), whole):
        try:
            model, notes = auto.from_pretrained(
                _readable(name),
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                use_kernels=False,
                output_loading_info=True,
                **options,
            )
        except Exception as error:
            raise ValueError(f"cannot load {name}: {first_line(error)}") from error
        if not notes["missing_keys"]:
            if device:
                model.to(device)
            four_bit.settle(model)
            if auto.__name__ != "AutoModelForCausalLM":
                _check_reads_text(name, model)
            return model
        del model  # the checkpoint may have been stripped of its vision tower
    raise ValueError(f"{name} lacks the tensor {min(notes['missing_keys'])}, so it is no whole causal model")


def _has_native(module: torch.nn.Module, device: torch.device) -> bool:
    return isinstance(module, QuantizedLinear) and module.format in (
        *ACTIVATIONS,
        *["int4/128"] * (device.type == "cuda"),
    )


def advise_build(console: Console, model: "PreTrainedModel") -> None:
    extension = BY_DEVICE.get(model.device.type)
    if extension and any(_has_native(module, model.device) for module in model.modules()):
        if extension.is_available() and not extension.find():
            console.print("The native kernels are not built, so this is slower; run `fusewright build` once.")


def window_length(model: "PreTrainedModel", tokens: int | None) -> int:
    length = tokens or min(512, longest_input(model) or 512)
    check_length(model, "a window", length)
    return length
