"""A quantised model's `save_pretrained`."""

import copy
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewright.hf.experts import is_stack
from fusewright.nn.int8 import ACTIVATIONS, QuantizedLinear
from fusewright.ops.fp8.products import E4M3
from fusewright.ops.narrow.reference import floats
from fusewright.quant.checkpoint import config, names, sidecar, vllm
from fusewright.quant.checkpoint.companions import copy_companions
from fusewright.quant.checkpoint.destination import check_destination
from fusewright.quant.checkpoint.folder import rehearsing, replacing
from fusewright.quant.checkpoint.layout import GENERATION_CONFIG, PACKED
from fusewright.quant.checkpoint.names import Piece
from fusewright.quant.checkpoint.shards import write_shards
from fusewright.quant.experts import STACKS, QuantizedExperts
from fusewright.quant.survey import is_matrix_layer
from fusewright.runtime.errors import first_line

Foreign = Mapping[str, bool]
"""The path of each quantised layer that was no `nn.Linear`: whether its weight was `[in, out]`."""
_UNITS = {"KB": 10**3, "MB": 10**6, "GB": 10**9, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}
_FIXED_OPTIONS = {
    "safe_serialization": True,
    "save_compressed": True,
    "save_original_format": True,
    "state_dict": None,
    "variant": None,
    "push_to_hub": False,
}
"""Other callers' options, each with the one value that it may have."""


class _Matrix(NamedTuple):
    path: str
    layer: QuantizedLinear
    shape: tuple[int, ...]
    pieces: list[Piece]
    on_grid: bool
    """Stock transformers loads int8 into `nn.Linear` alone, so the others are stored as the floats they stand for.

    So is a layer that vLLM joins to a float one.
    """
    transposed: bool


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Of every matrix, int8 or float."""
    found: dict[str, tuple[int, ...]] = {}
    for path, module in model.named_modules():
        if isinstance(module, QuantizedExperts):
            for name in STACKS:
                found[f"{path}.{name}"] = module.num_experts, getattr(module, name).out_features // module.num_experts
        elif is_matrix_layer(module) and path not in found:
            found[f"{path}.weight"] = (len(module.weight),)  # type: ignore[arg-type]
        elif is_stack(module):
            found |= {f"{path}.{name}": p.shape[:2] for name, p in module.named_parameters() if p.dim() == 3}
    return found


class _Plan:
    def __init__(self, model: Any, foreign: Foreign, int8_experts: bool) -> None:
        self.model, shapes = model, _shapes(model)
        self.matrices: list[_Matrix] = []
        self.ignore: dict[str, None] = {}
        self.targets: dict[str, list[str]] = {}
        self.stacks: dict[str, bool] = {}
        """As in `vllm.obstacles`."""
        modules, published = dict(model.named_modules()), names.stored_pieces(model, shapes)
        is_int8 = {
            piece.name: isinstance(modules.get(key.removesuffix(".weight")), QuantizedLinear)
            for key, pieces in published.items()
            for piece in pieces
        }
        joined = vllm.joined_to([name for name in is_int8 if not is_int8[name]], is_int8, model.config.model_type)
        for key, pieces in published.items():
            path, shape = key.removesuffix(".weight"), shapes[key]
            layer, stacked = modules.get(path), len(shape) > 1
            as_floats = not isinstance(layer, QuantizedLinear) or path in foreign or (stacked and not int8_experts)
            as_floats |= any(piece.name in joined for piece in pieces)
            if pieces[0].is_stack and not as_floats:
                pieces = names.expert_pieces(key, shape)
            known = [path, *(piece.name for piece in pieces)]
            if stacked:  # each library has its own names below the experts' module
                known = [f"re:{re.escape(re.sub(r'([.][0-9]+)?[.][^.]+$', '', name))}[.]" for name in known]
            if as_floats:
                self.ignore |= dict.fromkeys(known)
            if as_floats and stacked:
                usual, quantised = pieces[0].name, is_int8[pieces[0].name]
                if pieces[0].is_stack and quantised:  # a float one keeps its published name
                    (usual,) = names.renamed(model, {key: model.get_submodule(path).weight})
                if usual != key:
                    self.stacks[usual] = quantised
                pieces = names.own_pieces(key, shape)
            if isinstance(layer, QuantizedLinear):
                self.matrices.append(_Matrix(path, layer, shape, pieces, as_floats, foreign.get(path, False)))
                self.targets.setdefault(layer.format, []).extend(dict.fromkeys(known))
        stored = [matrix for matrix in self.matrices if not matrix.on_grid]
        experts = {matrix.layer.format for matrix in stored if len(matrix.shape) > 1}
        scales = [matrix.layer.weight_scale[piece.rows] for matrix in stored for piece in matrix.pieces]
        # vLLM takes int8 experts only with a scale for each channel, so a single scale is repeated.
        self.per_channel = "token" in experts or not (scales and self.targets.keys() <= {*ACTIVATIONS})
        self.per_channel = self.per_channel or any(bool((s != s[0]).any()) for s in scales)
        self.obstacles = vllm.obstacles(model.config.model_type, self.targets, experts, self.stacks)

    def _scales(self, matrix: _Matrix) -> Iterator[tuple[str, Tensor]]:
        for piece in matrix.pieces:
            scale = matrix.layer.weight_scale[piece.rows]
            # transformers 5.17 runs a vision-language model's weights in the dtype of their stored scales.
            scale = narrow if torch.equal(narrow := scale.to(self.model.dtype), scale) else scale
            yield f"{piece.name}.weight_scale", scale if self.per_channel or matrix.on_grid else scale[0]
            if matrix.layer.input_scale is not None:
                yield f"{piece.name}.input_scale", matrix.layer.input_scale

    def _floats(self) -> dict[str, Tensor]:
        from transformers.modeling_utils import remove_tied_weights_from_state_dict

        int8, dropped = {matrix.path for matrix in self.matrices}, self.model._keys_to_ignore_on_save or ()
        state = self.model.state_dict()
        state = {
            key: value for key, value in state.items() if key.rpartition(".")[0] not in int8 and key not in dropped
        }
        return names.renamed(self.model, remove_tied_weights_from_state_dict(state, self.model))

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._floats().items()
        for matrix in self.matrices:
            layer = matrix.layer
            for piece in matrix.pieces:
                weight = layer.weight[piece.rows]
                if matrix.on_grid:  # even bfloat16 is off by less than half a step, so the integers come back
                    weight = floats(weight, layer.weight_scale[piece.rows].float(), self.model.dtype)
                weight = weight.view(*matrix.shape, -1) if piece.is_stack else weight
                if weight.dtype is torch.int32:
                    yield piece.weight + PACKED, weight
                    yield f"{piece.weight}_shape", torch.tensor([piece.height, layer.in_features], device="cpu")
                else:
                    weight = weight.view(E4M3) if weight.dtype is torch.uint8 else weight
                    yield piece.weight, weight.T if matrix.transposed else weight
                if layer.bias is not None:
                    yield f"{piece.name}.bias", layer.bias[piece.rows]
            if not matrix.on_grid:
                yield from self._scales(matrix)

    def write_sidecar(self, folder: Path) -> None:
        tensors: dict[str, Tensor] = {}
        layers: dict[str, sidecar.OnGrid] = {}
        for matrix in self.matrices:
            if matrix.on_grid:
                tensors |= dict(self._scales(matrix))
                layers |= {p.name: sidecar.OnGrid(matrix.layer.format, matrix.transposed) for p in matrix.pieces}
            if matrix.layer.output_scales is not None:
                tensors[f"{matrix.pieces[0].name}.output_scales"] = matrix.layer.output_scales
        sidecar.write(folder, tensors, layers)


def _write_configs(model: Any, quantization: dict[str, Any], folder: Path) -> None:
    written = copy.deepcopy(model.config)
    written.dtype, written.architectures = model.dtype, [type(model).__name__]
    written.quantization_config = quantization
    for part in filter(None, (getattr(written, name, None) for name in written.sub_configs)):
        part.dtype = model.dtype  # each holds the one that it was loaded in
    try:
        written.save_pretrained(folder)
        if model.can_generate():
            # Its own `save_pretrained` refuses settings that many published models have.
            model.generation_config.to_json_file(folder / GENERATION_CONFIG)
    except OSError:
        raise
    except Exception as error:  # each architecture checks its config in its own way
        raise ValueError(f"transformers cannot save the model's config: {first_line(error)}") from error


def _write_preprocessing(tokenizer: Any, processor_from: str | None, folder: Path) -> None:
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if processor_from is not None:
        copy_companions(processor_from, folder)


def check_folder(folder: Path, tokenizer: Any, processor_from: str | None) -> None:
    """Raises if a save there would replace a file of the user's, or cannot write the tokenizer or the processor."""
    with rehearsing(folder) as draft:
        _write_preprocessing(tokenizer, processor_from, draft)


def check_float_model(model: Any, folder: Path, dtype: torch.dtype, int8_experts: bool, bits: int = 8) -> None:
    """Raises what saving the model in `dtype` would, once it is quantised."""
    with tempfile.TemporaryDirectory() as draft:
        _write_configs(model, config.describe(True, {}, []), Path(draft))
    narrow = {m.weight for m in model.modules() if isinstance(m, nn.Linear) and m is not model.get_output_embeddings()}
    narrow |= {weight for m in model.modules() if int8_experts and is_stack(m) for weight in m.parameters()}
    least = sum(weight.numel() * (bits / 8 if weight in narrow else dtype.itemsize) for weight in model.parameters())
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < least:  # some network drives report no size
        raise OSError(
            f"the checkpoint needs at least {least / 1e6:,.1f} MB, and {folder} has {usage.free / 1e6:,.1f} MB free; "
            "make room, or choose another folder"
        )


def _bytes(size: int | str) -> int:
    if isinstance(size, int) and size > 0:
        return size
    if (parts := re.fullmatch(r"(\d+\.?\d*) ?(\w+)", str(size).upper())) and parts[2] in _UNITS:
        return int(float(parts[1]) * _UNITS[parts[2]])
    raise ValueError(f"max_shard_size is {size!r}; pass a number of bytes, or text such as '5GB'")


def save_pretrained(
    model: Any,
    foreign: Foreign,
    /,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *,
    max_shard_size: int | str = "2GB",
    tokenizer: Any = None,
    processor_from: str | None = None,
    int8_experts: bool = False,
    **options: Any,
) -> None:
    """Writes a compressed-tensors checkpoint. If that fails or is interrupted, the earlier one stays whole.

    It refuses to replace a file that fusewright did not write, and warns if vLLM cannot load the result.

    Pickles of int8 models name this function and hold its first two arguments, so those must stay.

    Args:
        max_shard_size: also the memory that saving takes.
        tokenizer: saved in the same step, in place of the one that an earlier save wrote.
        processor_from: the float checkpoint's folder or hub name. Its processor's files are copied in the same step.
        int8_experts: stores experts quantised, in any scheme, and not as floats. Stock transformers may not load them.
    """
    for name, value in options.items():
        if name != "token" and value is not _FIXED_OPTIONS.get(name, ...):
            raise TypeError(f"a quantised model's save_pretrained cannot take {name}={value!r:.40}; leave it out")
    if getattr(model, "peft_config", None):
        raise ValueError(
            "the quantised model has PEFT adapters, which this format cannot hold; merge them before quantize"
        )
    limit = _bytes(max_shard_size)
    if is_main_process:
        plan = _Plan(model, foreign, int8_experts)
        check_destination(folder := Path(save_directory).expanduser())
        with replacing(folder) as draft:
            _write_preprocessing(tokenizer, processor_from, draft)
            _write_configs(model, config.describe(plan.per_channel, plan.targets, list(plan.ignore)), draft)
            write_shards(draft, plan.tensors(), limit)
            plan.write_sidecar(draft)
        for obstacle in plan.obstacles:
            warnings.warn(obstacle, stacklevel=2)
