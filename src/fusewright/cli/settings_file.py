"""`--config`: a command's flags, from a YAML file."""

from collections.abc import Iterable
from os.path import expanduser
from pathlib import Path

import typer
import yaml


def read_settings(context: typer.Context, path: Path | None) -> None:
    """They become the defaults, so a flag on the command line wins. Values stay text, for each flag to convert."""
    if path is None:
        return
    try:
        with path.open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise typer.BadParameter(" ".join(str(error).split())) from error
    if not isinstance(root, yaml.MappingNode):
        raise typer.BadParameter(f"{path} must hold lines of `flag: value`")
    names = {flag[2:]: option.name for option in context.command.params for flag in option.opts if flag != "--config"}
    found: dict[str | None, str | None] = {}
    for key, node in root.value:
        where, flag = f"{path}, line {key.start_mark.line + 1}", str(key.value).lstrip("-").replace("_", "-")
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if flag not in names:
            raise typer.BadParameter(f"{where}: there is no flag --{flag}")
        if names[flag] in found:
            raise typer.BadParameter(f"{where}: {flag} is set twice")
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise typer.BadParameter(f"{where}: {flag} takes one value, or a list of names")
        found[names[flag]] = None if node.tag.endswith(":null") else ",".join(expanduser(item.value) for item in items)
    context.default_map = {str(name): value for name, value in found.items() if value is not None}


def overruled(context: typer.Context, rivals: Iterable[tuple[set[str], set[str]]]) -> set[str]:
    """Of flags that exclude one another, those that the file sets while the command line has their rival."""
    sources = {name: getattr(context.get_parameter_source(name), "name", None) for name in context.params}
    typed = {name for name, source in sources.items() if source == "COMMANDLINE"}
    return {name for pair in rivals for own, other in (pair, pair[::-1]) if typed & other for name in own - typed}
