"""A model with a cache of fixed shape, so that one recorded step decodes every token."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache

from fusewright.quant.batches import accepted
from fusewright.quant.cache.api import PLAIN_LAYERS, cache_argument
from fusewright.quant.cache.layer import BufferLayer, Storage
from fusewright.quant.generation.graph import Recorder

_LEAST_CAPACITY = 8
_TOLERANCE = 0.01


class Decoder:
    """Use it without gradients. Making one raises if the model's step cannot be recorded."""

    def __init__(self, model: Any, storage: Storage, capacity: int, record: Recorder) -> None:
        layers = DynamicCache(config=model.config).layers
        if not layers or any(type(layer) not in PLAIN_LAYERS for layer in layers):
            raise ValueError("it keeps other state than keys and values")
        self._model, self.capacity, device = model, max(capacity, _LEAST_CAPACITY), model.device
        # Sliding windows keep every token too. The model's mask hides the old ones.
        self._layers = [BufferLayer(storage, reserve=self.capacity) for _ in layers]
        self._cache = Cache(layers=self._layers)
        self._cache.static_scales = storage == "int8-static"
        self._token = torch.zeros(1, 1, dtype=torch.int64, device=device)
        self._span = torch.zeros(2, dtype=torch.int64, device=device)
        self._mask = torch.ones(1, self.capacity, dtype=torch.int64, device=device)
        self._left = 0
        self.prefill(self._token)
        replay = record(self._step)
        self._replay = self._step
        wanted = self._trial()
        self._replay = replay
        if not (self._trial() - wanted).norm() <= _TOLERANCE * wanted.norm():
            raise ValueError("a replayed step gave other logits")

    def _trial(self) -> Tensor:
        """On other tokens and positions than were recorded, which shows anything of them that the recording kept."""
        ids = torch.arange(1, 7, device=self._token.device)
        self.prefill(ids[None, :4])
        logits = torch.cat([self.decode(token).float().clone() for token in ids[4:]])
        return logits - logits.mean(-1, keepdim=True)

    def _logits(self, ids: Tensor, **options: Any) -> Tensor:
        model = self._model
        options = accepted(model, use_cache=True, logits_to_keep=1, **options) | cache_argument(model, self._cache)
        return model(input_ids=ids, **options).logits[:, -1]  # type: ignore[no-any-return]

    def _step(self) -> Tensor:
        logits = self._logits(self._token, position_ids=self._span[None, :1], attention_mask=self._mask)
        self._span.add_(1)
        return logits

    def prefill(self, ids: Tensor) -> Tensor:
        """Starts a new sequence, `[1, tokens]`. Returns the logits of the next token."""
        length = ids.shape[1]
        if length > self.capacity:
            raise ValueError(f"the prompt has {length} tokens, and the decoder has room for {self.capacity}")
        for layer in self._layers:
            layer.rewind()
        logits = self._logits(ids)
        torch.arange(length, length + 2, out=self._span)
        for layer in self._layers:
            layer.fix(self._span)
        self._left = self.capacity - length
        return logits

    def decode(self, token: Tensor) -> Tensor:
        """The logits after one more token. The next call overwrites them."""
        if not self._left:
            raise ValueError(f"the decoder's room for {self.capacity} tokens is used up")
        self._left -= 1
        self._token.copy_(token.view(1, 1))
        return self._replay()
