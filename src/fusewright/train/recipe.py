"""What a run is asked to do, and the defaults."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fusewright.models.presets import PRESETS
from fusewright.train.adapter_folder import AdapterFolder

FINE_TUNING_TOKENS, FINE_TUNING_BATCH = 1024, 8
FULL_RATE, LORA_RATE, LORA_RANK = 2e-5, 2e-4, 16
HELD_OUT = 0.01
Optimizer = Literal["adamw", "adamw_8bit", "adafactor", "sgd"]


@dataclass(frozen=True)
class Recipe:
    """A field for each flag of `fusewright train`. None asks for the default."""

    data: Path
    out: Path
    preset: str | None = None
    model: str | None = None
    experts: bool = False
    lora: bool = False
    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_dropout: float | None = None
    lora_targets: str | None = None
    adapter: AdapterFolder | None = None
    """To continue from. `model` is then its base."""
    adapter_only: bool = False
    save_float32: bool = False
    four_bit: bool = False
    precision: Literal["bf16", "fp8"] = "bf16"
    tokenizer: str | None = None
    sft: bool = False
    column: str | None = None
    eval_data: Path | None = None
    held_out: float | None = None
    data_cache: Path | None = None
    steps: int | None = None
    epochs: float | None = None
    tokens: int | None = None
    batch: int | None = None
    learning_rate: float | None = None
    optimizer: Optimizer = "adamw"
    warmup: float | None = None
    weight_decay: float | None = None
    report_to: str | None = None
    seed: int = 0
    accumulate: int = 1
    gradient_checkpointing: bool = False
    offload: bool = False
    fsdp: bool = False
    split_rows: int = 1
    eval_every: int | None = None
    save_every: int | None = None
    resume: bool = False

    def __post_init__(self) -> None:
        given = [name for name in ("rank", "alpha", "dropout", "targets") if getattr(self, f"lora_{name}") is not None]
        shaping, warmup = f"--lora-{given[0]}" if given else None, self.warmup or 0
        for wrong, message in (
            (not self.preset and not self.model, "pass --preset to pretrain, or --model to fine-tune"),
            (self.preset and self.model, "--preset pretrains and --model fine-tunes; pass one of them"),
            (self.preset and self.preset not in PRESETS, f"--preset must be one of {', '.join(PRESETS)}"),
            (self.experts and self.model, "--experts shapes a new model; pass it with --preset"),
            (self.four_bit and self.preset, "--4bit quantises a trained model; pass it with --model and --lora"),
            (self.four_bit and not self.lora, "--4bit freezes the weights, so it needs --lora"),
            (self.four_bit and self.fsdp, "--fsdp cannot shard 4-bit weights; leave it out, and the ranks use DDP"),
            (self.lora and self.preset, "--lora adapts a trained model; pass it with --model"),
            (shaping and not self.lora, f"{shaping} needs --lora"),
            (shaping and self.adapter, f"--model is an adapter, which keeps its own settings; leave out {shaping}"),
            (self.adapter_only and not self.lora, "--adapter-only needs --lora"),
            (
                self.save_float32 and self.lora,
                "--save-float32 is for training all weights; adapters are float32 anyway",
            ),
            (self.fsdp and self.optimizer in ("adamw_8bit", "adafactor"), f"--fsdp cannot shard {self.optimizer}"),
            (not 0 <= (self.lora_dropout or 0) < 1, "--lora-dropout must be from 0 to under 1"),
            (not 0 <= (self.weight_decay or 0) < math.inf, "--weight-decay must be 0 or more"),
            (
                not (0 <= warmup < 1 or (warmup > 0 and warmup % 1 == 0)),
                "--warmup takes whole steps, or a share under 1",
            ),
            (self.steps and self.epochs is not None, "--steps and --epochs both set the length; pass one of them"),
            (self.eval_data and self.held_out is not None, "--eval-data takes the place of --held-out; pass one"),
            (self.held_out is not None and not 0 <= self.held_out < 1, "--held-out must be from 0 to under 1"),
        ):
            if wrong:
                raise ValueError(message)
        for flag, number in (
            ("--epochs", self.epochs),
            ("--learning-rate", self.learning_rate),
            ("--lora-alpha", self.lora_alpha),
        ):
            if number is not None and not 0 < number < math.inf:
                raise ValueError(f"{flag} is {number}; it must be a positive number")

    @property
    def tokenizer_name(self) -> str:
        source = str(self.adapter.path) if self.adapter else self.model
        return self.tokenizer or source or PRESETS[self.preset or ""].tokenizer

    @property
    def adapter_rank(self) -> int | None:
        return (self.lora_rank or LORA_RANK) if self.lora else None

    @property
    def peak_rate(self) -> float:
        default = PRESETS[self.preset].learning_rate if self.preset else LORA_RATE if self.lora else FULL_RATE
        return self.learning_rate or default

    @property
    def held_out_share(self) -> float:
        return 0.0 if self.eval_data else HELD_OUT if self.held_out is None else self.held_out

    def row_length(self, limit: int | None) -> int:
        default = PRESETS[self.preset].tokens if self.preset else FINE_TUNING_TOKENS
        if limit and self.tokens and self.tokens > limit:
            raise ValueError(f"--tokens is {self.tokens}, but the model has {limit} positions; pass {limit} or less")
        return self.tokens or min(default, limit or default)

    def check_ranks(self, ranks: int) -> None:
        if self.fsdp and ranks == 1:
            raise ValueError("--fsdp shards the model over several processes; start them with torchrun")
        if ranks % self.split_rows:
            raise ValueError(
                f"--split-rows {self.split_rows} needs a multiple of so many ranks; start them with torchrun"
            )
        if self.tokens and self.tokens < 2 * self.split_rows:
            raise ValueError(f"--tokens {self.tokens} leaves a rank under 2 of them; lower --split-rows")
        ranks, kind = ranks // self.split_rows, "rank" if self.split_rows == 1 else "group"
        if self.batch and self.batch % (parts := ranks * self.accumulate):
            raise ValueError(
                f"--batch {self.batch} does not divide among {ranks} {kind}{'s' * (ranks > 1)} with "
                f"--accumulate {self.accumulate}; pass a multiple of {parts}"
            )

    def check_warmup(self, steps: int) -> None:
        if self.warmup and self.warmup > steps:
            raise ValueError(
                f"--warmup is {self.warmup:.0f} steps and the run has {steps}, so the learning rate would never reach "
                "its peak; lower --warmup, or train longer"
            )

    def rows_a_step(self, rows: int, ranks: int) -> int:
        default, parts = PRESETS[self.preset].batch if self.preset else FINE_TUNING_BATCH, ranks * self.accumulate
        return self.batch or math.ceil(min(default, rows) / parts) * parts

    def step_count(self, rows: int, batch: int) -> int:
        return self.steps or math.ceil((self.epochs or 1) * rows / batch)
