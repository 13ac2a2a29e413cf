"""A tiny extension in a folder of its own, and processes that use it."""

import subprocess
import sys
import textwrap

from tests.support.processes import ROOT, environment, run_python

SOURCE = """
#include <torch/csrc/stable/library.h>
#include "answer.h"
int64_t answer() { return ANSWER; }
STABLE_TORCH_LIBRARY(tiny, m) { m.def("answer() -> int"); }
STABLE_TORCH_LIBRARY_IMPL(tiny, CompositeExplicitAutograd, m) { m.impl("answer", TORCH_BOX(&answer)); }
"""
# Counts its compilations, and stalls in one while the file `stall` exists.
COMPILER = """#!/bin/sh
case "$*" in *" -c "*)
  echo $$ >> "{folder}/compilations"
  while [ -e "{folder}/stall" ]; do sleep 0.1; done;;
esac
exec c++ "$@"
"""
PRELUDE = """
import os, warnings, torch, fusewright as fw
from fusewright.extensions import Extension, register_backend
tiny = Extension("tiny", [{folder!r} + "/tiny.cpp"], include_dirs=[{folder!r} + "/include"])
register_backend(fw.swiglu, "tiny", lambda gate, up: torch.full_like(gate, torch.ops.tiny.answer()), extension=tiny)
def call():
    return int(fw.swiglu(torch.zeros(1), torch.zeros(1)))  # 42 from the extension, else 0
warnings.simplefilter("always")
"""


class Project:
    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        (folder / "include").mkdir()
        (folder / "tiny.cpp").write_text(SOURCE)
        (folder / "include/answer.h").write_text("#define ANSWER 42\n")
        compiler = folder / "counting-g++"
        compiler.write_text(COMPILER.format(folder=folder))
        compiler.chmod(0o755)
        self.variables = {"FUSEWRIGHT_CACHE": str(self.cache), "CXX": str(compiler), "TMPDIR": str(folder)}

    def script(self, code):
        return PRELUDE.format(folder=str(self.folder)) + textwrap.dedent(code)

    def run(self, code, **variables):
        return run_python("-c", self.script(code), **self.variables | variables)

    def start(self, code):
        command, variables = [sys.executable, "-c", self.script(code)], environment(**self.variables)
        return subprocess.Popen(command, cwd=ROOT, env=variables, start_new_session=True)

    @property
    def compilations(self):
        file = self.folder / "compilations"
        return len(file.read_text().split()) if file.exists() else 0

    @property
    def binaries(self):
        return sorted(self.cache.rglob("*.so"))
