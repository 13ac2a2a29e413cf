"""A run of `fusewright train`, from the flags to the model folder."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from fusewright.data.corpus import Corpus, Layout, fingerprints, prepare_corpus
from fusewright.hf.precision import has_rounded
from fusewright.quant.batches import longest_input
from fusewright.runtime.device import device_facts
from fusewright.runtime.errors import first_line
from fusewright.train.batches import Batches, Plan
from fusewright.train.checkpoint import load_checkpoint
from fusewright.train.display import Display
from fusewright.train.evaluate import Evaluation
from fusewright.train.folder import FINISHED, PREPARING, SAMPLED, TRAINING, RunFolder
from fusewright.train.identity import identity, sampled_weights
from fusewright.train.log import read_log, rewind_log, rising_loss_notice
from fusewright.train.monitor import Monitor
from fusewright.train.objective import Convention, Objective
from fusewright.train.probe import check_splitting, settle_convention
from fusewright.train.ranks import Ranks
from fusewright.train.recipe import Recipe
from fusewright.train.result import Result, check_result
from fusewright.train.room import check_room
from fusewright.train.scratch import latest_step
from fusewright.train.subject import Loader, Subject
from fusewright.train.tokenizer import BYTES, byte_tokenizer, ensure_chat_template
from fusewright.train.trainer import RecipeTrainer, make_optimizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_FEW_STEPS = 10
_ADDED_SETTINGS = "lora_alpha", "lora_dropout", "lora_targets", "warmup", "weight_decay"
_IN_FP8 = "The layers' large products run in FP8."
_EMULATED = "FP8's rounding is emulated, which shows its effect on the loss, and is slower."
_NOT_IN_FP8 = "No product ran in FP8: the model is too narrow to gain by it, or a pass has too few tokens."


class Run:
    def __init__(self, recipe: Recipe, ranks: Ranks, display: Display) -> None:
        recipe.check_ranks(ranks.count)
        self.recipe, self.ranks, self.display = recipe, ranks.splitting_rows(recipe.split_rows), display
        self.folder = RunFolder(recipe.out, recipe.data_cache)

    def complete(self, load_tokenizer: Callable[[str], "PreTrainedTokenizerBase"], load_model: Loader) -> None:
        recipe, folder, say = self.recipe, self.folder, self.display.say
        with folder.claimed(self.ranks, recipe.resume):
            self._expect_flags()
            self._check_warmup(recipe.steps)
            name = recipe.tokenizer_name
            tokenizer = byte_tokenizer() if name == BYTES else load_tokenizer(name)
            if recipe.sft and ensure_chat_template(tokenizer):
                say("The tokenizer has no chat template, so it gets a plain one, which is saved with the model.")
            subject = Subject(recipe, tokenizer, load_model, self.ranks)
            layout = Layout(
                tokens=recipe.row_length(longest_input(subject.model)),
                sft=recipe.sft,
                column=recipe.column,
                held_out=recipe.held_out_share,
            )
            self._expect_model(subject)
            folder.expect({"tokens": layout.tokens})
            if folder.state == FINISHED:
                self._finished_before(tokenizer, layout)
                return
            try:
                monitor, result = self._train(subject, layout)
            except torch.OutOfMemoryError as error:
                remedy = "or lower --tokens" if folder.state == PREPARING else "and pass --resume"
                raise ValueError(
                    f"{self.ranks.device} ran out of memory; raise --accumulate or pass --gradient-checkpointing, "
                    f"which leave the losses as they are, {remedy}"
                ) from error
            self.ranks.on_first(lambda: self._finish(monitor, result))
        if monitor.timed_seconds:
            say(f"Trained at {monitor.timed_tokens / monitor.timed_seconds:,.0f} tokens/s.")
        if text := rising_loss_notice(read_log(folder.log)):
            say(text)
        written = "adapter" if recipe.adapter_only else "model"
        say(f"Wrote the {written}, {folder.log.name} and {folder.plot.name} to {folder.path}. Try it:")
        say(f"  fusewright generate {shlex.quote(str(folder.path))} --prompt 'Hello'")

    def _expect_flags(self) -> None:
        recipe = self.recipe
        self.folder.expect(
            {
                "preset": recipe.preset,
                "experts": recipe.experts,
                "lora-rank": recipe.adapter_rank,
                "4bit": recipe.four_bit,
                # A run that predates these has none, which stands for their defaults.
                **{name.replace("_", "-"): getattr(recipe, name) for name in _ADDED_SETTINGS},
                "adapter-only": recipe.adapter_only or None,
                "optimizer": None if recipe.optimizer == "adamw" else recipe.optimizer,
                "adapter": recipe.adapter and recipe.adapter.identity(),
                "sft": recipe.sft,
                "column": recipe.column,
                "held-out": recipe.held_out_share,
                "learning-rate": recipe.peak_rate,
                "seed": recipe.seed,
                "epochs": recipe.epochs,
                # Their defaults depend on the model and the data, and are compared when those are known.
                **{name: value for name in ("steps", "batch", "tokens") if (value := getattr(recipe, name))},
            }
        )

    def _check_warmup(self, steps: int | None) -> None:
        """Not of a run that has begun, which can resume only with the warm-up that it has."""
        if steps and self.folder.state == PREPARING:
            self.recipe.check_warmup(steps)

    def _expect_model(self, subject: Subject) -> None:
        folder, name = self.folder, self.recipe.model
        if not name:
            return
        found = self.ranks.on_first(lambda: identity(name))
        if SAMPLED in folder.settings:
            folder.expect({SAMPLED: sampled_weights(subject.build() if self.recipe.fsdp else subject.model)})
            del folder.settings[SAMPLED]
            folder.settings |= found
        folder.expect(found)

    def _expect_plan(self, rows: int) -> Plan:
        recipe = self.recipe
        batch = recipe.rows_a_step(rows, self.ranks.teams)
        plan = Plan(recipe.step_count(rows, batch), batch, recipe.accumulate, recipe.seed)
        self.folder.expect({"batch": plan.batch, "steps": plan.steps})
        self._check_warmup(plan.steps)
        self.folder.facts["rows"] = rows
        return plan

    @property
    def _sources(self) -> dict[str, Path | None]:
        """By the setting that holds each one's fingerprint."""
        return {"data": self.recipe.data, "eval-data": self.recipe.eval_data}

    def _finished_before(self, tokenizer: "PreTrainedTokenizerBase", layout: Layout) -> None:
        folder = self.folder

        def check() -> None:
            for name, path in self._sources.items():
                # Whether the rows were packed followed from the model, which is the same.
                layouts = (replace(layout, pack=pack) for pack in (True, False))
                if not path or not any(
                    folder.settings.get(name) in fingerprints(path, tokenizer, way) for way in layouts
                ):
                    folder.expect({name: path and "other"})
            if rows := folder.facts.get("rows"):
                self._expect_plan(rows)
            check_result(folder.path, folder.facts.get("files", {}), self.recipe)
            folder.tidy()

        self.ranks.on_first(check)
        self.display.say(f"{folder.path} has finished its {folder.settings.get('steps')} steps already.")

    def _corpora(self, tokenizer: "PreTrainedTokenizerBase", layout: Layout) -> list[Corpus]:
        """The data, then any evaluation data."""
        corpora, store = [], self.recipe.data_cache or self.folder.tokens
        for name, path in self._sources.items():
            if path:
                with self.display.tokenising(path.name) as progress:
                    corpora.append(
                        prepare_corpus(path, tokenizer, store, layout, progress, self.folder.settings.get(name))
                    )
        return corpora

    def _rows(self, tokenizer: "PreTrainedTokenizerBase", layout: Layout) -> tuple[Corpus, Plan, Evaluation]:
        corpus, *others = self._corpora(tokenizer, layout)
        separate = others[0] if others else None
        for line in corpus.describe("train") + separate.describe("held out") if separate else corpus.describe():
            self.display.say(line)
        for line in corpus.preview():
            self.display.say(line)
        self.folder.expect({"data": corpus.fingerprint, "eval-data": separate and separate.fingerprint})
        plan = self._expect_plan(len(corpus.train))
        return corpus, plan, Evaluation(separate.train if separate else corpus.held_out, plan, bool(separate))

    def _train(self, subject: Subject, layout: Layout) -> tuple[Monitor, Result]:
        recipe, ranks, folder, say = self.recipe, self.ranks, self.folder, self.display.say
        if folder.state == PREPARING:
            folder.facts["additions"] = subject.plan_additions(lambda: self._corpora(subject.tokenizer, layout))
        subject.prepare(folder.facts.get("additions", {}))
        for line in subject.describe():
            say(line)
        objective = Objective(subject.model, ranks.device, Convention())
        if recipe.model and (reason := settle_convention(objective)):
            say(f"Documents are not packed for this model, because {reason}. Each gets a row of its own.")
            layout = replace(layout, pack=False)
        if ranks.group is not None:
            check_splitting(objective, ranks)
        corpus, plan, evaluation = self._rows(subject.tokenizer, layout)
        rows, result = corpus.train, Result(subject, corpus.stop_tokens)

        where = device_facts(ranks.device).name
        if ranks.count > 1:
            where = f"{ranks.count} ranks of {where} with {'FSDP2' if recipe.fsdp else 'DDP'}"
            where += f", each row over {ranks.parts}" * (ranks.parts > 1)
        epochs = f"{plan.steps * plan.batch / len(rows):.3g}"
        say(
            f"{plan.steps:,} step{'s' * (plan.steps > 1)} of {plan.batch}x{layout.tokens} tokens "
            f"({epochs} epoch{'s' * (epochs != '1')}) at a learning rate of {recipe.peak_rate:g}, on {where}, "
            f"in {str(objective.dtype).removeprefix('torch.')}"
        )
        if plan.steps < _FEW_STEPS and not (recipe.steps or recipe.epochs):
            say("One epoch of so little data will teach the model little; pass --steps or --epochs to train longer.")
        if not evaluation.chosen:
            say("Nothing is held out, so there is no evaluation; pass --eval-data for one.")
        elif len(evaluation.chosen) < len(evaluation.rows):
            say(f"Evaluating on {len(evaluation.chosen):,} of the {len(evaluation.rows):,} held-out rows.")

        optimizer = make_optimizer(subject.model, recipe)
        if recipe.precision == "fp8":
            self._say_whether_fp8_ran(subject.model, optimizer)
        start = ranks.on_first(lambda: 0 if folder.state == PREPARING else latest_step(folder.checkpoints))
        if start > plan.steps:
            raise ValueError(f"{folder.checkpoints} holds step {start} of {plan.steps}, so it is another run's")
        if start:
            ranks.each(lambda: load_checkpoint(folder.checkpoints, start, subject.model, optimizer, ranks))
        saves_on_the_way = start + (recipe.save_every or plan.steps) < plan.steps
        ranks.on_first(lambda: check_room(folder.path, subject.model, subject.result_bytes(), saves_on_the_way))
        ranks.on_first(lambda: result.rehearse(folder.path))
        if folder.state == TRAINING:
            ranks.on_first(lambda: folder.record(TRAINING))  # in today's format
        if recipe.resume:
            say(f"Resuming after step {start}." if start else "There is no checkpoint yet, so this starts from step 0.")
        ranks.on_first(lambda: rewind_log(folder.log, start))
        batches = Batches(rows, objective, plan, ranks, start)
        with self.display.training(start, plan.steps) as show:
            monitor = Monitor(recipe, batches, optimizer, evaluation, folder, show)
            if start < plan.steps:
                with monitor.saving_on_interrupt():
                    RecipeTrainer(recipe, batches, optimizer, monitor).train()
        return monitor, result

    def _say_whether_fp8_ran(self, model: "PreTrainedModel", optimizer: torch.optim.Optimizer) -> None:
        @cache  # so that it speaks once
        def say() -> None:
            rounded = _EMULATED if self.ranks.device.type == "cpu" else _IN_FP8
            self.display.say(rounded if has_rounded(model) else _NOT_IN_FP8)

        optimizer.register_step_pre_hook(lambda *_: say())

    def _finish(self, monitor: Monitor, result: Result) -> None:
        """The last step's checkpoint goes only once the result is whole."""
        folder = self.folder
        try:
            folder.facts["files"] = result.write(folder.path, folder.checkpoints)
            monitor.draw()
            folder.record(FINISHED)
        except Exception as error:  # safetensors, transformers and PEFT have no common base for their failures
            raise OSError(
                f"cannot write the result to {folder.path}: {first_line(error)}. The weights of the last step are "
                "saved; mend that, then repeat the command with --resume, which trains nothing again"
            ) from error
        folder.tidy()

    def interruption_notice(self) -> str:
        """What to say after Ctrl-C or SIGTERM."""
        step = latest_step(self.folder.checkpoints)
        saved = f"Step {step} is saved" if step else "No step is saved yet"
        return f"Interrupted. {saved}; to continue, repeat the command with --resume."
