"""Times every launch of int8_linear on this Hopper GPU, and rewrites the table that chooses among them.

It needs the CUDA extension: run `fusewright build` first.
"""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

import fusewright as fw
from fusewright.bench import timing
from fusewright.ops.int8 import tuning, tuning_table
from fusewright.ops.int8.tiles import Native, Plan, Tile
from fusewright.runtime.durable import write_file

ANY = 1e18
TOKENS = {8: 1, **{count: count for count in (16, 32, 64, 128, 256, 512, 1024, 2048)}, ANY: 8192}
"""The most tokens that a row serves, and the count at which it is measured."""
LAYERS = {2048: (4096, 1024), 8192: (14336, 4096), ANY: (4096, 14336)}
"""The same for outputs, with the layer's inputs and outputs. They are Llama-3-8B's."""
TILES = [
    Tile(16, 16, 512, 2, 4),
    Tile(16, 32, 256, 4, 5),
    Tile(16, 32, 512, 4, 4),
    Tile(16, 64, 256, 4, 4, "transposed"),
    Tile(32, 32, 256, 4, 5),
    Tile(32, 64, 256, 4, 4, "transposed"),
    Tile(32, 128, 256, 8, 4, "transposed"),
    Tile(64, 32, 256, 4, 5),
    Tile(64, 64, 256, 4, 3),
    Tile(64, 128, 128, 4, 4),
    Tile(128, 128, 128, 4, 3),
    Tile(128, 128, 256, 8, 3),
    Tile(128, 256, 128, 8, 4),
    Tile(256, 128, 128, 8, 4),
    Tile(128, 256, 128, 8, 3, "persistent"),  # a fourth stage would not fit beside a float32 result
]
STREAMING = [Native(0, tiles, warps, lead) for tiles in (1, 2) for warps in (4, 8) for lead in (0, 512, 2048)]
HOPPER = [Native(1), Native(2)]


def operands(tokens: int, inputs: int, outputs: int) -> tuple[torch.Tensor, ...]:
    x = torch.randn(tokens, inputs, device="cuda", dtype=torch.bfloat16)
    with fw.use_backend("torch"):
        return x, *fw.int8_quantize(torch.randn(outputs, inputs, device="cuda"))


def measure(launch: Native | Tile, arguments: tuple[torch.Tensor, ...], wanted: torch.Tensor | None) -> float:
    plan = Plan("native", launch, launch)
    with mock.patch.object(tuning, "plan", lambda *_: plan):
        with fw.use_backend("native" if isinstance(launch, Native) else "triton"):
            found = fw.int8_linear(*arguments)
            if wanted is None:
                return 0.0
            if not torch.allclose(found, wanted, rtol=2**-7, atol=1e-6):
                raise AssertionError(f"{launch} is wrong at {tuple(found.shape)}")
            return timing.wall_ms(lambda: fw.int8_linear(*arguments), found.device, budget=0.002, least=9)


def compile_tile(tile: Tile) -> None:
    for layer in LAYERS.values():
        measure(tile, operands(1, *layer), None)


def best_plan(tokens: int, inputs: int, outputs: int) -> Plan:
    arguments = operands(tokens, inputs, outputs)
    with fw.use_backend("torch"):
        wanted = fw.int8_linear(*arguments)
    tiles = [tile for tile in TILES if min(tokens, 1024) // 16 <= tile.tokens <= max(tokens, 16)]
    natives = (STREAMING if tokens <= 128 else []) + (HOPPER if tokens >= 32 else [])
    turns = [[measure(launch, arguments, wanted) for launch in [*tiles, *natives]] for _ in range(2)]
    times = dict(zip([*tiles, *natives], map(statistics.mean, zip(*turns, strict=True)), strict=True))
    tile, native = min(tiles, key=times.get), min(natives, key=times.get)
    print(f"{tokens}x{inputs}x{outputs}: {times[native]:.4f} ms {native}, {times[tile]:.4f} ms {tile}", flush=True)
    # Native code takes a near tie, since it costs the host less.
    return Plan("native" if times[native] < 1.03 * times[tile] else "triton", native, tile)


def write_table() -> None:
    lines = []
    for most_outputs, layer in LAYERS.items():
        for most_tokens, tokens in TOKENS.items():
            faster, native, tile = best_plan(tokens, *layer)
            plan = f"Plan({faster!r}, Native{tuple(native)}, Tile{tuple(tile)})".replace("'", '"')
            lines.append(f"    ({most_tokens}, {most_outputs}, {plan}),\n".replace("1e+18", "1e18"))
    path = Path(tuning_table.__file__)
    text = path.read_text("utf-8").partition("= [\n")[0] + "= [\n" + "".join(lines) + "]\n"
    write_file(path, lambda temporary: temporary.write_text(text, "utf-8"))


if __name__ == "__main__":
    if fw.device_facts().capability != (9, 0):
        raise SystemExit("the table is for sm_90, and needs such a GPU")
    with ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_tile, TILES))
    write_table()
