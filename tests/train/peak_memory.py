"""Trains a small model, to import all that is needed. Prints how far a second then raises the anonymous memory.

Each rank prints a line of JSON, with the rise over the whole `run`, while `building` the model, and while `writing` it.
"""

import json
import re
import sys
import threading
import time
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch

from fusewright.models.presets import PRESETS
from fusewright.train.ranks import joined
from tests.train.support import before_call, train

SIZES = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 24, "residual_block_layers": 4}
LARGE_PRESET = PRESETS["tiny"]._replace(shape=PRESETS["tiny"].shape | SIZES)


def anonymous():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def watch(readings):
    while True:
        readings.append(anonymous())
        time.sleep(0.005)


if __name__ == "__main__":
    folder, kind, small, large, *flags = sys.argv[1:]
    PRESETS["large"] = LARGE_PRESET
    command = import_module("fusewright.cli.train")
    with joined(torch.device("cpu")) as ranks, mock.patch.object(command, "joined", lambda _: nullcontext(ranks)):
        train(kind, small, *flags, "--out", Path(folder, "first"))
        readings, marks = [anonymous()], []
        threading.Thread(target=watch, args=[readings], daemon=True).start()
        with (
            before_call("fusewright.train.run.Objective", lambda: marks.append(len(readings))),
            before_call("fusewright.train.result.Result.write", lambda: marks.append(len(readings) - 1)),
        ):
            train(kind, large, *flags, "--out", Path(folder, "second"))
    stages = {
        "run": readings,
        "building": readings[: marks[0]],
        "writing": readings[marks[1] :] if ranks.first else [0],
    }
    print(json.dumps({name: max(stage) - stage[0] for name, stage in stages.items()}) + "\n", end="")
