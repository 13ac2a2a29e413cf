"""Building ahead of time: through pip, and through the command."""

import json
import os
import shutil

import pytest
import torch

from fusewright.extensions.binary import read_manifest
from fusewright.extensions.compilers import DEFAULT_ARCHITECTURES, probe
from fusewright.ops.extensions import BUILT_IN
from fusewright.runtime.toolchain import find_nvcc
from tests.support.processes import ROOT, run_python

pytestmark = pytest.mark.builds

USE = """
import sys, torch, fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.int8.cases import linear_case
from fusewright.ops.int8.extensions import CPU, CUDA
from fusewright.testing.oracle import check_inference
for extension in [CPU, CUDA] if CUDA.is_available() else [CPU]:
    with fw.use_backend("native"):
        for tokens in (5, 2048):
            case = linear_case(tokens, 256, 512, has="bias", activation="silu")
            check_inference(case, Draw(torch.device(extension.device_type), torch.float32))
    assert str(extension.find()).startswith(sys.argv[1]), extension.find()
    print(extension.name)
"""


def install(source, tmp_path, *names, **variables):
    """Installs a copy of these files, so that the build leaves nothing in the repository."""
    copy, site = tmp_path / "source", tmp_path / "site"
    copy.mkdir()
    for name in names:
        if (source / name).is_dir():
            shutil.copytree(source / name, copy / name, ignore=shutil.ignore_patterns("*.egg-info", "*.so"))
        else:
            shutil.copy(source / name, copy)
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--target", str(site)]
    run_python("-m", "pip", "install", *options, str(copy), **variables)
    return site


def install_fusewright(tmp_path, **variables):
    names = "pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE", "build_support", "src"
    return install(ROOT, tmp_path, *names, **variables)


def without_compiler(site, tmp_path):
    path = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
    return {"PYTHONPATH": path, "CXX": "/no/compiler", "FUSEWRIGHT_CACHE": str(tmp_path / "empty")}


def test_a_wheel_holds_binaries_that_run_without_a_compiler(tmp_path, compiler):
    site = install_fusewright(tmp_path, FUSEWRIGHT_BUILD_EXT="1")
    used = run_python("-c", USE, str(site), **without_compiler(site, tmp_path)).stdout.split()
    assert len(used) == 1 + torch.cuda.is_available()
    assert "abi3" in next(site.glob("*.dist-info/WHEEL")).read_text()
    if find_nvcc() and not torch.cuda.is_available():
        wanted = [number for number in DEFAULT_ARCHITECTURES if number in probe(cuda=True).cuda.architectures]
        for name in (extension.name for extension in BUILT_IN if extension.device_type == "cuda"):
            (binary,) = site.rglob(f"{name}.so")
            assert {80, 90} <= set(wanted) and read_manifest(binary).architectures == wanted, name


def test_a_plain_install_needs_no_compiler_and_builds_on_demand(tmp_path, compiler):
    site = install_fusewright(tmp_path, CXX="/no/compiler", CC="/no/compiler")
    assert not list(site.rglob("*.so"))
    variables = without_compiler(site, tmp_path)
    failed = run_python("-m", "fusewright", "build", "int8_cpu", check=False, **variables)
    assert failed.returncode == 1 and "was not found" in failed.stderr and "Traceback" not in failed.stderr
    del variables["CXX"]
    assert "compiled 1 of 1" in run_python("-m", "fusewright", "build", **variables).stdout
    assert "already built" in run_python("-m", "fusewright", "build", "int8_cpu", **variables).stdout
    assert "fusewright_int8_cpu" in run_python("-c", USE, str(tmp_path), FUSEWRIGHT_JIT="0", **variables).stdout


@pytest.mark.skipif(find_nvcc() is None, reason="needs nvcc")
def test_the_command_builds_for_a_gpu_that_is_not_here(tmp_path, compiler):
    run_python("-m", "fusewright", "build", "int8_cuda", "--arch", "8.6", FUSEWRIGHT_CACHE=str(tmp_path))
    (binary,) = tmp_path.rglob("*.so")
    assert read_manifest(binary).architectures == [86]


def test_the_example_package_is_a_backend(tmp_path, compiler):
    site = install(ROOT / "examples/rms_norm_backend", tmp_path, "pyproject.toml", "setup.py", "my_norm")
    code = """
import torch, fusewright as fw, my_norm
x, weight = torch.randn(5, 33).T, torch.randn(5)
assert fw.explain(fw.rms_norm, x, weight).backend == "mine"
exact = torch.nn.functional.rms_norm(x.double(), (5,), weight.double(), 0.1)
torch.testing.assert_close(fw.rms_norm(x, weight, eps=0.1), exact.float())
print(fw.explain(fw.rms_norm, x, weight, offset=1.0), fw.explain(fw.rms_norm, x, weight.requires_grad_()))
"""
    printed = run_python("-c", code, **without_compiler(site, tmp_path)).stdout
    assert "not mine: it has no option offset" in printed and "not mine: it has no gradient" in printed
    found = json.loads(run_python("-m", "fusewright", "doctor", "--json", **without_compiler(site, tmp_path)).stdout)
    assert found["extensions"]["my_norm_cpu"] == {"state": "built", "detail": str(site / "my_norm/my_norm_cpu.so")}
