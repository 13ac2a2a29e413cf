"""Races a whole model's prefill and decoding: stock, patched in floats, and quantised."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.bench.timing import wall_ms
from fusewright.bench.turns import ShowStatus, take_turns
from fusewright.hf.patch import patch
from fusewright.quant.api import quantize
from fusewright.runtime.dispatch import use_backend
from fusewright.train.shapes import random_model, training_dtype


class Row(NamedTuple):
    shape: str
    batch: int
    tokens: int
    """Of the prefill."""
    prompt: int = 128
    new_tokens: int = 64
    rounds: int = 3
    schemes: tuple[tuple[str, Any], ...] = (("fusewright", "w8a8"), ("fp8", "fp8"), ("w4a16", "w4a16"))


GPU_ROW, CPU_ROW = (
    Row("Llama-3-8B", 4, 2048),
    Row("SmolLM2-135M", 1, 512, new_tokens=16, rounds=9, schemes=(("fusewright", "w8a8"),)),
)
_UNRELATED = 0.5
"""Logits that are further apart, relative to their size, are wrong."""


class _Clock(list[float]):
    """A streamer."""

    def put(self, value: Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def _refuse(notice: str) -> None:
    raise RuntimeError(f"the fast path did not run: {notice}")


def _decode_ms(model: Any, prompt: Tensor, count: int, stock: bool) -> float:
    from fusewright.quant.generation.stream import stream

    clock, options = _Clock(), {"max_new_tokens": count, "do_sample": False}
    if stock:
        model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=clock, use_cache=True, **options)
    else:
        stream(model, prompt, clock, _refuse, **options)  # type: ignore[arg-type]
    return 1000 * statistics.median(after - before for before, after in pairwise(clock[1:]))


def _read_bytes(model: Any) -> int:
    """By one decoding step: each weight once, but one row of an embedding table that is not also the head."""
    table = model.get_input_embeddings().weight
    unread = 0 if table is model.get_output_embeddings().weight else table.nbytes
    return int(sum(parameter.nbytes for parameter in model.parameters()) - unread)


def _error(forward: Callable[[], Any], stock: Callable[[], Any], name: str) -> float:
    """A random model magnifies the coarse schemes' rounding beyond any bound, so those face their torch backend."""
    is_coarse = name in ("fp8", "w4a16")
    with use_backend("torch") if is_coarse else nullcontext():
        wanted = (forward if is_coarse else stock)().logits.float()
    return float((forward().logits - wanted).norm() / wanted.norm())


@torch.no_grad()
def race(row: Row, device: torch.device, limits: dict[str, float], show_status: ShowStatus) -> Iterator[dict[str, Any]]:
    stock = random_model(row.shape, device, training_dtype(device)).eval()
    stock.generation_config.eos_token_id = None
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(stock.config.vocab_size, (row.batch, row.tokens), generator=generator).to(device)
    models, prompt = {"pytorch": stock}, ids[:1, : row.prompt]
    for name, scheme in row.schemes:
        show_status(f"serve {row.shape}: quantising to {scheme}")
        models[name] = copy.deepcopy(stock)
        quantize(models[name], prompt, scheme=scheme, alpha=0.5 if scheme == "w8a8" else None, compensate=False)
    models["float"] = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    patch(models["float"], strict=True, loss=False)

    forwards = {name: partial(model, ids, use_cache=True, logits_to_keep=1) for name, model in models.items()}
    errors = {name: _error(forward, forwards["pytorch"], name) for name, forward in forwards.items()}
    if not all(error < _UNRELATED for error in errors.values()):
        raise AssertionError(f"{row.shape}: the logits are this far from their definitions: {errors}")

    def timed(case: str, milliseconds: Callable[[str], float]) -> dict[str, Any]:
        show_status(f"serve {case}")
        results = take_turns(dict.fromkeys(models, row.rounds), lambda name: {"wall_ms": milliseconds(name)})
        return {"op": "serve", "case": case, "bound": "serve", "results": results}

    case = f"{row.shape} prefill {row.batch}x{row.tokens}"
    yield timed(case, lambda name: wall_ms(forwards[name], device)) | {"errors": errors}
    case = f"{row.shape} decode, one token"
    limit_ms = 1000 * _read_bytes(models["fusewright"]) / limits["bytes_per_second"]
    decode = timed(case, lambda name: _decode_ms(models[name], prompt, row.new_tokens, name == "pytorch"))
    yield decode | {"limit_ms": limit_ms}
