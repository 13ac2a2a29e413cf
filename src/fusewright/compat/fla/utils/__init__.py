"""Stands in for `fla.utils`. A constant that needs the device or Triton is found when it is first read.

Triton's scratch allocator, and IEEE float32 before Ampere, are set up by the first architecture flag or guarded call.
`FLA_CI_ENV`, `FLA_CACHE_RESULTS`, `FLA_DISABLE_TENSOR_CACHE`, `FLA_TENSOR_CACHE_SIZE` and `FLA_USE_TMA` are read on
import. The flags for GPUs are tested against stand-in device facts only.
"""

from typing import Any

from fusewright.compat.fla.utils import _flags
from fusewright.compat.fla.utils._decorators import checkpoint, contiguous, input_guard, require_version, tensor_cache
from fusewright.compat.fla.utils._deprecation import Action, deprecate_kwarg
from fusewright.compat.fla.utils._environment import (
    FLA_CACHE_RESULTS,
    FLA_CI_ENV,
    FLA_DISABLE_TENSOR_CACHE,
    FLA_TENSOR_CACHE_SIZE,
    check_environments,
    check_pytorch_version,
    find_spec_cached,
    has_usable_nvcc,
)
from fusewright.compat.fla.utils._hardware import (
    Backend,
    autocast_custom_bwd,
    autocast_custom_fwd,
    check_shared_mem,
    custom_device_ctx,
    get_all_max_shared_mem,
    get_available_device,
    get_device_capability,
    get_device_smem_optin,
    get_multiprocessor_count,
    map_triton_backend_to_torch_device,
)
from fusewright.compat.fla.utils._testing import assert_close, get_abs_err, get_err_ratio

__all__ = [
    "FLA_CACHE_RESULTS",
    "FLA_CI_ENV",
    "FLA_DISABLE_TENSOR_CACHE",
    "FLA_TENSOR_CACHE_SIZE",
    "Action",
    "Backend",
    "assert_close",
    "autocast_custom_bwd",
    "autocast_custom_fwd",
    "check_environments",
    "check_pytorch_version",
    "check_shared_mem",
    "checkpoint",
    "contiguous",
    "custom_device_ctx",
    "deprecate_kwarg",
    "find_spec_cached",
    "get_abs_err",
    "get_all_max_shared_mem",
    "get_available_device",
    "get_device_capability",
    "get_device_smem_optin",
    "get_err_ratio",
    "get_multiprocessor_count",
    "has_usable_nvcc",
    "input_guard",
    "map_triton_backend_to_torch_device",
    "require_version",
    "tensor_cache",
]
__all__ += list(_flags.READERS)


def __getattr__(name: str) -> Any:
    if name not in _flags.READERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, _flags.READERS[name]())
