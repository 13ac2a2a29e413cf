import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(**changes):
    """This process's, without the interpreter switch that conftest sets."""
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | changes


def run_python(*args, check=True, timeout=600, prefix=(), cwd=ROOT, **changes):
    command = [*prefix, sys.executable, *args]
    result = subprocess.run(
        command, cwd=cwd, env=environment(**changes), capture_output=True, text=True, timeout=timeout
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result
