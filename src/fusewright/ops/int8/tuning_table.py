"""The fastest launches on an H100. `benchmarks/tune_int8.py` writes this file."""

from fusewright.ops.int8.tiles import Native, Plan, Tile

# The first row whose most tokens and most outputs both hold applies.
HOPPER: list[tuple[float, float, Plan]] = [
    (8, 2048, Plan("native", Native(0, 1, 8, 2048), Tile(16, 32, 512, 4, 4, "plain"))),
    (16, 2048, Plan("native", Native(0, 1, 8, 2048), Tile(16, 32, 256, 4, 5, "plain"))),
    (32, 2048, Plan("native", Native(0, 1, 8, 512), Tile(16, 32, 256, 4, 5, "plain"))),
    (64, 2048, Plan("triton", Native(0, 1, 8, 2048), Tile(16, 32, 256, 4, 5, "plain"))),
    (128, 2048, Plan("triton", Native(0, 1, 8, 2048), Tile(32, 32, 256, 4, 5, "plain"))),
    (256, 2048, Plan("triton", Native(1, 2, 4, 0), Tile(64, 32, 256, 4, 5, "plain"))),
    (512, 2048, Plan("triton", Native(1, 2, 4, 0), Tile(32, 128, 256, 8, 4, "transposed"))),
    (1024, 2048, Plan("triton", Native(1, 2, 4, 0), Tile(64, 128, 128, 4, 4, "plain"))),
    (2048, 2048, Plan("triton", Native(1, 2, 4, 0), Tile(64, 128, 128, 4, 4, "plain"))),
    (1e18, 2048, Plan("native", Native(1, 2, 4, 0), Tile(128, 128, 128, 4, 3, "plain"))),
    (8, 8192, Plan("native", Native(0, 1, 8, 2048), Tile(16, 32, 512, 4, 4, "plain"))),
    (16, 8192, Plan("native", Native(0, 1, 8, 512), Tile(16, 16, 512, 2, 4, "plain"))),
    (32, 8192, Plan("native", Native(0, 1, 8, 512), Tile(16, 32, 512, 4, 4, "plain"))),
    (64, 8192, Plan("native", Native(0, 1, 8, 512), Tile(64, 32, 256, 4, 5, "plain"))),
    (128, 8192, Plan("triton", Native(0, 1, 4, 512), Tile(32, 64, 256, 4, 4, "transposed"))),
    (256, 8192, Plan("triton", Native(1, 2, 4, 0), Tile(64, 64, 256, 4, 3, "plain"))),
    (512, 8192, Plan("triton", Native(2, 2, 4, 0), Tile(64, 128, 128, 4, 4, "plain"))),
    (1024, 8192, Plan("native", Native(2, 2, 4, 0), Tile(128, 128, 128, 4, 3, "plain"))),
    (2048, 8192, Plan("native", Native(2, 2, 4, 0), Tile(128, 256, 128, 8, 3, "persistent"))),
    (1e18, 8192, Plan("native", Native(2, 2, 4, 0), Tile(128, 256, 128, 8, 3, "persistent"))),
    (8, 1e18, Plan("native", Native(0, 2, 4, 512), Tile(16, 64, 256, 4, 4, "transposed"))),
    (16, 1e18, Plan("native", Native(0, 1, 4, 512), Tile(16, 64, 256, 4, 4, "transposed"))),
    (32, 1e18, Plan("native", Native(0, 1, 4, 0), Tile(32, 64, 256, 4, 4, "transposed"))),
    (64, 1e18, Plan("triton", Native(1, 2, 4, 0), Tile(64, 64, 256, 4, 3, "plain"))),
    (128, 1e18, Plan("triton", Native(1, 2, 4, 0), Tile(64, 128, 128, 4, 4, "plain"))),
    (256, 1e18, Plan("native", Native(2, 2, 4, 0), Tile(256, 128, 128, 8, 4, "plain"))),
    (512, 1e18, Plan("native", Native(2, 2, 4, 0), Tile(128, 128, 128, 4, 3, "plain"))),
    (1024, 1e18, Plan("native", Native(2, 2, 4, 0), Tile(128, 128, 128, 4, 3, "plain"))),
    (2048, 1e18, Plan("native", Native(2, 2, 4, 0), Tile(128, 128, 128, 4, 3, "plain"))),
    (1e18, 1e18, Plan("native", Native(2, 2, 4, 0), Tile(128, 256, 128, 8, 3, "persistent"))),
]
