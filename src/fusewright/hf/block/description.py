"""What probing found a layer to be. Children are named, not held, so that copies of the layer share it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from fusewright.ops.attention.options import AttentionOptions

MASK, TABLES = "attention_mask", "position_embeddings"
CACHES = ("cache", "past_key_values")

# What `explain` says of a layer.
WHOLE, HALF = "one block of norms, products, attention and residual adds", "one block for its attention half"
BY_MODULES = "its modules, one by one"
UNPADDED, PADDED = "only the tokens that count", "every position, padding included"
RECOMPUTES = "a second forward pass inside the backward one, for checkpointing"


class LayerCall(NamedTuple):
    x: Tensor
    given: dict[str, Any]
    """The other arguments."""
    cache_name: str | None
    """The argument that holds a cache, which is empty."""


@dataclass(frozen=True)
class Half:
    """`x + scale * after(inner(before(x)))`, where either norm may be absent."""

    inner: str
    before: str | None
    after: str | None
    scale: float


@dataclass(frozen=True)
class Rotary:
    interleaved: bool
    tables: str
    """As `rotary` names their forms."""
    partial: bool
    """Whether the tables may be narrower than a head."""


@dataclass(frozen=True)
class AttentionForm:
    projections: tuple[str, ...]
    """Those of q, k and v, or one that gives all three, and then the output's."""
    heads: int
    shared_heads: int
    size: int
    options: AttentionOptions
    sinks: str | None
    """The parameter that holds them."""
    knows_eager: bool
    """Whether the model's eager function is proven to compute this too."""
    is_causal: bool
    """Without a mask."""
    norms: tuple[str, ...]
    """Those of q and k, or none."""
    norms_by_head: bool
    rotary: Rotary | None
    cache_index: int
    forward: Callable[..., Any]
    """The code that was probed."""
    config: tuple[tuple[str, Any], ...]
    """What it read from the model's config."""


@dataclass(frozen=True)
class Block:
    attention: Half
    form: AttentionForm
    feed_forward: Half
    """Around a gated MLP or a mixture of experts."""
    dropouts: tuple[str, ...]
    """The children that must drop nothing."""
    names: tuple[str, ...]
    """The parameters of the layer's forward."""

    @cached_property
    def kind(self) -> str:
        """The same for layers that differ only in their place."""
        return sys.intern(repr(replace(self, form=replace(self.form, cache_index=0))))
