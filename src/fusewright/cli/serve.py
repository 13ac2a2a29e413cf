"""`fusewright serve`: transformers' own server, with a model that runs on our kernels."""

from typing import Annotated
from unittest import mock

import typer

from fusewright.cli import models
from fusewright.cli.common import DeviceOption, choose_device, make_console


def serve(
    model: models.ModelArgument,
    host: Annotated[
        str, typer.Option(help="The server asks for no key, so keep it local or behind a proxy.")
    ] = "localhost",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    dtype: models.DtypeOption = None,
    device: DeviceOption = None,
) -> None:
    """Serve a float or quantised model at an OpenAI-style endpoint, with `transformers serve`."""
    from transformers.utils import is_serve_available

    if not is_serve_available():
        raise ValueError("serving needs more packages; run `pip install 'transformers[serving]'`")
    from transformers.cli.serve import Serve
    from transformers.cli.serving import model_manager

    from fusewright.cli.serve_loader import REPLACED, Loader

    chosen = choose_device(device)
    models.load_tokenizer(model)  # a wrong name shows now, and not in the server's log
    make_console(stderr=True).print(f"Serving {model} at http://{host}:{port}/v1", soft_wrap=True)
    Loader.served = model, chosen, dtype
    with mock.patch.object(model_manager, REPLACED, Loader):
        Serve(model, host=host, port=port)
