"""What a layer gets in place of its mask and its cache, when it runs on the tokens that count."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusewright.ops.block.batch import Batch


def _as_rows(batch: Batch, heads: Tensor) -> Tensor:
    """From `[1, heads, count, size]` to `[rows, heads, length, size]`."""
    return batch.padded(heads.transpose(1, 2)).transpose(1, 2)


class FlatMask(NamedTuple):
    batch: Batch
    mask: Tensor


class FlatCache(NamedTuple):
    """For a cache that holds no earlier tokens."""

    batch: Batch
    cache: Any

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.cache.update(_as_rows(self.batch, k), _as_rows(self.batch, v), *args, **kwargs)
        return k, v


def attend(function: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Calls one of transformers' attention functions. Under a `FlatMask`, that alone sees the padded rows."""
    if len(args) != 4 or type(args[3]) is not FlatMask:
        return function(module, *args, **kwargs)
    batch, mask = args[3]
    y, weights = function(module, *(_as_rows(batch, x) for x in args[:3]), mask, **kwargs)
    return batch.flat(y), weights
