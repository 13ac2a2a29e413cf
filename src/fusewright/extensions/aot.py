"""Builds extensions into a wheel. Only a `setup.py` imports this."""

import os
import warnings
from pathlib import Path

import setuptools
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

from fusewright.extensions import builder, cache
from fusewright.extensions.compilers import Architectures
from fusewright.extensions.description import Description
from fusewright.runtime.errors import ExtensionError

__all__ = ["BuildExtensions"]


class PrebuiltExtension(setuptools.Extension):
    """What `Extension.build_aot` returns."""

    def __init__(self, description: Description, architectures: Architectures, optional: bool) -> None:
        # setuptools would list the sources in the package's metadata, where their absolute paths are not allowed.
        super().__init__(f"{description.package}.{description.name}", [], optional=optional, py_limited_api=True)
        self.description, self.architectures = description, architectures


class BuildExtensions(build_ext):
    """The `build_ext` command for `Extension.build_aot`. It leaves any other extension to setuptools."""

    def get_ext_filename(self, fullname: str) -> str:
        if isinstance(self.ext_map.get(fullname), PrebuiltExtension):
            return os.path.join(*fullname.split(".")) + ".so"
        return str(super().get_ext_filename(fullname))

    def build_extension(self, ext: setuptools.Extension) -> None:
        if not isinstance(ext, PrebuiltExtension):
            super().build_extension(ext)
            return
        description, path = ext.description, Path(self.get_ext_fullpath(ext.name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # an earlier build's binary must not stand in for a failed one
        try:
            with builder.logged(description.name) as log:
                tools, manifest = builder.plan(description, ext.architectures)
                with builder.compiled(description, tools, manifest, log, None) as library:
                    cache.publish(library, path)
        except ExtensionError as error:
            if not ext.optional:
                raise CompileError(str(error)) from error
            warnings.warn(f"left out of the wheel: {error}", stacklevel=1)
