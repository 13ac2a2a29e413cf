"""The scales that compressed-tensors has no place for. Other loaders ignore this file.

Format 1 is a safetensors file. `NAME.weight_scale` and `NAME.input_scale` belong to a matrix that the checkpoint holds
as floats on its grid, and `NAME.output_scales` to any layer with static scales. The metadata has `fusewright`, the
format's number, and `layers`: JSON that gives each such matrix's `[format, transposed]`. Format 2 is the same,
and is written if a matrix is not int8.
"""

import json
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fusewright.nn.int8 import ACTIVATIONS
from fusewright.quant.checkpoint.layout import SIDECAR
from fusewright.quant.checkpoint.shards import Tensors, write_file
from fusewright.quant.formats import is_format

FORMATS = ("1", "2")


class OnGrid(NamedTuple):
    format: str
    transposed: bool


def write(folder: Path, tensors: dict[str, Tensor], layers: dict[str, OnGrid]) -> None:
    if tensors:
        copies = {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}
        number = FORMATS[any(layer.format not in ACTIVATIONS for layer in layers.values())]
        write_file(folder / SIDECAR, copies, fusewright=number, layers=json.dumps(layers))


def read(tensors: Tensors) -> dict[str, OnGrid]:
    """Adds the file's tensors to the others."""
    path = tensors.folder / SIDECAR
    if not path.exists():
        return {}
    metadata = tensors.add(path)
    if (found := metadata.get("fusewright")) not in FORMATS:
        raise ValueError(f"{path} has format {found}; this fusewright reads up to format {FORMATS[-1]}, so upgrade it")
    try:
        layers = {name: OnGrid(*fields) for name, fields in json.loads(metadata["layers"]).items()}
        if wrong := {layer.format for layer in layers.values() if not is_format(layer.format)}:
            raise ValueError(f"unknown formats {wrong}")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}); fetch or save it again") from error
    return layers
