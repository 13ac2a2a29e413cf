"""The `fusewright` command."""

import os
import sys

import typer

from fusewright.cli.bench import bench
from fusewright.cli.build import build
from fusewright.cli.demo import demo
from fusewright.cli.doctor import doctor
from fusewright.cli.generate import generate
from fusewright.cli.perplexity import perplexity
from fusewright.cli.quantize import quantize
from fusewright.cli.train import train
from fusewright.runtime.errors import FusewrightError

app = typer.Typer(
    help="Fused kernels for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo, train, quantize, generate, perplexity, bench, doctor, build):
    app.command()(command)


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler, which measures memory, logs every start and stop
    try:
        app()
    except (FusewrightError, ValueError, OSError) as error:
        sys.exit(f"fusewright: {error}")
