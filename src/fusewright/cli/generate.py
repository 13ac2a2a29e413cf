"""`fusewright generate`."""

import io
import sys
import time
from typing import Annotated, Any, Literal

import torch
import typer

from fusewright.cli import models
from fusewright.cli.common import DeviceOption, choose_device, make_console
from fusewright.data.tokens import prompt_tokens
from fusewright.hf.patch import patch


def _prompt_ids(tokenizer: Any, prompt: str, chat: bool | None) -> list[int]:
    if chat and not tokenizer.chat_template:
        raise typer.BadParameter("this model's tokenizer has no chat template", param_hint="--chat")
    ids = prompt_tokens(tokenizer, prompt, chat is not False and bool(tokenizer.chat_template))
    if not ids:
        raise typer.BadParameter("it is empty", param_hint="--prompt")
    return ids


def _timed_streamer(tokenizer: Any, times: list[float]) -> Any:
    from transformers import TextStreamer

    class Streamer(TextStreamer):
        def put(self, value: torch.Tensor) -> None:
            times.append(time.perf_counter())
            super().put(value)

    return Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)


def generate(
    model: models.ModelArgument,
    prompt: Annotated[str, typer.Option(help="The text to answer or continue.", show_default=False)],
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
    """Stream a float or int8 model's answer. On a GPU, decoding is replayed as a CUDA graph."""
    from fusewright.quant.generation.stream import stream

    console, chosen = make_console(stderr=True), choose_device(device)
    tokenizer = models.load_tokenizer(model)
    ids = torch.tensor([_prompt_ids(tokenizer, prompt, chat)])
    loaded = models.load_model(model, chosen, dtype)
    patch(loaded, loss=False)
    models.advise_build(console, loaded)
    options: dict[str, Any] = {} if temperature is None else {"do_sample": temperature > 0}
    if temperature:
        options["temperature"] = temperature
    options["tokenizer"] = tokenizer
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal's encoding lacks
    torch.manual_seed(torch.seed() if seed is None else seed)
    times: list[float] = []
    streamer = _timed_streamer(tokenizer, times)
    new = stream(loaded, ids, streamer, console.print, max_new_tokens=max_new_tokens, storage=kv_cache, **options)
    if len(new) > 1:
        console.print(f"{len(new)} tokens, {(len(new) - 1) / (times[-1] - times[1]):,.1f} a second after the first")
