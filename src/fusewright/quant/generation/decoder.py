"""A model with a cache of fixed shape, so that one recorded step decodes every token."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache

from fusewright.quant.batches import accepted
from fusewright.quant.cache.api import PLAIN_LAYERS, Int8Cache, cache_argument
from fusewright.quant.cache.layer import BufferLayer, Storage
from fusewright.quant.generation.graph import Recorder, Step

_LEAST_CAPACITY, _TRIAL_PROMPT, _TRIAL_TOKENS = 8, 4, 3
_SAME_KERNELS, _OTHER_KERNELS = 0.08, 0.2
"""How far logits may differ. Int8 steps enlarge any change of rounding to a few percent."""


def _is_close(found: Tensor, wanted: Tensor, tolerance: float) -> bool:
    found, wanted = (y.float() - y.float().mean(-1, keepdim=True) for y in (found, wanted))
    return bool((found - wanted).norm() <= tolerance * wanted.norm())


def _generated(model: Any, storage: Storage) -> tuple[Tensor, Tensor]:
    """A few tokens and their logits, by transformers' own loop."""
    ids = torch.arange(3, 3 + _TRIAL_PROMPT, device=model.device)[None]
    lengths = {"min_new_tokens": _TRIAL_TOKENS, "max_new_tokens": _TRIAL_TOKENS, "stop_strings": None}
    options = generate_options(model, ids, storage) | lengths | {"return_dict_in_generate": True}
    result = model.generate(ids, do_sample=False, output_logits=True, **options)
    return result.sequences[0], torch.cat(result.logits)


def generate_options(model: Any, ids: Tensor, storage: Storage) -> dict[str, Any]:
    """For plain sequences, whatever the model's generation config asks for."""
    options = {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False, "use_cache": True}
    cache = {}
    if storage != "float":
        cache = cache_argument(model, Int8Cache(model.config, static_scales=storage == "int8-static"))
    return {**options, **cache, "attention_mask": torch.ones_like(ids), "cache_implementation": None}


def _check_rotary(config: Any, capacity: int) -> None:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and capacity > (limit := rope.get("original_max_position_embeddings", 0)):
        raise ValueError(f"its rotary frequencies change after {limit} tokens")


class _Stepper:
    def __init__(self, model: Any, storage: Storage, capacity: int, rows: int = 1) -> None:
        layers = DynamicCache(config=model.config).layers
        if not layers or any(type(layer) not in PLAIN_LAYERS for layer in layers):
            raise ValueError("it keeps other state than keys and values")
        self._model, self.capacity, device = model, capacity, model.device
        # Sliding windows keep every token too. The model's mask hides the old ones.
        self._layers = [BufferLayer(storage, reserve=self.capacity) for _ in layers]
        self._cache = Cache(layers=self._layers)
        self._cache.static_scales = storage == "int8-static"
        self._token = torch.zeros(rows, 1, dtype=torch.int64, device=device)
        self._span = torch.zeros(2, dtype=torch.int64, device=device)
        self._mask = torch.ones(rows, self.capacity, dtype=torch.int64, device=device)
        self._padding = torch.zeros_like(self._token)
        self._left = 0
        self._replay: Step = self._step

    def trial(self, ids: Tensor) -> Tensor:
        rows = ids.expand(len(self._token), -1)
        first = self.prefill(rows[:, :_TRIAL_PROMPT])[-1:]
        return torch.cat([first, *(self.decode(tokens)[-1:].clone() for tokens in rows.T[_TRIAL_PROMPT:-1])])

    def _logits(self, ids: Tensor, **options: Any) -> Tensor:
        model = self._model
        options = accepted(model, use_cache=True, logits_to_keep=1, **options) | cache_argument(model, self._cache)
        return model(input_ids=ids, **options).logits[:, -1]

    def _step(self) -> Tensor:
        positions = self._span[None, :1] if len(self._token) == 1 else self._span[:1] - self._padding
        logits = self._logits(self._token, position_ids=positions, attention_mask=self._mask)
        self._span.add_(1)
        return logits

    def prefill(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        """Starts new sequences, `[rows, tokens]`, which are padded on the left. Returns the next logits."""
        length = ids.shape[1]
        if length > self.capacity:
            raise ValueError(f"the prompt has {length} tokens, and the decoder has room for {self.capacity}")
        for layer in self._layers:
            layer.rewind()
        self._mask.fill_(1)[:, :length] = 1 if mask is None else mask
        self._padding.copy_((self._mask == 0).sum(1, keepdim=True))
        positions = (torch.arange(length, device=ids.device) - self._padding).clamp(min=0)
        logits = self._logits(ids, position_ids=positions, **({} if mask is None else {"attention_mask": mask}))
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
        self._token.copy_(token.view(-1, 1))
        return self._replay()


class Decoder(_Stepper):
    """Use it without gradients. Making one raises if the model's step cannot be recorded, or replays wrongly."""

    def __init__(self, model: Any, storage: Storage, capacity: int, record: Recorder, rows: int = 1) -> None:
        _check_rotary(model.config, capacity)
        super().__init__(model, storage, max(capacity, _LEAST_CAPACITY), rows)
        self.prefill(self._token)
        self._replay = record(self._step)
        # Other tokens and positions than were recorded, which shows anything of them that the recording kept.
        ids, usual = _generated(model, storage)
        replayed = self.trial(ids)
        # The last step fills this cache, so it is right even in a model that takes the cache's size for its position.
        full = _Stepper(model, storage, len(ids) - 1).trial(ids)
        if not (_is_close(replayed[-1], full[-1], _SAME_KERNELS) and _is_close(replayed, usual, _OTHER_KERNELS)):
            raise ValueError("a replayed step gave other logits")
