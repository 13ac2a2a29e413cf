"""Every extension that `fusewright build` and `fusewright doctor` know."""

import importlib.metadata
import warnings

from fusewright.extensions import Extension
from fusewright.ops.attention import extensions as attention
from fusewright.ops.block import extensions as block
from fusewright.ops.int8 import extensions as int8
from fusewright.ops.kda import extensions as kda

BUILT_IN = {
    int8.CPU: "int8_linear on a CPU beats the float32 product, which it otherwise trails",
    int8.CUDA: "int8_linear on an NVIDIA GPU gains kernels for decoding, and on Hopper for large batches",
    kda.CUDA: "chunk_kda on a Hopper GPU gains faster kernels for bfloat16 heads of 128",
    block.CUDA: "a patched model's gated MLPs on a Hopper GPU gain products with the activation inside",
    attention.CUDA: "attention on a Hopper GPU gains faster kernels for heads of up to 128",
}
"""With what building each one gains."""
HOPPER_ONLY = (kda.CUDA, block.CUDA, attention.CUDA)
"""These build for sm_80 and later, so that one list of GPUs serves every extension, but have kernels only for sm_90."""


def known_extensions() -> list[Extension]:
    """Ours, then those that installed packages name in the entry-point group `fusewright.extensions`."""
    found = list(BUILT_IN)
    for entry in importlib.metadata.entry_points(group="fusewright.extensions"):
        try:
            if not isinstance(extension := entry.load(), Extension):
                raise TypeError(f"it is a {type(extension).__name__}, not an Extension")
            found.append(extension)
        except Exception as error:
            warnings.warn(f"fusewright skips the extension {entry.value}: {error}", stacklevel=2)
    return found
