"""Native C++ and CUDA extensions: describe one, build it ahead of time or on demand, and give an op a new backend."""

from fusewright.extensions.backends import register_backend
from fusewright.extensions.extension import Build, Extension
from fusewright.extensions.loader import Choice, load_best

__all__ = ["Build", "Choice", "Extension", "load_best", "register_backend"]
