"""Builds the kernel into the wheel. Without this file it is built on demand instead."""

import sys
from pathlib import Path

from setuptools import setup

from fusewright.extensions.aot import BuildExtensions

sys.path.insert(0, str(Path(__file__).parent))
from my_norm import EXTENSION

setup(ext_modules=[EXTENSION.build_aot()], cmdclass={"build_ext": BuildExtensions})
