"""`Int8Cache`."""

from typing import Any

from torch import nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from fusewright.quant.batches import accepted
from fusewright.quant.cache.layer import BufferLayer, Storage

PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


def cache_argument(model: nn.Module, cache: Cache) -> dict[str, Cache]:
    """The keyword differs between versions of transformers."""
    if not (found := accepted(model, cache=cache) or accepted(model, past_key_values=cache)):
        raise ValueError(f"a {type(model).__name__} takes no cache of keys and values")
    return found


class Int8Cache(Cache):
    """A transformers cache that holds keys and values as int8, for a float model or an int8 one. It has no gradient.

    Pass it as `model.generate(..., past_key_values=Int8Cache(model.config))`. Each head of each token has its own
    scale. Layers that keep other state, such as a recurrent one, keep it as they do in `DynamicCache`. Newer versions
    of transformers call that argument `cache`, and warn about the older name.

    Args:
        config: the model's.
        static_scales: use the scales that `quantize(level="O3")` calibrated, one for a layer's keys and one for its
            values. Queries, the rotary step and attention's result are then int8 too. Models that normalise their keys,
            such as Qwen3, cannot use it.
    """

    def __init__(self, config: Any, *, static_scales: bool = False) -> None:
        if not hasattr(config, "get_text_config"):
            raise TypeError(f"config is a {type(config).__name__}; pass model.config")
        if getattr(config, "is_encoder_decoder", False):
            raise ValueError("config is an encoder-decoder's; Int8Cache is for decoder-only models")
        layers = DynamicCache(config=config).layers
        if not any(type(layer) in PLAIN_LAYERS for layer in layers):
            raise ValueError(f"a {config.model_type} model has no plain attention layer whose cache could be int8")
        self.static_scales = bool(static_scales)
        storage: Storage = "int8-static" if static_scales else "int8"
        super().__init__(
            layers=[
                BufferLayer(storage, getattr(layer, "sliding_window", None)) if type(layer) in PLAIN_LAYERS else layer
                for layer in layers
            ]
        )

    @property
    def nbytes(self) -> int:
        """Of the int8 layers' buffers, with their room to grow."""
        return sum(layer.nbytes for layer in self.layers if isinstance(layer, BufferLayer))
