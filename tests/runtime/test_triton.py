"""Triton as a deployment may have it: absent, or with an empty cache that every rank shares."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.processes import ROOT, environment, run_python


def test_every_part_works_without_triton(tmp_path):
    variables = {"FUSEWRIGHT_CACHE": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    result = run_python("-m", "tests.support.without_triton", str(tmp_path), **variables)
    assert result.stdout.endswith("bench works\n") and "fusewright cannot use" not in result.stderr


def test_processes_fill_one_cold_cache_at_once(tmp_path):
    pytest.importorskip("triton")
    module, cache = "tests.support.cold_cache", tmp_path / "triton"
    variables = {"TRITON_CACHE_DIR": str(cache), "FUSEWRIGHT_CACHE": str(tmp_path / "empty")}
    options = {"cwd": ROOT, "env": environment(**variables), "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def start():
        process = stack.enter_context(subprocess.Popen([sys.executable, "-m", module], text=True, **options))
        stack.callback(process.kill)
        return process

    def release(*processes):
        for process in processes:
            process.stdin.write("\n")
            process.stdin.flush()
        printed = [process.communicate(timeout=600)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * len(processes)
        return printed

    def binaries():
        return {path: path.stat().st_mtime_ns for path in cache.rglob("*") if path.suffix in (".cubin", ".hsaco")}

    with ExitStack() as stack:
        *racers, latecomer = processes = [start() for _ in range(4)]
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 4
        assert not binaries()
        printed, left = release(*racers), binaries()
        printed += release(latecomer)
    assert len(set(printed)) == 1 and len(set(printed[0].splitlines())) == len(left) >= 5
    assert binaries() == left, "what the race left had to be compiled again"
