"""Real builds, in real processes, and the ways they go wrong."""

import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

from tests.support.extension import Project

pytestmark = pytest.mark.builds


@pytest.fixture
def project(tmp_path, compiler):
    folder = tmp_path / "a project"
    folder.mkdir()
    project = Project(folder)
    # Compilers' commands are split at spaces.
    project.variables["CXX"] = str(shutil.move(project.variables["CXX"], tmp_path))
    return project


def wait_for_the_compiler(project):
    deadline = time.monotonic() + 120
    while not project.compilations:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_eight_processes_on_a_cold_cache_build_once(project):
    result = project.run("""
        import multiprocessing
        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(8)
        def rank():
            barrier.wait()
            os.write(1, b"%d " % tiny.load().answer())
        ranks = [context.Process(target=rank) for _ in range(8)]
        [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    """)
    assert result.stdout.split() == ["42"] * 8
    assert project.compilations == 1 and len(project.binaries) == 1
    assert project.run("print(call())", CXX="/no/compiler").stdout == "42\n"


@pytest.mark.parametrize("kill", [os.killpg, os.kill], ids=["with its compiler", "leaving its compiler behind"])
def test_a_build_killed_half_way_blocks_nobody(project, kill):
    (project.folder / "stall").touch()
    victim = project.start("tiny.load()")
    wait_for_the_compiler(project)
    kill(victim.pid, signal.SIGKILL)
    victim.wait()
    if kill is os.kill:
        os.killpg(victim.pid, signal.SIGSTOP)
    try:
        (project.folder / "stall").unlink()
        assert not project.binaries
        assert project.run("print(tiny.load().answer())", timeout=120).stdout == "42\n"
    finally:
        if kill is os.kill:
            os.killpg(victim.pid, signal.SIGKILL)


def test_a_build_that_hangs_is_waited_for_only_so_long(project):
    (project.folder / "stall").touch()
    holder = project.start("tiny.load()")
    wait_for_the_compiler(project)
    os.killpg(holder.pid, signal.SIGSTOP)
    try:
        (project.folder / "stall").unlink()
        code = "fw.extensions.cache.LOCK_TIMEOUT = 0.5; print(tiny.load().answer())"
        assert project.run(code, timeout=120).stdout == "42\n"
    finally:
        os.killpg(holder.pid, signal.SIGKILL)
        holder.wait()


def test_compiles_only_when_asked_and_rebuilds_what_is_damaged_or_stale(project):
    unasked = project.run("print(call(), fw.explain(fw.swiglu, torch.ones(2)).reasons['tiny'])")
    assert unasked.stdout.startswith("0 tiny is not built; run `fusewright build tiny`") and not unasked.stderr
    explained = project.run("print(fw.explain(fw.swiglu, torch.ones(2)).backend)", FUSEWRIGHT_JIT="1")
    forbidden = project.run("print(call())", FUSEWRIGHT_JIT="0", FUSEWRIGHT_BACKEND="tiny", check=False)
    assert explained.stdout == "tiny\n" and "BackendError" in forbidden.stderr and project.compilations == 0
    assert project.run("print(call())", FUSEWRIGHT_BACKEND="tiny").stdout == "42\n"

    (binary,) = project.binaries
    binary.write_bytes(binary.read_bytes()[:5000])
    damaged = project.run("print(call(), call())")
    assert damaged.stdout == "0 0\n" and damaged.stderr.count("is damaged") == 1
    assert project.run("print(call())", FUSEWRIGHT_JIT="1").stdout == "42\n" and project.compilations == 2

    (project.folder / "include/answer.h").write_text("#define ANSWER 43\n")
    assert project.run("print(call(), tiny.load().answer(), call())").stdout == "0 43 43\n"


def break_source(project):
    (project.folder / "include/answer.h").write_text("#define ANSWER nonsense\n")
    return "nonsense", {}


def lose_header(project):
    (project.folder / "include/answer.h").unlink()
    return "answer.h", {}


def leave_a_symbol_undefined(project):
    (project.folder / "include/answer.h").write_text('extern "C" int absent;\n#define ANSWER absent\n')
    return "undefined symbol: absent", {}


def misname_the_namespace(project):
    source = project.folder / "tiny.cpp"
    source.write_text(source.read_text().replace("(tiny,", "(other,"))
    return r"registers no op in torch\.ops\.tiny", {}


def lose_compiler(project):
    return "compiler /no/compiler was not found", {"CXX": "/no/compiler"}


def protect_cache(project):
    project.cache.mkdir(mode=0o555)
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("root writes anywhere")
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
    return r"cannot be written \(Permission denied\); set FUSEWRIGHT_CACHE", {"prefix": prefix}


@pytest.mark.parametrize(
    "spoil", [break_source, lose_header, leave_a_symbol_undefined, misname_the_namespace, lose_compiler, protect_cache]
)
def test_a_failure_warns_once_with_its_log_or_raises_if_forced(project, spoil):
    cause, options = spoil(project)
    code = """
        print(call(), call())
        with fw.use_backend("tiny"):
            try:
                call()
            except fw.BackendError as error:
                print(error)
    """
    result = project.run(code, FUSEWRIGHT_JIT="1", **options)
    (warning,) = [line for line in result.stderr.splitlines() if "Warning" in line]
    assert result.stdout.startswith("0 0\n") and re.search(cause, warning) and re.search(cause, result.stdout)
    assert re.search(cause, Path(warning.split("The log is ")[1]).read_text())
    assert project.compilations <= 1 and not project.binaries
