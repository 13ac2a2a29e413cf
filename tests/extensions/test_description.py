"""Keys, manifests, the toolchain's probe and the loader. Nothing here compiles."""

import errno
import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

import fusewright as fw
from fusewright.extensions import Extension, binary, builder, cache, compilers, load_best
from fusewright.runtime import settings, toolchain
from tests.support.extension import Project

MANIFEST = binary.Manifest("print", "2.10", binary.this_platform(), "g++ 12", None, [])
CUDA = compilers.Cuda("13.0", Path(), Path(), (75, 80, 86, 90, 100))


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    with setting(cache=str(project.cache)):
        yield project


def setting(**changes):
    return mock.patch.object(settings, "current", replace(settings.current, **changes))


def tiny(folder, **options):
    return Extension("tiny", [folder / "tiny.cpp"], include_dirs=[folder / "include"], **options)


def test_the_key_covers_sources_headers_flags_compiler_abi_and_architecture(project, compiler, tmp_path_factory):
    folder = project.folder

    def key(**options):
        return builder.plan(tiny(folder, **options), None)[1].key

    keys = [key(), key(cxx_flags=["-DA"]), key(nvcc_flags=["-DA"])]
    moved = shutil.copytree(folder, tmp_path_factory.mktemp("moved"), dirs_exist_ok=True)
    assert builder.plan(tiny(moved), None)[1].key == keys[0]
    for name, line in [("tiny.cpp", "\n"), ("include/answer.h", "#include <deep.h>\n"), ("include/deep.h", "\n")]:
        with (folder / name).open("a") as file:
            file.write(line)
        keys.append(key())
    for change in (setting(cxx="c++ -m64"), setting(build_flags=("CXXFLAGS=-O1",))):
        with change:
            keys.append(key())
    with mock.patch.object(binary, "STABLE_ABI", (2, 11)):
        keys.append(key())
    keys += [MANIFEST.key, replace(MANIFEST, architectures=[90]).key, replace(MANIFEST, cuda="13.0").key]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    ("changes", "gpus", "reason"),
    [
        ({"compiler": "another"}, [], None),
        ({"fingerprint": "other"}, [], "other sources"),
        ({"abi": "99.0"}, [], "needs PyTorch 99.0"),
        ({"platform": "plan9-mips"}, [], "built for plan9-mips"),
        ({"cuda": "12.8"}, [], "built with CUDA 12.8"),
        ({"cuda": "13.1", "architectures": [80, 90]}, [86, 90], None),
        ({"cuda": "13.0", "architectures": [86, 90]}, [80], "no code for sm_80"),
        ({"cuda": "13.0", "architectures": [80]}, [80, 90], "no code for sm_90"),
    ],
)
def test_a_binary_for_something_else_is_not_loaded(changes, gpus, reason):
    with mock.patch.object(torch.version, "cuda", "13.0"):
        found = replace(MANIFEST, **changes).mismatch("print", gpus)
    assert found is None if reason is None else reason in found


def test_format_1_and_every_damage_to_it(tmp_path):
    path = tmp_path / "tiny.so"
    text = (
        b'{"format": 1, "sha256": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad", '
        b'"fingerprint": "f", "abi": "2.10", "platform": "p", "compiler": "c", "cuda": "13.0", "architectures": [90]}'
    )
    whole = b"abc" + text + len(text).to_bytes(8, "little") + b"fusewright"
    path.write_bytes(whole)
    assert binary.read_manifest(path) == binary.Manifest("f", "2.10", "p", "c", "13.0", [90])
    cut = [whole[:length] for length in range(len(whole))]
    for data in [
        *cut,
        whole[1:],
        b"abd" + whole[3:],
        whole + b"\n",
        bytes(len(whole)),
        whole.replace(b"cuda", b"cudA"),
    ]:
        path.write_bytes(data)
        with pytest.raises(fw.ExtensionError, match="is damaged"):
            binary.read_manifest(path)
    path.write_bytes(whole.replace(b'"format": 1', b'"format": 2'))
    with pytest.raises(fw.ExtensionError, match="has binary format 2"):
        binary.read_manifest(path)


def test_publishing_outlasts_a_busy_file_system_and_never_leaves_a_part(tmp_path):
    (source := tmp_path / "new").write_text("new")
    (target := tmp_path / "tiny.so").write_text("old")
    busy, real = OSError(errno.EBUSY, "busy"), os.replace
    with mock.patch("time.sleep"), mock.patch("os.replace", side_effect=busy):
        with pytest.raises(fw.ExtensionError, match="busy"):
            cache.publish(source, target)
    assert target.read_text() == "old"
    with mock.patch("time.sleep"), mock.patch("os.replace", wraps=real, side_effect=[busy, busy, mock.DEFAULT]):
        cache.publish(source, target)
    assert target.read_text() == "new" and sorted(tmp_path.iterdir()) == [source, target]


@pytest.mark.parametrize(
    ("names", "variable", "gpus", "wanted"),
    [
        (["8.0,sm_90", "10.0a+PTX"], "8.6", [86], [80, 90, 100]),
        (None, "7.5;8.6 Hopper 12.0+PTX", [100], [86, 100]),
        (None, None, [86], [86]),
        (None, None, [], [80, 90, 100]),
        ("7.5", None, [], "sm_75 cannot be built"),
        ("12.0", None, [], "sm_120 cannot be built"),
        ("Hopper", None, [], "not a CUDA architecture"),
    ],
)
def test_choice_of_architectures(names, variable, gpus, wanted):
    with setting(torch_architectures=variable), mock.patch.object(compilers, "visible_gpus", return_value=gpus):
        if isinstance(wanted, list):
            assert compilers.choose_architectures(CUDA, names, 80) == wanted
        else:
            with pytest.raises(fw.ExtensionError, match=wanted):
                compilers.choose_architectures(CUDA, names, 80)


def test_the_cuda_toolkit_is_probed_before_any_build(project, compiler):
    (project.folder / "kernel.cu").touch()
    extension = Extension("kernel", [project.folder / "kernel.cu"])
    with mock.patch.object(toolchain, "find_nvcc", return_value=None):
        with pytest.raises(fw.ExtensionError, match=r"nvcc was not found.*CUDA_HOME.*The log is"):
            extension.build_jit()
    with mock.patch.object(torch.version, "cuda", "13.0"):
        with mock.patch.object(toolchain, "find_nvcc", return_value=toolchain.Nvcc("nvcc", "12.8")):
            with pytest.raises(fw.ExtensionError, match=r"CUDA 12\.8 but PyTorch uses CUDA 13\.0"):
                extension.assert_compatible()
        with mock.patch.object(compilers, "_find_cuda", return_value=replace(CUDA, version="13.1")):
            with pytest.warns(UserWarning, match="usually works"):
                extension.assert_compatible()
    with mock.patch.object(compilers, "visible_gpus", side_effect=RuntimeError("the driver is too old")):
        assert extension.is_available() is False


def test_the_loader_says_why_it_passed_over_each(project):
    class Ready(Extension):
        def load(self, *, build=None):
            return f"ops of {self.name}"

    class Absent(Extension):
        def is_available(self):
            return False

    source = [project.folder / "tiny.cpp"]
    others = [Absent("absent", source, priority=9), Extension("unbuilt", source, priority=8, support_jit=False)]
    ready = [Ready("low", source), Ready("first", source, priority=5), Ready("second", source, priority=5)]
    choice = load_best([*ready, *others])
    assert (choice.extension, choice.ops) == (ready[1], "ops of first")
    assert str(choice).splitlines() == [
        "loaded first",
        "  not absent: absent needs other hardware",
        "  not unbuilt: unbuilt is not built; install a wheel that holds it",
        "  not second: first comes first",
        "  not low: first has the higher priority",
    ]
    with pytest.raises(fw.ExtensionError, match=r"no extension can be loaded\n  not absent.*\n  not unbuilt"):
        load_best(others)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: Extension("my-kernel", ["a.cpp"]), ValueError, "name is 'my-kernel'"),
        (lambda: Extension("a", "a.cpp"), TypeError, "sources is 'a.cpp'; pass a list"),
        (lambda: Extension("a", ["a.cpp"], cxx_flags="-O2"), TypeError, "cxx_flags"),
        (lambda: Extension("a", []), ValueError, "at least one"),
        (lambda: Extension("a", ["a.cpp", "a.cu"]), ValueError, "differ only in suffix"),
        (lambda: Extension("a", ["absent.cpp"]).load(), fw.ExtensionError, "absent.cpp cannot be read"),
        (lambda: Extension("a", ["a.cpp"]).build_aot(), fw.ExtensionError, "has no package"),
        (lambda: Extension("a", ["a.cpp"], support_aot=False).build_aot(), fw.ExtensionError, "support_aot"),
        (lambda: Extension("a", ["a.cpp"], support_jit=False).build_jit(), fw.ExtensionError, "support_jit"),
    ],
)
def test_a_bad_description_gets_a_clear_error(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
