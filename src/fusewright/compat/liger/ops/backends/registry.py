"""The sets of kernels that `LIGER_KERNEL_IMPL` can choose. There are none here: `fusewright.use_backend` chooses."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

__all__ = ["IMPL_REGISTRY"]

IMPL_REGISTRY: Mapping[str, Any] = MappingProxyType({})
