"""transformers' Trainer, given fusewright's rows, loss and optimizer."""

import inspect
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PrinterCallback, Trainer, TrainingArguments
from transformers.integrations.integration_utils import get_reporting_integration_callbacks
from transformers.training_args import OptimizerNames

from fusewright.runtime.errors import first_line
from fusewright.train.batches import Batches
from fusewright.train.log import Entry
from fusewright.train.monitor import Monitor
from fusewright.train.recipe import Recipe

_WARMUP_SHARE, _LONGEST_WARMUP, _FINAL_SHARE = 0.05, 2000, 0.1
_BETAS = 0.9, 0.95


def make_optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    decay = (0.1 if recipe.preset else 0.0) if recipe.weight_decay is None else recipe.weight_decay
    groups = [
        {"params": [p for p in trained if p.dim() >= 2], "weight_decay": decay},
        {"params": [p for p in trained if p.dim() < 2], "weight_decay": 0.0},
    ]
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(groups, lr=recipe.peak_rate, betas=_BETAS, fused=True)
    arguments = _arguments(recipe, 1, trained[0].device)
    arguments.optim = OptimizerNames(recipe.optimizer)
    kind, options = Trainer.get_optimizer_cls_and_kwargs(arguments, model)  # type: ignore[arg-type]
    return kind(groups, **options)  # type: ignore[no-any-return]


def check_reporter(name: str) -> None:
    try:
        for kind in get_reporting_integration_callbacks([name]):
            kind()
    except (ValueError, RuntimeError, ImportError) as error:
        raise ValueError(f"--report-to {name}: {first_line(error)}") from error


def rate_share(done: int, steps: int, warmup: float | None = None) -> float:
    """The share of the peak learning rate after `done` steps: a linear rise, then a cosine."""
    if warmup is None:
        warmup = min(math.ceil(_WARMUP_SHARE * steps), _LONGEST_WARMUP)
    warmup = math.ceil(warmup * steps) if warmup < 1 else warmup
    if done < warmup:
        return (done + 1) / warmup
    fallen = (done - warmup) / max(steps - 1 - warmup, 1)
    return _FINAL_SHARE + (1 - _FINAL_SHARE) * (1 + math.cos(math.pi * fallen)) / 2


def _arguments(recipe: Recipe, steps: int, device: torch.device) -> TrainingArguments:
    class OneDevice(TrainingArguments):
        """Left alone, Trainer takes the first GPU, and spreads over the others with DataParallel."""

        n_gpu = property(lambda self: int(device.type != "cpu"))

    OneDevice.device = device
    arguments = OneDevice(
        output_dir=str(recipe.out),
        max_steps=steps,
        gradient_accumulation_steps=recipe.accumulate,
        max_grad_norm=1.0,
        seed=recipe.seed,
        use_cpu=device.type == "cpu",
        logging_strategy="no",
        logging_nan_inf_filter=False,  # it waits for the device at every pass
        save_strategy="no",
        report_to=recipe.report_to or "none",
        learning_rate=recipe.peak_rate,
        adam_beta2=_BETAS[1],
        disable_tqdm=True,
    )
    arguments._setup_devices  # noqa: B018  (it makes the first GPU the current one, so let it do that now)
    if device.type in ("cuda", "xpu", "npu"):
        torch.accelerator.set_device_index(device)
    return arguments


def _replicated(module: nn.Module, find_unused: bool) -> nn.Module:
    # The ranks' buffers stay equal without a broadcast. PyTorch renamed that option after 2.11.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(module, find_unused_parameters=find_unused, **options)


class _CachedModuleWalks(nn.Sequential):
    """Each step, Trainer would go through every module three times. In a small step the GPU waits for that."""

    @cached_property
    def _trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in super().parameters() if parameter.requires_grad]

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return iter(self._trained)

    def train(self, mode: bool = True) -> "_CachedModuleWalks":
        return self if self[0].training == mode else super().train(mode)


class RecipeTrainer(Trainer):
    """Takes the steps that `batches` has left. `monitor` logs, evaluates and saves."""

    def __init__(self, recipe: Recipe, batches: Batches, optimizer: torch.optim.Optimizer, monitor: Monitor) -> None:
        self.batches, self.monitor, self.ranks = batches, monitor, batches.ranks
        objective, start, steps = batches.objective, batches.start, batches.plan.steps
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda done: rate_share(start + done, steps, recipe.warmup)
        )
        arguments = _arguments(recipe, steps - start, self.ranks.device)
        super().__init__(objective, arguments, optimizers=(optimizer, schedule), callbacks=[monitor])
        self.remove_callback(PrinterCallback)
        if recipe.report_to:
            monitor.reporter = self._report
        self.model_accepts_loss_kwargs = True  # so that Trainer does not divide by the number of passes too
        # Accelerate leaves a wrapped model alone. It would do neither DDP nor FSDP2 on a CPU.
        self.model_wrapped: nn.Module = _CachedModuleWalks(objective.train())
        if self.ranks.count > 1 and not recipe.fsdp:
            self.model_wrapped = _replicated(objective, find_unused=not recipe.preset)

    def _report(self, entry: Entry) -> None:
        """Under the run's own step. Trainer's starts again when a run resumes."""
        names = {"held_out_loss": "eval_loss"}
        figures = {names.get(name, name): value for name, value in asdict(entry).items() if value is not None}
        state = replace(self.state, global_step=figures.pop("step"))
        self.callback_handler.on_log(self.args, state, self.control, figures)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Trainer's own summary would go by its own step."""

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """It is there already, perhaps in shards."""

    def get_train_dataloader(self) -> Batches:
        return self.batches

    def get_batch_samples(
        self, epoch_iterator: Iterator[dict[str, Any]], num_batches: int, device: torch.device
    ) -> tuple[list, Tensor]:
        """A step's passes, and the count of its labels on all ranks."""
        passes = [next(epoch_iterator) for _ in range(num_batches)]
        labels = torch.full((), sum(batch["labels"] for batch in passes), device=device)
        return passes, self.ranks.sum(labels).clamp_min(1)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Tensor) -> Tensor:
        torch.manual_seed(inputs["seed"])  # dropout then needs no state in a checkpoint
        share = model(inputs["inputs"]) * (inputs["labels"] / num_items_in_batch)
        self.monitor.add_pass(share.detach(), inputs["tokens"])
        return share * self.ranks.count  # DDP and FSDP2 take the mean of the ranks' gradients
