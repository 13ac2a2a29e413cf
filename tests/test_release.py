"""Each form of the package installs outside the checkout, ships every file, and works there.

It needs no network: the new environment borrows this one's dependencies, but not its fusewright.
"""

import os
import shutil
import site
import subprocess
import venv
from pathlib import Path

import pytest

from fusewright.train.tokenizer import byte_tokenizer
from tests.support.models import tiny
from tests.support.processes import ROOT, environment, run_python

pytestmark = [pytest.mark.builds, pytest.mark.xdist_group("release")]

_LEFT_BY_BUILDS = shutil.ignore_patterns("__pycache__", "*.egg-info", "*.so")


def run(*command, cwd, **changes):
    variables = {name: value for name, value in environment(**changes).items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result.stdout


def files(package):
    return {path.relative_to(package): path.read_bytes() for path in package.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, so that builds leave nothing in the checkout, and so that changes count before they are committed."""
    copy = tmp_path_factory.mktemp("source")
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    for name in ("build_support", "src"):
        shutil.copytree(ROOT / name, copy / name, ignore=_LEFT_BY_BUILDS)
    return copy


def package(form, source, folder):
    """What to hand to pip."""
    copy = shutil.copytree(source, folder / "source")
    if form != "git":
        build = f"import sys; sys.path.insert(0, 'build_support'); import backend; backend.build_{form}('dist')"
        run_python("-c", build, cwd=copy)
        return str(next(copy.glob("dist/*")))
    if not shutil.which("git"):
        pytest.skip("needs git")
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], [*identity, "commit", "--message", "Release"]):
        run("git", *command, cwd=copy, GIT_CONFIG_GLOBAL=os.devnull)
    return f"git+{copy.as_uri()}"


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_it_installs_whole_and_runs_the_demo_and_a_build(form, source, tmp_path, compiler):
    requirement, home = package(form, source, tmp_path), tmp_path / "environment"
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/python*/site-packages")
    # A folder that a .pth file names is not searched for more of them, so an editable install stays out of reach.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    options = "--no-deps --no-build-isolation --no-index --no-compile --no-cache-dir --ignore-installed".split()
    run(home / "bin/python", "-m", "pip", "install", *options, requirement, cwd=tmp_path)
    shutil.rmtree(tmp_path / "source")

    installed, wanted = files(packages / "fusewright"), files(source / "src/fusewright")
    assert installed.keys() == wanted.keys() and installed == wanted
    assert {Path("ops/csrc"), Path("ops/block/csrc")} < {path.parent for path in installed}
    where = run(home / "bin/python", "-c", "import fusewright; print(fusewright.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(packages)

    tiny(num_hidden_layers=1, vocab_size=259).save_pretrained(tmp_path / "toy")
    byte_tokenizer().save_pretrained(tmp_path / "toy")
    command, place = home / "bin/fusewright", {"cwd": tmp_path, "FUSEWRIGHT_CACHE": str(tmp_path / "cache")}
    printed = run(command, "demo", "--model", "toy", "--steps", "4", "--tokens", "16", HF_HUB_OFFLINE="1", **place)
    assert "the losses agree" in printed
    if form == "wheel":  # the others installed the same bytes
        assert "fusewright_int8_cpu: built in" in run(command, "build", "int8_cpu", **place)
