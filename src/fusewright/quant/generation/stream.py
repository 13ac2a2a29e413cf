"""`model.generate` for one sequence, with its loop replaced where a recorded step can decode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright.quant.batches import longest_input
from fusewright.quant.cache.api import Int8Cache, cache_argument
from fusewright.quant.cache.layer import Storage
from fusewright.quant.generation.decoder import Decoder
from fusewright.quant.generation.graph import Recorder, cuda_graph


def _loop(
    decoder: Decoder, streamer: Any, model: Any, ids: Tensor, logits_processor: Any, generation_config: Any, **_: Any
) -> Tensor:
    """transformers has prepared the processors. The host reads each token while the GPU works on the next."""
    start, end, device = ids.shape[1], generation_config.max_length, ids.device
    stops = generation_config.eos_token_id
    stops = set(stops) if isinstance(stops, list | tuple) else {stops}
    arrived = torch.cuda.Event() if device.type == "cuda" else None
    host = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=arrived is not None)
    logits, ids = decoder.prefill(ids), torch.cat([ids, ids.new_zeros(1, end - start)], 1)
    for position in range(start, end):
        scores = logits_processor(ids[:, :position], logits.to(torch.float32, copy=True))
        token = torch.multinomial(scores.softmax(-1), 1)[0] if generation_config.do_sample else scores.argmax(-1)
        ids[:, position] = token
        host.copy_(token, non_blocking=True)
        if arrived:
            arrived.record()
        if position + 1 < end:
            logits = decoder.decode(token)
        if arrived:
            arrived.synchronize()
        streamer.put(host.clone())
        if int(host) in stops:
            break
    streamer.end()
    return ids[:, : position + 1]


def stream(
    model: Any,
    ids: Tensor,
    streamer: Any,
    notify: Callable[[str], object],
    *,
    max_new_tokens: int,
    storage: Storage = "float",
    record: Recorder | None = None,
    **options: Any,
) -> Tensor:
    """Returns the new tokens. `streamer` and `options` are as in `model.generate`. `notify` is told of slow paths."""
    length, limit = ids.shape[1], longest_input(model)
    if limit and length >= limit:
        raise ValueError(f"the prompt has {length} tokens, but the model has {limit} positions; shorten it")
    if limit and length + max_new_tokens > limit:
        max_new_tokens = limit - length
        notify(f"The model has {limit} positions, so it stops after {max_new_tokens} new tokens.")
    if storage != "float":
        options |= cache_argument(model, Int8Cache(model.config, static_scales=storage == "int8-static"))
    record = record or (cuda_graph if model.device.type == "cuda" else None)
    ids = ids.to(model.device)
    with torch.no_grad():
        if record:
            try:
                decoder = Decoder(model, storage, length + max_new_tokens, record)
            except Exception as error:  # the model's own code, with a cache that it was not written for
                notify(f"This model's decoding cannot be replayed as a graph, so it is slower: {error}".splitlines()[0])
            else:
                options["custom_generate"] = partial(_loop, decoder, streamer)
        result = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            streamer=streamer,
            max_new_tokens=max_new_tokens,
            **{"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False, "use_cache": True},
            cache_implementation=None,
            **options,
        )
    return result[0, length:]  # type: ignore[no-any-return]
