"""What happens between steps: logging, evaluating, saving and stopping."""

import math
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from fusewright.runtime.durable import flush
from fusewright.runtime.signals import STOPS, handling, stop
from fusewright.train.batches import Batches
from fusewright.train.checkpoint import local, save_checkpoint, trained_tensors
from fusewright.train.evaluate import Evaluation
from fusewright.train.folder import PREPARING, TRAINING, RunFolder
from fusewright.train.log import Entry, append_log, plot_log
from fusewright.train.recipe import Recipe

_SECONDS_A_SAVE, _EVALUATIONS = 300, 10
_STEPS_A_READING, _SECONDS_A_READING = 10, 3
"""Reading losses waits for the device, so an accelerator's are read in groups. Ranks learn only then that one was told
to stop, and a SIGKILL follows a SIGTERM within seconds, so slow steps make smaller groups."""


def peak_bytes(device: torch.device) -> int | None:
    """The most that tensors have held on an accelerator, or that the process has held on a CPU."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        return module.max_memory_allocated(device) if hasattr(module, "max_memory_allocated") else None
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Monitor(TrainerCallback):
    def __init__(
        self,
        recipe: Recipe,
        batches: Batches,
        optimizer: torch.optim.Optimizer,
        evaluation: Evaluation,
        folder: RunFolder,
        show: Callable[[Entry], None],
    ) -> None:
        self.recipe, self.optimizer, self.evaluation = recipe, optimizer, evaluation
        self.folder, self.show = folder, show
        self.objective, self.ranks, self.steps = batches.objective, batches.ranks, batches.plan.steps
        self.step = self.start = self.saved = batches.start
        self.eval_every = recipe.eval_every or math.ceil(self.steps / _EVALUATIONS)
        self.timed_tokens = self.timed_seconds = 0.0
        self.reporter: Callable[[Entry], None] = lambda entry: None
        self._passes: list[Tensor] = []
        self._rates: list[float] = []
        self._tokens, self._steps_a_reading = 0, 1
        self._stops: list[int] = []
        self._read_at = self._saved_at = time.perf_counter()

    @contextmanager
    def saving_on_interrupt(self) -> Iterator[None]:
        """Ctrl-C or SIGTERM stops at the next checkpoint, which it brings forward. A second Ctrl-C stops at once.

        A second SIGTERM does not: a rank gets one from its scheduler and another from torchrun.
        """

        def note(number: int) -> None:
            if number == signal.SIGINT and self._stops:
                stop(number)
            self._stops.append(number)

        with handling(note, *STOPS):
            yield

    def add_pass(self, loss: Tensor, tokens: int) -> None:
        self._passes.append(loss)
        self._tokens += tokens

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self.step == 0 and self.evaluation.chosen:
            self._report([Entry(0, held_out_loss=self._held_out_loss())])

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._rates.append(self.optimizer.param_groups[0]["lr"])
        if hasattr(self.objective.model, "balance_experts"):
            self.objective.model.balance_experts()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step += 1
        last, every = self.step == self.steps, self.recipe.save_every
        evaluate = bool(self.evaluation.chosen) and (last or self.step % self.eval_every == 0)
        save = every is not None and self.step % every == 0
        routine = self.ranks.device.type == "cpu" or self.step % self._steps_a_reading == 0
        if not (routine or last or evaluate or save or (self._stops and self.ranks.count == 1)):
            return
        entries, overdue, interrupted = self._read()
        if evaluate:
            entries[-1].held_out_loss = self._held_out_loss()
        self._report(entries)
        save = save or interrupted or (overdue and every is None)
        # The second step is the first to hold AdamW's state beside the activations, so memory can still run out there.
        if self.folder.state == PREPARING and (self.step > 1 or save or last):
            self.ranks.on_first(lambda: self.folder.record(TRAINING))
            self.folder.state = TRAINING
        if last:
            self._save(None)  # so that a failure to write the result loses nothing
        elif save:
            self._save(self.optimizer)
            if self.ranks.first:
                self.draw()
            self._saved_at = time.perf_counter()
            if interrupted:
                stop(self._stops[0] if self._stops else signal.SIGINT)
        self._read_at = time.perf_counter()

    def draw(self) -> None:
        title = f"{self.recipe.preset or self.recipe.model} on {self.recipe.data.name}"
        plot_log(self.folder.log, self.folder.plot, title)

    def _read(self) -> tuple[list[Entry], bool, bool]:
        """The steps since the last reading, and whether any rank finds a save overdue or was interrupted."""
        now = time.perf_counter()
        mine = [self._tokens, now - self._read_at, now - self._saved_at > _SECONDS_A_SAVE, len(self._stops)]
        shares = torch.stack(self._passes).view(len(self._rates), -1).sum(1)
        totals = self.ranks.sum(torch.cat([shares, shares.new_tensor(mine)]))
        *losses, tokens, spent, overdue, interrupted = totals.tolist()
        fitting = int(_SECONDS_A_READING * len(losses) * self.ranks.count / max(spent, 1e-9))
        self._steps_a_reading = min(max(fitting, 1), _STEPS_A_READING)
        speed, peak = None, peak_bytes(self.ranks.device)
        if self.step > self.start + 1:  # the first step compiles
            seconds = time.perf_counter() - self._read_at
            speed = round(tokens / seconds, 1)
            self.timed_tokens, self.timed_seconds = self.timed_tokens + tokens, self.timed_seconds + seconds
        entries = []
        for step, (loss, rate) in enumerate(zip(losses, self._rates, strict=True), self.step - len(losses) + 1):
            self._check(math.isfinite(loss), f"the loss is {loss} at step {step}")
            entries.append(Entry(step, loss, None, rate, speed, peak))
        self._passes, self._rates, self._tokens = [], [], 0
        return entries, overdue > 0, interrupted > 0

    def _held_out_loss(self) -> float:
        loss = self.evaluation.loss(self.objective, self.ranks)
        self._check(math.isfinite(loss), f"the held-out loss is {loss} at step {self.step}")
        return loss

    def _report(self, entries: list[Entry]) -> None:
        if self.ranks.first:
            append_log(self.folder.log, entries)
            for entry in entries:
                self.reporter(entry)
        self.show(entries[-1])

    def _save(self, optimizer: torch.optim.Optimizer | None) -> None:
        self._check_weights()
        if self.ranks.first:
            flush(self.folder.log)
        save_checkpoint(self.folder.checkpoints, self.step, self.objective.model, optimizer, self.ranks)
        self.saved = self.step

    def _check_weights(self) -> None:
        """A finite loss can still have had a gradient that was not."""
        weights = [local(tensor) for tensor in trained_tensors(self.objective.model).values() if tensor.requires_grad]
        broken = self.ranks.sum(torch.stack([~weight.isfinite().all() for weight in weights]).sum())
        self._check(not broken, f"the weights are not finite after step {self.step}")

    def _check(self, healthy: bool, fault: str) -> None:
        if not healthy:
            kept = f", and the checkpoint of step {self.saved} is kept" if self.saved else ""
            raise ValueError(f"{fault}, so the run stopped{kept}; try a lower --learning-rate, with another --out")
