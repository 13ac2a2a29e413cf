"""One attention layer's keys and values, in buffers with room to grow."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from fusewright.hf.placeholder import computed
from fusewright.ops.int8.attention.api import APPEND
from fusewright.quant.cache.cached import Cached, Stored
from fusewright.quant.fusion.results import Static

Storage = Literal["float", "int8", "int8-static"]
_LEAST_ROOM = 64
_NOT_STATIC = (
    "a cache with static scales needs a model that fusewright quantised at level 'O3', whose attention only projects "
    "and rotates its keys, as Llama's does; give this one the int8 cache without static scales"
)


class BufferLayer(CacheLayerMixin):
    is_croppable = True

    def __init__(self, storage: Storage, window: int | None = None, reserve: int = 0) -> None:
        self.storage, self.sliding_window, self.is_sliding, self._reserve = storage, window, bool(window), reserve
        self.record_past = False
        self.reset()

    def reset(self) -> None:
        self.is_initialized = self.is_compileable = False
        self._buffers: list[Tensor] = []
        """Keys and values, then their scales if each token has its own."""
        self._static_scales: list[Tensor] = []
        self._first = self._length = 0
        """The position of the token in slot 0, and of the next one."""
        self._span: Tensor | None = None

    def fix(self, span: Tensor) -> None:
        """From now on no shape changes, and no Python number: the caller keeps `[position, position + 1]` in `span`."""
        self._span, self.is_compileable = span, True

    def rewind(self) -> None:
        """Forgets the tokens and undoes `fix`, but keeps the buffers, whose addresses a graph may hold."""
        self._first = self._length = 0
        self._span, self.is_compileable = None, False

    def lazy_initialization(self, key_states: Any, value_states: Any) -> None:
        self.dtypes, self.device = (key_states.dtype, value_states.dtype), key_states.device
        for x in (key_states, value_states):
            dtype = x.dtype if self.storage == "float" else torch.int8
            self._buffers.append(torch.zeros(*x.shape[:2], self._reserve, x.shape[3], dtype=dtype, device=x.device))
        if self.storage == "int8":
            self._buffers += [x.new_zeros(x.shape[:3], dtype=torch.float32) for x in self._buffers]
        self.is_initialized = True

    def _oldest_needed(self, length: int) -> int:
        return max(length - self.sliding_window + 1, 0) if self.sliding_window else 0

    def _make_room(self, tokens: int) -> None:
        first = self._first if self.record_past else self._oldest_needed(self._length)
        needed, capacity = self._length + tokens - first, self._buffers[0].shape[2]
        wanted = needed + max(needed // 8, _LEAST_ROOM)
        if self._length + tokens - self._first <= capacity and (first == self._first or capacity <= 2 * wanted):
            return
        grown = [old.new_zeros(*old.shape[:2], wanted, *old.shape[3:]) for old in self._buffers]
        for old, new in zip(self._buffers, grown, strict=True):
            new[:, :, : self._length - first] = old[:, :, first - self._first : self._length - self._first]
        self._buffers, self._first = grown, first

    def _stored(self, buffers: list[Tensor], *rest: Any) -> list[Stored]:
        statics = [scale.expand(x.shape[:3]) for scale, x in zip(self._static_scales, buffers, strict=False)]
        scales: list[Any] = buffers[2:] or statics or [None, None]
        return [Stored(*parts, *rest) for parts in zip(buffers[:2], scales, self.dtypes, strict=True)]

    def _from(self, position: int, end: int) -> list[Tensor]:
        return [buffer[:, :, position - self._first : end - self._first] for buffer in self._buffers]

    def _new_tokens(self, *both: Any) -> list[Tensor]:
        if self.storage != "int8-static":
            return computed(list(both))
        if not all(type(x) is Static and x.is_pending() for x in both):
            raise ValueError(_NOT_STATIC)
        self._static_scales = [x.scale for x in both]
        return [x.ints for x in both]

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._floats_after)(key_states, value_states)
        stored = self._write(key_states, value_states)
        if self.storage == "float" and self._span is None:
            return tuple(x.floats() for x in stored)
        return tuple(map(Cached, stored))

    def _floats_after(self, key_states: Any, value_states: Any) -> tuple[Tensor, ...]:
        return tuple(x.floats() for x in self._write(key_states, value_states))

    def _write(self, key_states: Any, value_states: Any) -> list[Stored]:
        new = self._new_tokens(key_states, value_states)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        for x, buffer in zip(new, self._buffers, strict=False):
            if (*x.shape[:2], *x.shape[3:], x.device) != (*buffer.shape[:2], *buffer.shape[3:], buffer.device):
                raise ValueError(
                    f"the cache holds {len(buffer)} sequences of {buffer.shape[1]} heads on {buffer.device}, but got "
                    f"shape {tuple(x.shape)} on {x.device}; use a new cache for each batch, or reset() it"
                )
        sources = tuple(x for x in new if x.requires_grad) if torch.is_grad_enabled() else ()
        new, no_scales = [x.detach() for x in new] if sources else new, [None] * (4 - len(self._buffers))
        if self._span is not None:
            APPEND(*new, *self._buffers, *no_scales, self._span[:1])
            return self._stored(self._buffers, self._span[1:])
        begin, end = self._oldest_needed(self._length), self._length + new[0].shape[2]
        self._make_room(end - self._length)
        APPEND(*new, *self._from(self._length, end), *no_scales, None)
        self._length = end
        return self._stored(self._from(begin, end), None, sources)

    def _floats(self, which: int) -> Tensor | None:
        begin = self._oldest_needed(self._length)
        return self._stored(self._from(begin, self._length))[which].floats() if self.is_initialized else None

    @property
    def keys(self) -> Tensor | None:
        """A copy in floats."""
        return self._floats(0)

    @property
    def values(self) -> Tensor | None:
        return self._floats(1)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if self._span is not None:
            return self._buffers[0].shape[2], 0
        begin = self._oldest_needed(self._length)
        return self._length + query_length - begin, begin

    def get_seq_length(self) -> Any:
        return self._length if self._span is None else self._span[0]

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    get_max_cache_shape = get_max_length

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def crop(self, tokens: int) -> None:
        """Drops `-tokens` from the end. A positive number is the length to keep."""
        length = min(tokens, self._length) if tokens > 0 else max(self._length + tokens, 0)
        if self._oldest_needed(length) < self._first:
            raise ValueError("a sliding window has dropped those tokens; call activate_past_recording() beforehand")
        self._length = length

    def _rearrange(self, function: Callable[[Tensor], Tensor]) -> None:
        self._buffers = [function(buffer).contiguous() for buffer in self._buffers]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._rearrange(lambda buffer: buffer.index_select(0, beam_idx.to(buffer.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._rearrange(lambda buffer: buffer.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._rearrange(lambda buffer: buffer[indices])
