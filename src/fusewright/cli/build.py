"""`fusewright build`."""

from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

from fusewright.cli.common import make_console
from fusewright.extensions import Extension
from fusewright.extensions.compilers import parse_architectures
from fusewright.ops.extensions import known_extensions
from fusewright.runtime import settings
from fusewright.runtime.errors import ExtensionError


def _build(console: Console, extension: Extension, architectures: list[str], force: bool) -> None:
    if not (force or architectures or settings.current.architectures) and extension.find():
        try:
            extension.load(build=False)
            console.print(f"{extension.name}: already built, {extension.find()}", soft_wrap=True)
            return
        except ExtensionError as error:
            console.print(f"{extension.name}: building it again, since {error}", soft_wrap=True)
            force = True
    columns = SpinnerColumn(), "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(extension.name, total=len(extension.sources))

        def report(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if not console.is_terminal:
                console.print(f"{extension.name}: compiled {done} of {total} sources")

        built = extension.build_jit(architectures or None, force=force, progress=report)
    state = "already built" if built.cached else f"built in {built.seconds:.0f} s"
    console.print(f"{extension.name}: {state}, {built.path}", soft_wrap=True)


def build(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME...]", help="By default every extension this machine can use.")
    ] = None,
    arch: Annotated[
        list[str] | None,
        typer.Option(
            help="GPUs to build for, such as 9.0 or 8.0,9.0; they need not be present. By default those here."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Build even what is already built.")] = False,
) -> None:
    """Compile native extensions into the cache, from which every later process loads them."""
    console, known = make_console(), {extension.name: extension for extension in known_extensions()}
    wanted = [name if name in known else f"fusewright_{name}" for name in names or []]
    for given, name in zip(names or [], wanted, strict=True):
        if name not in known:
            raise typer.BadParameter(f"{given} is not one of {', '.join(known)}", param_hint="NAME")
    listed = bool(parse_architectures(arch or settings.current.architectures or []))
    failed = False
    for extension in [known[name] for name in dict.fromkeys(wanted or known)]:
        cuda = extension.device_type == "cuda"
        if not (names or extension.is_available() or (cuda and listed)):
            console.print(f"{extension.name}: skipped, as its hardware is not here; name it to build it anyway")
        elif not (names or extension.support_jit):
            console.print(f"{extension.name}: skipped, as it is built only into a wheel")
        else:
            try:
                _build(console, extension, (arch or []) if cuda else [], force)
            except ExtensionError as error:
                typer.echo(f"fusewright: {error}", err=True)
                failed = True
    if failed:
        raise typer.Exit(1)
