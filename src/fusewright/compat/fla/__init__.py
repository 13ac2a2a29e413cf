"""Stands in for Flash Linear Attention (`fla`) 0.6.2: its delta rules, their layer and modules, and its utilities."""

from fusewright.compat._missing import explain_missing
from fusewright.compat.fla import layers, modules, ops, utils
from fusewright.compat.fla._advice import ADVICE
from fusewright.compat.fla.layers import KimiDeltaAttention
from fusewright.compat.fla.utils._environment import FLA_VERSION

__version__ = FLA_VERSION

__all__ = ["KimiDeltaAttention", "layers", "modules", "ops", "utils"]

explain_missing(__name__, "fla", ADVICE)
