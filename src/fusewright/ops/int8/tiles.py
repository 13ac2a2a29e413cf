"""The shapes of the GPU products' launches."""

from typing import NamedTuple


class Tile(NamedTuple):
    """For the Triton product."""

    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int
    form: str = "plain"
    """"transposed" makes the weights the left operand, which has to be the taller. "persistent" is for Hopper."""


class Native(NamedTuple):
    """For the CUDA products."""

    cluster: int = 0
    """Blocks that share their weights in the Hopper kernel, 1 or 2. With 0 the streaming kernel runs, shaped below."""
    row_tiles: int = 2
    """Sixteens of outputs in a block, 1 or 2."""
    warps: int = 4
    lead: int = 0
    """Bytes of each weight row that are fetched while the activations are still being quantised."""


class Plan(NamedTuple):
    faster: str
    """"native" or "triton"."""
    native: Native
    triton: Tile
