"""With FUSEWRIGHT_BUILD_EXT=1 the native extensions are built into the wheel. The rest is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import setup

ROOT = Path(__file__).resolve().parent
sys.path[:0] = [str(ROOT / "build_support"), str(ROOT / "src")]


def native_options() -> dict[str, object]:
    from backend import wants_extensions

    if not wants_extensions():
        return {}
    from fusewright.extensions.aot import BuildExtensions
    from fusewright.ops.extensions import BUILT_IN
    from fusewright.runtime import settings

    # Whoever names GPUs to build for expects the CUDA extensions. Anyone else may well have no nvcc.
    optional = settings.current.architectures is None
    return {
        "ext_modules": [one.build_aot(optional=optional and one.device_type == "cuda") for one in BUILT_IN],
        "cmdclass": {"build_ext": BuildExtensions},
        "options": {"bdist_wheel": {"py_limited_api": "cp311"}},
    }


setup(**native_options())
