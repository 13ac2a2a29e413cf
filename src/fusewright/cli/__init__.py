"""The `fusewright` command."""

import inspect
import os
import re
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from fusewright import __version__
from fusewright.cli.bench import bench
from fusewright.cli.build import build
from fusewright.cli.demo import demo
from fusewright.cli.doctor import doctor
from fusewright.cli.generate import generate
from fusewright.cli.perplexity import perplexity
from fusewright.cli.quantize import quantize
from fusewright.cli.serve import serve
from fusewright.cli.train import train
from fusewright.runtime.errors import FusewrightError


class _PlainFlags:
    """Typer shows `<bool>` beside a flag, as if it took a value."""

    def get_params(self, context: Any) -> Any:
        options = super().get_params(context)  # type: ignore[misc]
        for option in options:
            option.metavar = "" if getattr(option, "is_flag", False) else option.metavar
        return options


class _Command(_PlainFlags, TyperCommand):
    pass


class _Group(_PlainFlags, TyperGroup):
    pass


app = typer.Typer(
    cls=_Group,
    help="Fused kernels for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo, train, quantize, generate, serve, perplexity, bench, doctor, build):
    # Typer would keep the docstring's line breaks, whatever the terminal's width.
    app.command(cls=_Command, help=re.sub(r"(?<!\n)\n(?!\n)", " ", inspect.getdoc(command) or ""))(command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"fusewright {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler, which measures memory, logs every start and stop
    try:
        app()
    except (FusewrightError, ValueError, OSError) as error:
        sys.exit(f"fusewright: {error}")
