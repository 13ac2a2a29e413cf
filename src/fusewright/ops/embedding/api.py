"""`embedding`: validation, then dispatch."""

import torch
from torch import Tensor

from fusewright.ops.common import check_device, check_float
from fusewright.ops.embedding.reference import EmbeddingOptions
from fusewright.ops.indices import check_values
from fusewright.runtime.dispatch import Backend, Op
from fusewright.runtime.triton_support import opaque_refusal, triton_refusal


def _triton_refusal(options: EmbeddingOptions, ids: Tensor, weight: Tensor) -> str | None:
    return opaque_refusal(ids) or triton_refusal(weight)


EMBEDDING = Op(
    "embedding",
    Backend("triton", 20, "fusewright.ops.embedding.kernels:embedding", _triton_refusal),
    Backend("torch", 0, "fusewright.ops.embedding.reference:embedding"),
)


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """`weight[input]`. The gradient is summed in float32, in a fixed order, and rounded once.

    Args:
        input: int32 or int64, of any shape.
        weight: `[rows, width]`.
        padding_idx: as in PyTorch, that row is returned as it is, usually zeros, and gets no gradient.
    """
    if not isinstance(input, Tensor) or input.dtype not in (torch.int64, torch.int32):
        found = input.dtype if isinstance(input, Tensor) else f"a {type(input).__name__}"
        raise TypeError(f"input is {found}; pass a tensor of int32 or int64 ids")
    check_float("weight", weight)
    check_device("weight", weight, "input", input)
    if weight.dim() != 2 or not weight.shape[0]:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; it must be [rows, width], with at least one row")
    rows, ids = weight.shape[0], input.reshape(-1)
    if padding_idx is not None and not (isinstance(padding_idx, int) and -rows <= padding_idx < rows):
        raise ValueError(f"padding_idx is {padding_idx}; it must be one of the weight's {rows} rows")
    if ids.is_cpu and not torch.compiler.is_compiling():  # elsewhere PyTorch's gather asserts
        check_values((ids < 0) | (ids >= rows), ids, "input", f"it must be a row in [0, {rows})", "")
    args = (EmbeddingOptions(rows, -1 if padding_idx is None else padding_idx % rows), ids, weight)
    if EMBEDDING.registered and (result := EMBEDDING.offer((input, weight, padding_idx), *args)) is not None:
        return result  # type: ignore[no-any-return]
    return EMBEDDING(*args)[0].reshape(*input.shape, weight.shape[1])  # type: ignore[no-any-return]
