"""Races whole training steps on full rows, without checkpointing."""

import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from fusewright.bench import compile_gap
from fusewright.bench.plain_hybrid import plain_loss
from fusewright.bench.turns import Result, ShowStatus, take_turns
from fusewright.bench.workers import check_losses, measure_in, start
from fusewright.hf.patch import patch
from fusewright.runtime.toolchain import is_installed, triton_version
from fusewright.train.loop import train
from fusewright.train.shapes import SHAPES, random_model, training_dtype

_HYBRID = "hybrid 0.5b"
_RATE = 1e-5


class Row(NamedTuple):
    shape: str
    batch: int
    tokens: int
    steps: int
    rounds: int = 1
    """Times drift with the host's load and the card's heat, so the contestants take several turns each."""
    rivals: tuple[str, ...] = ("pytorch", "compile", "both", "liger")
    """The first is the one whose losses ours must match. "both" is `patch`, then `torch.compile`."""
    lora: torch.dtype | None = None
    """The adapters' dtype. PEFT's default is float32."""
    pairs: int = 0
    """Of steps, for `compile_gap`."""

    @property
    def label(self) -> str:
        adapters = "" if self.lora is None else " LoRA" if self.lora is torch.float32 else " bfloat16 LoRA"
        return f"{self.shape}{adapters} {self.batch}x{self.tokens}"


GPU_ROWS = [
    Row("Qwen3-0.6B", 8, 2048, 9, rounds=3, pairs=40),
    Row("Llama-3.2-1B", 8, 2048, 9, rounds=3, pairs=40),
    Row("Qwen3-0.6B", 1, 2048, 20, rounds=3, pairs=200),
    Row("Llama-3.2-1B", 1, 2048, 20, rounds=3, pairs=200),
    Row("Llama-3.2-1B", 1, 32768, 5, rivals=("liger",)),
    Row("Llama-3-8B", 2, 4096, 5, rivals=("liger",), lora=torch.bfloat16),
    Row("Llama-3-8B", 2, 4096, 5, rivals=("liger",), lora=torch.float32),
]
EXPERT_ROWS = [Row("Qwen3-30B-A3B (4 layers)", 8, 2048, 10, rivals=("pytorch", "compile", "liger"))]
HYBRID_ROWS = [Row(_HYBRID, 4, 4096, 10, rivals=("fla",))]
CPU_ROWS = [Row("SmolLM2-135M", 2, 256, 7, rivals=("pytorch", "compile"))]

_cold_cache: list[tempfile.TemporaryDirectory[str]] = []


def _start(contestant: str) -> None:
    """The slow imports, which all processes do side by side before any is timed."""
    import transformers.modeling_utils  # noqa: F401

    if contestant == "fusewright" and triton_version():
        import triton

        _cold_cache.append(tempfile.TemporaryDirectory())  # so that the first step shows the whole compile time
        triton.knobs.cache.dir = _cold_cache[0].name


def _hybrid(contestant: str, device: torch.device) -> Any:
    from fusewright.models import KdaHybridConfig, KdaHybridForCausalLM

    torch.manual_seed(0)
    with device:
        model = KdaHybridForCausalLM._from_config(KdaHybridConfig(), dtype=training_dtype(device))
    if contestant == "fla":
        from fla.ops import chunk_kda

        model.forward = lambda input_ids, **_: SimpleNamespace(loss=plain_loss(model, input_ids, chunk_kda))
    return model


def build(contestant: str, shape: str, device: torch.device, lora: torch.dtype | None = None) -> Any:
    if shape == _HYBRID:
        return _hybrid(contestant, device)
    if contestant == "liger":
        import liger_kernel.transformers as liger

        getattr(liger, f"apply_liger_kernel_to_{SHAPES[shape]['model_type']}")()
    model = random_model(shape, device, training_dtype(device))
    if lora:
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        model = get_peft_model(model, config, autocast_adapter_dtype=lora is torch.float32)
    if contestant in ("fusewright", "both"):
        patch(model, strict=True)
    if contestant in ("compile", "both"):
        for layer in model.model.layers:
            layer.compile(dynamic=False)
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return model


def _batches(model: Any, row: Row, device: torch.device, steps: int) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return list(torch.randint(model.config.vocab_size, (steps, row.batch, row.tokens), generator=generator).to(device))


def _measure_gap(contestant: str, row: Row, device: torch.device) -> Result:
    model = build(contestant, row.shape, device, row.lora)
    return compile_gap.measure(model, partial(_batches, model, row, device), row.pairs, _RATE)


def _measure(contestant: str, row: Row, device: torch.device) -> Result:
    model = build(contestant, row.shape, device, row.lora)
    run = train(model, _batches(model, row, device, row.steps), _RATE)
    return {
        "wall_ms": 1000 * run.step_seconds,
        "peak_mib": None if run.peak_bytes is None else run.peak_bytes / 2**20,
        "first_step_s": run.seconds[0],
        "losses": run.losses,
    }


def _race_row(
    row: Row, workers: dict[str, ProcessPoolExecutor], needed: set[str], device: torch.device, show_status: ShowStatus
) -> dict[str, Result]:
    """It shuts down, and removes, each worker that has had its last turn and is not `needed` for a later row."""
    gaps = {}

    def measure(name: str) -> Result:
        show_status(f"train {row.label}: {name}")
        return measure_in(workers[name], _measure, name, row, device)

    def after_last(name: str) -> None:
        if name == "both" and row.pairs:
            gaps[name] = {"compile_gap": measure_in(workers[name], _measure_gap, name, row, device)}
        if name not in needed:
            workers.pop(name).shutdown()  # an idle process holds a gigabyte of the GPU

    counts = {name: row.rounds for name in workers if name in ("fusewright", *row.rivals)}
    return {name: result | gaps.get(name, {}) for name, result in take_turns(counts, measure, after_last).items()}


def race(
    rows: Sequence[Row], contestants: Sequence[str], device: torch.device, show_status: ShowStatus
) -> Iterator[dict[str, Any]]:
    rows = [row for row in rows if not row.lora or is_installed("peft")]
    rows.sort(key=lambda row: row.lora is torch.float32)  # last, since Liger needs the whole card for it
    with ExitStack() as stack:
        contestants = [*contestants, *["both"] * ("compile" in contestants)]
        entered = {"fusewright", *(name for row in rows for name in row.rivals)}
        workers = start(stack, [name for name in contestants if name in entered], _start)
        for index, row in enumerate(rows):
            needed = {name for later in rows[index + 1 :] for name in ("fusewright", *later.rivals)}
            results = _race_row(row, workers, needed, device, show_status)
            check_losses(row.label, results, row.rivals[0])
            yield {"op": "train", "case": row.label, "bound": "step", "results": results}
