"""The fastest launches on an H100. `benchmarks/tune_int8.py` writes this file."""

from fusewright.ops.int8.tiles import Native, Plan, Tile

# The first row whose most tokens and most outputs both hold applies.
HOPPER: list[tuple[float, float, Plan]] = [
    (16, 1e18, Plan("native", Native(0, 2, 4, 512), Tile(16, 64, 256, 4, 4, "transposed"))),
    (32, 1e18, Plan("native", Native(0, 2, 4, 512), Tile(32, 64, 256, 4, 4, "transposed"))),
    (256, 1e18, Plan("triton", Native(1), Tile(64, 128, 128, 4, 4))),
    (1e18, 1e18, Plan("native", Native(2), Tile(128, 256, 128, 8, 3, "persistent"))),
]
