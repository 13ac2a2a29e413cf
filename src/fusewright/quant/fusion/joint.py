"""One product for the layers that read one input, such as q, k and v.

Their tensors lie side by side in one storage, so no weight is held twice and `state_dict` is unchanged. Moving or
copying the model parts them, and the next call joins them again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.nn.int8 import QuantizedLinear


def _side_by_side(parts: Sequence[Tensor]) -> Tensor | None:
    first, end = parts[0], parts[0].data_ptr()
    for part in parts:
        if part.data_ptr() != end or part.dtype is not first.dtype or not part.is_contiguous():
            return None
        end += part.nbytes
    storage = first.untyped_storage()
    if end > storage.data_ptr() + storage.nbytes():  # neighbours by the allocator's chance
        return None
    return first.as_strided((sum(len(part) for part in parts), *first.shape[1:]), first.stride())


def _joined(parts: Sequence[Any]) -> Tensor | None:
    first = parts[0]
    if any(type(part) is not nn.Parameter or part.device != first.device for part in parts):
        return None
    if (whole := _side_by_side(parts)) is not None or any(part.dtype is not first.dtype for part in parts):
        return whole
    with torch.inference_mode(first.is_inference()), torch.no_grad():
        whole = torch.cat(list(parts))
        for part, piece in zip(parts, whole.split([len(part) for part in parts]), strict=True):
            part.data = piece
    return whole


def joint_product(
    layers: Sequence[QuantizedLinear], x: Tensor, scale: Tensor | None, dtype: torch.dtype
) -> dict[Any, Tensor]:
    """Each layer's result, or nothing if they cannot be joined."""
    biases = [layer.bias for layer in layers]
    bias = None if biases[0] is None else _joined(biases)
    if bias is None and any(part is not None for part in biases):
        return {}
    weight, scales = _joined([layer.weight for layer in layers]), _joined([layer.weight_scale for layer in layers])
    if weight is None or scales is None:
        return {}
    whole = layers[0].multiply(x, weight, scales, bias, scale, out_dtype=dtype)
    return dict(zip(layers, whole.split([layer.out_features for layer in layers], -1), strict=True))
