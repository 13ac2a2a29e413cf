"""Races the everyday workloads. A padded one has a new shape in every step, as from a data loader."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusewright.bench import timing, workers
from fusewright.bench.turns import Result, ShowStatus, backend_of
from fusewright.bench.workloads import OURS, Workload, batches, build, tokenizer
from fusewright.runtime.device import synchronize
from fusewright.runtime.memory import held_bytes
from fusewright.runtime.toolchain import is_installed

_LEAD, _SETTLING, _RATE = 4, 32, 1e-5


def _start(contestant: str, scratch: Path) -> None:
    """The slow imports, which all processes do side by side before any is timed."""
    if contestant == "unsloth":
        os.chdir(scratch)  # it writes generated code to the working folder
        os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
        import unsloth  # noqa: F401
    import transformers.modeling_utils  # noqa: F401


def _now(device: torch.device) -> float:
    synchronize(device)
    return time.perf_counter()


def _peak_mib(device: torch.device) -> float | None:
    """Since the last reset, with the weights, the optimizer's state and the pools of CUDA graphs."""
    if device.type != "cuda":
        return None
    pools = held_bytes(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.max_memory_allocated(device) + pools) / 2**20


def _in_a_loop(contestant: str, work: Workload, model: Any, device: torch.device) -> Result:
    def step(batch: dict[str, Tensor]) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=autocasts):
            loss: Tensor = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def seconds(some: Sequence[dict[str, Tensor]]) -> float:
        start = _now(device)
        for batch in some:
            step(batch)
        return _now(device) - start

    autocasts = device.type != "cpu" and (work.float32 or work.dropout is not None)  # as Trainer's bf16=True does
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=_RATE, fused=True)
    settles = contestant in OURS and work.is_padded and device.type != "cpu"
    drawn = islice(batches(work, model.config.vocab_size), _LEAD + work.steps + _SETTLING * settles)
    data = [{name: value.to(device) for name, value in batch.items()} for batch in drawn]
    timed = data[_LEAD : _LEAD + work.steps]
    found: Result = {"losses": [float(step(batch)) for batch in data[:_LEAD]]}
    found["settling_s"] = seconds(data[_LEAD + work.steps :])
    found["new_shapes_ms"] = 1000 * seconds(timed) / work.steps
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    found["seen_shapes_ms"], found["peak_mib"] = 1000 * seconds(timed) / work.steps, _peak_mib(device)
    found["wall_ms"] = found["new_shapes_ms"] if settles else min(found["new_shapes_ms"], found["seen_shapes_ms"])
    if contestant == "fusewright":
        found["kernel_ms"] = timing.busy_ms(partial(seconds, timed), device) / work.steps or None
    return found


def _in_trl(work: Workload, model: Any, device: torch.device, scratch: Path) -> Result:
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import SFTConfig, SFTTrainer  # type: ignore[attr-defined]

    class Clock(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step in (_SETTLING, steps):
                times.append(_now(device))

    steps, times = _SETTLING + work.steps, list[float]()
    records = [
        {"input_ids": ids[real > 0].tolist(), "completion_mask": (labels[real > 0] != -100).int().tolist()}
        for batch in islice(batches(work, model.config.vocab_size), steps)
        for ids, real, labels in zip(*batch.values(), strict=True)
    ]
    config = SFTConfig(
        str(scratch / "trl"), per_device_train_batch_size=work.rows, max_steps=steps, completion_only_loss=True,
        save_strategy="no", disable_tqdm=True, use_cpu=device.type == "cpu",
    )  # fmt: skip
    trainer = SFTTrainer(
        model, config, train_dataset=Dataset.from_list(records), processing_class=tokenizer(), callbacks=[Clock()]
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {"wall_ms": 1000 * (times[1] - times[0]) / work.steps, "losses": losses}


def measure(scratch: Path, contestant: str, work: Workload, device: torch.device) -> Result:
    with backend_of(contestant):
        model = build(contestant, work, device, scratch)
        return _in_trl(work, model, device, scratch) if work.in_trl else _in_a_loop(contestant, work, model, device)


def missing(work: Workload) -> list[str]:
    """The packages that it needs, and that are not installed."""
    needs = {"peft": work.dropout is not None, "bitsandbytes": work.four_bit, "trl": work.in_trl}
    return [name for name, is_needed in needs.items() if is_needed and not is_installed(name)]


def race(
    works: Sequence[Workload], contestants: Sequence[str], device: torch.device, show_status: ShowStatus
) -> Iterator[dict[str, Any]]:
    entered = {"fusewright", *(name for work in works for name in work.rivals)} & {*contestants, *OURS}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pool = workers.start(stack, sorted(entered), partial(_start, scratch=scratch))
        for index, work in enumerate(works):
            if index:  # the profiler has left each of its launches slower
                pool["fusewright"].shutdown()
                pool |= workers.start(stack, ["fusewright"], partial(_start, scratch=scratch))
            results = {}
            for name in filter(entered.__contains__, ("fusewright", *work.rivals)):
                show_status(f"{work.label}: {name}")
                results[name] = workers.measure_in(pool[name], partial(measure, scratch), name, work, device)
            workers.check_losses(work.label, results, work.rivals[0], 5e-3 if work.in_fp8 else 2e-3)
            timed = islice(batches(work, 6), _LEAD, _LEAD + work.steps)
            tokens = sum(int((batch["input_ids"] > 0).sum()) for batch in timed) // work.steps
            bound = "fp8" if work.in_fp8 else "everyday"
            yield {"op": "train", "case": work.label, "bound": bound, "tokens": tokens, "results": results}
