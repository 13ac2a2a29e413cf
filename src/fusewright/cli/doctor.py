"""`fusewright doctor`."""

import json
from typing import Annotated

import typer

from fusewright.cli.common import make_console, table
from fusewright.testing.environment import diagnose

_JSON = "Print one JSON object, with format (1), versions, toolchain, settings, extensions, devices and problems."


def doctor(as_json: Annotated[bool, typer.Option("--json", help=_JSON)] = False) -> None:
    """Show versions, devices, the toolchain, the extensions, and the backend that each op gets and why."""
    found = diagnose()
    if as_json:
        print(json.dumps(found, indent=1))
        return
    console = make_console()
    for section, missing in (("versions", "not installed"), ("toolchain", "none"), ("settings", "not set")):
        rows = [(name, str(value or missing)) for name, value in found[section].items()]
        console.print(table(None, (section.capitalize(), ""), rows))
    states = [(name, extension["state"], extension["detail"]) for name, extension in found["extensions"].items()]
    console.print(table(None, ("Extensions", "", ""), states))
    for device in found["devices"]:
        features = [name for name in ("bf16", "tf32", "tma", "fp8") if device[name]]
        units = "threads" if device["vendor"] == "cpu" else "multiprocessors"
        shared = [f"{device['shared_memory'] // 1024} KiB shared memory"] if device["shared_memory"] else []
        facts = [device["name"], device["architecture"], f"{device['multiprocessors']} {units}", *shared, *features]
        ops = [
            (op, choice["backend"] or "none", "; ".join(f"{name}: {why}" for name, why in choice["reasons"].items()))
            for op, choice in device["ops"].items()
        ]
        console.print(table(f"{device['device']}: {', '.join(facts)}", ("op", "backend", "why not the others"), ops))
    for problem in found["problems"]:
        console.print(f"Problem {problem}")
