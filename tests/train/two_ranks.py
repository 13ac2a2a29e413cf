"""Run by torchrun: takes the runs listed in a JSON file in turn, in one process group."""

import json
import sys
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch

from fusewright.train.ranks import joined
from tests.train.support import interrupted, train

if __name__ == "__main__":
    with suppress(ImportError):
        import bitsandbytes  # noqa: F401  # on some CPUs it logs a warning, on every rank
    command, outputs = import_module("fusewright.cli.train"), []
    with joined(torch.device("cpu")) as ranks, mock.patch.object(command, "joined", lambda _: nullcontext(ranks)):
        for run in json.loads(Path(sys.argv[1]).read_text()):
            if "error" in run:
                with pytest.raises((ValueError, OSError), match=run["error"]):
                    train(*run["args"])
            elif "stop" in run and not ranks.first:  # one rank's Ctrl-C must stop both
                outputs.append(interrupted(run["stop"], *run["args"]))
            else:
                outputs.append(train(*run["args"], code=130 if "stop" in run else 0))
    # At the end, or the other rank's lost connection would hide the cause.
    assert all(outputs) if ranks.first else not any(outputs), outputs
