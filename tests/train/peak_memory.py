"""Trains a small model, to import all that is needed. Prints how far a second then raises the anonymous memory."""

import re
import sys
import threading
import time
from pathlib import Path

from tests.train.support import train


def anonymous():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def watch(readings):
    while True:
        readings.append(anonymous())
        time.sleep(0.005)


if __name__ == "__main__":
    folder, small, large, *flags = sys.argv[1:]
    train("--model", small, *flags, "--out", Path(folder, "first"))
    readings = [anonymous()]
    threading.Thread(target=watch, args=[readings], daemon=True).start()
    train("--model", large, *flags, "--out", Path(folder, "second"))
    print(max(readings) - readings[0])
