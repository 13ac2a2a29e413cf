"""What the commands share."""

import io
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from fusewright.runtime.device import device_facts, visible_devices
from fusewright.runtime.toolchain import is_installed

DeviceOption = Annotated[
    str | None, typer.Option(help="For example cpu or cuda:1. By default the GPU, if there is one.")
]


def option(panel: str, text: str, *names: str, **limits: Any) -> Any:
    """One that `--help` lists under `panel`. Its `text` gives the default, which often depends on other flags."""
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **limits)


def make_console(stderr: bool = False) -> Console:
    """It prints text as it is given. Wide when piped, so that a log keeps each table row on one line."""
    if isinstance(stream := sys.stderr if stderr else sys.stdout, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")  # a file's name need not be text in the terminal's encoding
    literal = partial(Console, markup=False, emoji=False, highlight=False, stderr=stderr)
    return console if (console := literal()).is_terminal else literal(width=160)


def choose_device(name: str | None) -> torch.device:
    visible = [str(device) for device in visible_devices()]
    if name is not None and name not in visible and f"{name}:0" not in visible:
        raise typer.BadParameter(f"{name} is not here; use one of {', '.join(visible)}", param_hint="--device")
    device = device_facts(name).device
    if device.type in ("cuda", "xpu", "npu"):
        torch.accelerator.set_device_index(device)
    return device


def table(title: str | None, header: Sequence[str], rows: Iterable[Sequence[str]], numbers: bool = False) -> Table:
    result = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title or ""))
    for position, name in enumerate(header):
        result.add_column(name, justify="right" if numbers and position else "left", overflow="fold")
    for row in rows:
        result.add_row(*row)
    return result


def require_package(package: str, flag: str) -> None:
    if not is_installed(package):
        raise ValueError(f"{flag} needs another package; run `pip install {package}`")
