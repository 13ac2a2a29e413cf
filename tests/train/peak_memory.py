"""Trains a small model, to import all that is needed. Prints how far a second then raises the anonymous memory."""

import re
import sys
import threading
import time
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch

from fusewright.train.ranks import joined
from tests.train.support import train


def anonymous():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def watch(readings):
    while True:
        readings.append(anonymous())
        time.sleep(0.005)


if __name__ == "__main__":
    folder, small, large, *flags = sys.argv[1:]
    command = import_module("fusewright.cli.train")
    with joined(torch.device("cpu")) as ranks, mock.patch.object(command, "joined", lambda _: nullcontext(ranks)):
        train("--model", small, *flags, "--out", Path(folder, "first"))
        readings = [anonymous()]
        threading.Thread(target=watch, args=[readings], daemon=True).start()
        train("--model", large, *flags, "--out", Path(folder, "second"))
    print(f"{max(readings) - readings[0]}\n", end="")
