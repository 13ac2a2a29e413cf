"""The scales that compressed-tensors has no place for. Other loaders ignore this file.

Format 1 is a safetensors file. `NAME.weight_scale` and `NAME.input_scale` belong to a matrix that the checkpoint holds
as floats on the int8 grid, and `NAME.output_scales` to any layer with static scales. The metadata has `fusewright`, the
format's number, and `layers`: JSON that gives each such matrix's `[activations, transposed]`.
"""

import json
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fusewright.nn.int8 import ACTIVATIONS, Activations
from fusewright.quant.checkpoint.layout import SIDECAR
from fusewright.quant.checkpoint.shards import Tensors, write_file

FORMAT = "1"


class OnGrid(NamedTuple):
    activations: Activations
    transposed: bool


def write(folder: Path, tensors: dict[str, Tensor], layers: dict[str, OnGrid]) -> None:
    if tensors:
        copies = {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}
        write_file(folder / SIDECAR, copies, fusewright=FORMAT, layers=json.dumps(layers))


def read(tensors: Tensors) -> dict[str, OnGrid]:
    """Adds the file's tensors to the others."""
    path = tensors.folder / SIDECAR
    if not path.exists():
        return {}
    metadata = tensors.add(path)
    if (found := metadata.get("fusewright")) != FORMAT:
        raise ValueError(f"{path} has format {found}; this fusewright reads format {FORMAT}, so upgrade it")
    try:
        layers = {name: OnGrid(*fields) for name, fields in json.loads(metadata["layers"]).items()}
        if wrong := {layer.activations for layer in layers.values()} - set(ACTIVATIONS):
            raise ValueError(f"unknown activations {wrong}")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}); fetch or save it again") from error
    return layers
