"""`model.generate` with its loop replaced where a recorded step can decode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList, StopStringCriteria

from fusewright.quant.batches import longest_input
from fusewright.quant.cache.layer import Storage
from fusewright.quant.generation.decoder import Decoder, generate_options
from fusewright.quant.generation.graph import Recorder, cuda_graph
from fusewright.runtime.errors import first_line


def _loop(
    decoder: Decoder,
    streamer: Any,
    mask: Tensor | None,
    model: Any,
    ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **_: Any,
) -> Tensor:
    """transformers has prepared the processors. The host reads each token while the GPU works on the next."""
    (rows, start), end = ids.shape, generation_config.max_length
    arrived = torch.cuda.Event() if ids.is_cuda else None
    host = torch.zeros(2, rows, dtype=torch.int64, device="cpu", pin_memory=ids.is_cuda)
    ended = torch.zeros(rows, dtype=torch.bool, device="cpu")
    logits, ids = decoder.prefill(ids, mask), torch.cat([ids, ids.new_zeros(rows, end - start)], 1)
    for position in range(start, end):
        scores = logits_processor(ids[:, :position], logits.to(torch.float32, copy=True))
        token = torch.multinomial(scores.softmax(-1), 1)[:, 0] if generation_config.do_sample else scores.argmax(-1)
        ids[:, position] = token
        host.copy_(torch.stack([token, stopping_criteria(ids[:, : position + 1], None).long()]), non_blocking=True)
        if arrived is not None:
            arrived.record()
        if position + 1 < end:
            logits = decoder.decode(token)
        if arrived is not None:
            arrived.synchronize()
        streamer.put(host[0].masked_fill(ended, generation_config.pad_token_id or 0))
        if (ended := ended | (host[1] > 0)).all():
            break
    streamer.end()
    return ids[:, : position + 1]


def _stop_strings(model: Any, tokenizer: Any) -> dict[str, Any]:
    """transformers drops the tokenizer that they need when the loop is not its own."""
    if not (strings := model.generation_config.stop_strings):
        return {}
    return {"stop_strings": None, "stopping_criteria": StoppingCriteriaList([StopStringCriteria(tokenizer, strings)])}


def stream(
    model: Any,
    ids: Tensor,
    streamer: Any,
    notify: Callable[[str], object],
    *,
    max_new_tokens: int,
    storage: Storage = "float",
    record: Recorder | None = None,
    mask: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Returns the first row's new tokens. `notify` is told of slow paths, and the rest is as in `model.generate`.

    Several rows are padded on the left, and have a `mask`. The streamer gets `pad_token_id` for those that have ended.
    """
    length, limit = ids.shape[1], longest_input(model)
    if limit and length >= limit:
        raise ValueError(f"the prompt has {length} tokens, but the model has {limit} positions; shorten it")
    if limit and length + max_new_tokens > limit:
        max_new_tokens = limit - length
        notify(f"The model has {limit} positions, so it stops after {max_new_tokens} new tokens.")
    record = record or (cuda_graph if model.device.type == "cuda" else None)
    ids = ids.to(model.device)
    mask = None if mask is None else mask.to(model.device)
    options |= generate_options(model, ids, storage) | ({} if mask is None else {"attention_mask": mask})
    with torch.no_grad():
        if record:
            try:
                decoder = Decoder(model, storage, length + max_new_tokens, record, len(ids))
            except Exception as error:  # the model's own code, with a cache that it was not written for
                notify(f"This model's decoding cannot be replayed as a graph, so it is slower: {first_line(error)}")
            else:
                options["custom_generate"] = partial(_loop, decoder, streamer, mask)
                options |= _stop_strings(model, options.pop("tokenizer", None))
        result = model.generate(ids, streamer=streamer, max_new_tokens=max_new_tokens, **options)
    return result[0, length:]
