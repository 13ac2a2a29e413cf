"""Stands in for `liger_kernel` 0.8.7. The names of its `transformers` and `chunked_loss` packages are here too."""

from fusewright.compat._missing import explain_missing
from fusewright.compat.liger import chunked_loss, transformers
from fusewright.compat.liger._advice import ADVICE
from fusewright.compat.liger.chunked_loss import *  # noqa: F403
from fusewright.compat.liger.transformers import *  # noqa: F403
from fusewright.compat.liger.transformers import experimental
from fusewright.compat.liger.transformers.experimental import *  # noqa: F403

__all__ = [*chunked_loss.__all__, *transformers.__all__, *experimental.__all__]

explain_missing(__name__, "liger_kernel", ADVICE)
