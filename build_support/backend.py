"""setuptools' build backend, which asks for PyTorch only when FUSEWRIGHT_BUILD_EXT=1 needs its headers."""

import importlib.metadata
import os
import sysconfig

from setuptools.build_meta import *  # noqa: F403


def wants_extensions() -> bool:
    return os.environ.get("FUSEWRIGHT_BUILD_EXT", "").strip().lower() in ("1", "true", "on", "yes", "y")


def get_requires_for_build_sdist(config_settings: object = None) -> list[str]:
    if not wants_extensions():
        return []
    # Any PyTorch would do, but pip is likeliest to have the installed one at hand.
    installed = importlib.metadata.distributions(name="torch", path=[sysconfig.get_path("platlib")])
    versions = [distribution.version.partition("+")[0] for distribution in installed]
    exact = [f"torch=={version}" for version in versions if version.replace(".", "").isdigit()]
    return ["torch>=2.11", *exact[:1], "ninja"]


get_requires_for_build_wheel = get_requires_for_build_editable = get_requires_for_build_sdist
