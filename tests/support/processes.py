import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(*args, check=True, timeout=600, **environment):
    """Runs Python in the repository's root, without the interpreter switch that conftest sets."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, *args], cwd=ROOT, env=inherited | environment, capture_output=True, text=True, timeout=timeout
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result
