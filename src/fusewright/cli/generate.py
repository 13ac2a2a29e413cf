"""`fusewright generate`."""

import io
import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import torch
import typer
from rich.console import Console
from torch.nn.utils.rnn import pad_sequence

from fusewright.cli import models
from fusewright.cli import prompts as asking
from fusewright.cli.common import DeviceOption, choose_device, make_console
from fusewright.data.chat import Chat
from fusewright.data.documents import Document
from fusewright.hf.patch import patch
from fusewright.quant.batches import check_length, longest_input

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class _Rows(list[torch.Tensor]):
    """A streamer that keeps each step's tokens."""

    put = list.append

    def end(self) -> None:
        del self[0]  # the prompts


def _timed_streamer(tokenizer: "PreTrainedTokenizerBase", times: list[float]) -> Any:
    from transformers import TextStreamer

    class Streamer(TextStreamer):
        def put(self, value: torch.Tensor) -> None:
            times.append(time.perf_counter())
            super().put(value)

    return Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)


def _stream(model: "PreTrainedModel", ids: torch.Tensor, streamer: object, **options: Any) -> torch.Tensor:
    from fusewright.quant.generation.stream import stream

    if (highest := int(ids.max())) >= (rows := len(model.get_input_embeddings().weight)):
        raise ValueError(f"the prompt holds token {highest}, but the model has {rows}; its tokenizer does not fit it")
    return stream(model, ids, streamer, **options)


def _answer(run: Callable[..., Any], tokenizer: "PreTrainedTokenizerBase", ids: list[int], console: Console) -> str:
    times: list[float] = []
    new = run(torch.tensor([ids]), _timed_streamer(tokenizer, times))
    if len(new) > 1:
        console.print(f"{len(new)} tokens, {(len(new) - 1) / (times[-1] - times[1]):,.1f} a second after the first")
    return str(tokenizer.decode(new, skip_special_tokens=True))


Asked = tuple[str, Document, list[int]]
"""A prompt's place, itself, and its tokens."""


def _batches(asked: list[Asked], batch: int, longest: float) -> Iterator[list[Asked]]:
    """A prompt of more than `longest` tokens goes alone, or it would cut the others' answers short too."""
    for is_long, run in groupby(asked, lambda one: len(one[2]) > longest):
        some, size = list(run), 1 if is_long else batch
        yield from (some[start : start + size] for start in range(0, len(some), size))


def _answer_all(run: Callable[..., Any], tokenizer: "PreTrainedTokenizerBase", batches: Iterable[list[Asked]]) -> None:
    """Prints a line of JSON for each, in their order."""
    pad = next(iter(tokenizer.all_special_ids), 0)  # so that decoding drops it
    for some in batches:
        rows = [torch.tensor(ids) for *_, ids in some]
        ids, mask = (
            pad_sequence(x, True, fill, "left") for x, fill in ((rows, pad), (list(map(torch.ones_like, rows)), 0))
        )
        run(ids, steps := _Rows(), mask=mask if len(rows) > 1 else None, pad_token_id=pad)
        for (where, prompt, _), new in zip(some, torch.stack(steps, 1), strict=True):
            answer = tokenizer.decode(new, skip_special_tokens=True)
            print(json.dumps({"where": where, "prompt": prompt, "answer": answer}), flush=True)


def _converse(
    run: Callable[..., Any], tokenizer: "PreTrainedTokenizerBase", chat: bool | None, console: Console, limit: float
) -> None:
    """Without a chat template, each line is continued by itself."""
    turns = Chat()
    for line in asking.typed(console.print):
        turns.append({"role": "user", "content": line})
        is_chat = chat or (chat is None and tokenizer.chat_template)
        while len(ids := asking.ids_of(tokenizer, turns if is_chat else line, chat)) >= limit and is_chat and turns[1:]:
            console.print("The chat has outgrown the model's positions, so its oldest turn is forgotten.")
            del turns[:2]
        answer = _answer(run, tokenizer, ids, console)
        turns.append({"role": "assistant", "content": answer})


def generate(
    model: models.ModelArgument,
    prompt: Annotated[
        str | None,
        typer.Option(
            help="The text to answer or continue. Without one, it chats, a line for each turn, until Ctrl-D. The "
            "oldest turns go once the model has no room for them."
        ),
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(
            help="A file with a prompt in each line or record. It prints a line of JSON for each, in order, with "
            "where, prompt and answer. Answers in the file are left out of the prompts, and an empty record is "
            "skipped with a notice."
        ),
    ] = None,
    column: Annotated[
        str | None,
        typer.Option(
            help="The fields to join into each prompt, as a,b. By default it takes prompt, question, instruction with "
            "input and the like, after any system."
        ),
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="Prompts of the file to answer at a time.")] = 16,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 takes the likeliest token. By default the model's own setting.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")] = None,
    chat: Annotated[
        bool | None, typer.Option(help="Put the prompt in the chat template. By default, if there is one.")
    ] = None,
    kv_cache: Annotated[
        Literal["float", "int8", "int8-static"], typer.Option(help="int8-static needs a model of level O3.")
    ] = "float",
    dtype: models.DtypeOption = None,
    device: DeviceOption = None,
) -> None:
    """Answer a prompt, a file of them, or a chat, with a float or quantised model.

    On a GPU it records one decoding step as a CUDA graph over a cache of fixed size, checks the replay against
    transformers' own loop, and replays it for each token. A model that fails that check, whose step waits on the host
    (BLOOM and Falcon in transformers 5.17), that keeps recurrent state, or whose rotary frequencies would change on the
    way, decodes without a graph, and the command says so.
    """
    if prompt is not None and prompts:
        raise typer.BadParameter("pass only one of --prompt and --prompts")
    console, chosen = make_console(stderr=True), choose_device(device)
    tokenizer = models.load_tokenizer(model)
    ids = None if prompt is None else asking.ids_of(tokenizer, prompt, chat)
    asked = (
        [(at, one, asking.ids_of(tokenizer, one, chat)) for at, one in asking.read(prompts, column, console.print)]
        if prompts
        else []
    )
    loaded = models.load_model(model, chosen, dtype)
    for where, _, tokens in asked:
        check_length(loaded, f"{where}, with one token of its answer,", len(tokens) + 1)
    patch(loaded, loss=False)
    models.advise_build(console, loaded)
    options: dict[str, Any] = {} if temperature is None else {"do_sample": temperature > 0}
    if temperature:
        options["temperature"] = temperature
    options |= {"tokenizer": tokenizer, "max_new_tokens": max_new_tokens, "storage": kv_cache}
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal's encoding lacks
    torch.manual_seed(torch.seed() if seed is None else seed)
    run = partial(_stream, loaded, notify=cache(console.print), **options)
    if prompts:
        _answer_all(run, tokenizer, _batches(asked, batch, (longest_input(loaded) or math.inf) - max_new_tokens))
    elif ids:
        _answer(run, tokenizer, ids, console)
    else:
        _converse(run, tokenizer, chat, console, longest_input(loaded) or math.inf)
