"""PyTorch's own GroupNorm and Embedding, swapped only at the sizes where ours measured faster on an H100.

Where the embedding is also the lazy head, its tokens' rows are added to the head's gradient in place, which gains in
small batches too. That needs a plain `nn.Embedding`, which Gemma's and BART's are not, of 2**25 elements on a GPU, with
four rows or more for each token, and neither sharding nor a dispatch mode. The parameter's gradient and its hooks stay
dense; only a hook on the lookup's `grad_fn` sees a sparse one.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf.recipe import UNUSUAL, Recipe, is_plain, unfused
from fusewright.ops.embedding.api import EMBEDDING, embedding
from fusewright.ops.group_norm.api import group_norm
from fusewright.runtime.decisions import note
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.dispatch import forced_backend
from fusewright.runtime.triton_support import triton_refusal

_LEAST_ELEMENTS, _LEAST_ROWS = 2**25, 2**15
_ROWS_A_TOKEN = 4
"""With fewer, adding the tokens' rows to a tied head's gradient would save little."""
_AS_FAST = "PyTorch's own is as fast, except for large inputs on a GPU"


def _pays(x: Tensor, elements: int) -> bool:
    return forced_backend() == "triton" or (x.is_cuda and elements >= _LEAST_ELEMENTS and forced_backend() is None)


class GroupNormRecipe(Recipe):
    def __str__(self) -> str:
        return "group_norm, for large GPU inputs"

    def run(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        vectors = [vector for vector in (module.weight, module.bias) if vector is not None]
        if kwargs or len(args) != 1 or not is_plain(x := args[0]):
            return unfused(UNUSUAL, module, *args, **kwargs)
        if not _pays(x, x.numel()):
            return unfused(_AS_FAST, module, x)
        # Under autocast the stock one may return float32.
        alike = all(is_plain(vector) and vector.dtype is x.dtype for vector in vectors)
        if not alike or not x.is_contiguous() or (autocast_dtype(x) and x.dtype is not torch.float32):
            return unfused(UNUSUAL, module, x)
        return group_norm(x, module.num_groups, module.weight, module.bias, eps=module.eps)


class EmbeddingRecipe(Recipe):
    def __str__(self) -> str:
        return "embedding, for the gradient of large GPU inputs and tied tables"

    def run(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        weight = module.weight
        plain = not kwargs and len(args) == 1 and type(args[0]) is Tensor and is_plain(weight)
        if not (plain and _is_a_lookup(module)):
            return unfused(UNUSUAL, module, *args, **kwargs)
        if not (weight.requires_grad and torch.is_grad_enabled()):
            return unfused("only its gradient can be made faster, and none is taken", module, *args)
        ids, padding = args[0], module.padding_idx
        many = _pays(weight, ids.numel() * weight.shape[-1])
        if 0 < _ROWS_A_TOKEN * ids.numel() <= weight.shape[0] and _suits_tied(weight):
            from fusewright.ops.embedding.tied import lookup

            note("a lookup, whose gradient can join a tied head's in place")
            return lookup(weight, ids, -1 if padding is None else padding % weight.shape[0], many)
        return embedding(ids, weight, padding) if many else unfused(_AS_FAST, module, ids)


def _suits_tied(weight: Tensor) -> bool:
    large = weight.shape[-1] and _pays(weight, weight.numel())
    return bool(large) and not EMBEDDING.registered and triton_refusal(weight) is None


def _is_a_lookup(module: Any) -> bool:
    return module.max_norm is None and not module.sparse and not module.scale_grad_by_freq


def recognise_group_norm(module: nn.Module) -> GroupNormRecipe | None:
    return GroupNormRecipe() if type(module).forward is nn.GroupNorm.forward else None


def recognise_embedding(module: Any) -> EmbeddingRecipe | None:
    takes = type(module).forward is nn.Embedding.forward and module.num_embeddings >= _LEAST_ROWS
    return EmbeddingRecipe() if takes and _is_a_lookup(module) else None
