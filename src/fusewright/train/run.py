"""A run of `fusewright train`, from the flags to the model folder."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fusewright.data.corpus import Corpus, Layout, Use, prepare_corpus
from fusewright.quant.batches import longest_input
from fusewright.runtime.device import device_facts
from fusewright.train.batches import Batches, Plan
from fusewright.train.checkpoint import latest_step, load_checkpoint
from fusewright.train.display import Display
from fusewright.train.evaluate import Evaluation
from fusewright.train.folder import FINISHED, PREPARING, RunFolder
from fusewright.train.log import rewind_log
from fusewright.train.monitor import Monitor
from fusewright.train.objective import Convention, Objective
from fusewright.train.probe import settle_convention
from fusewright.train.ranks import Ranks
from fusewright.train.recipe import Recipe
from fusewright.train.subject import Loader, Subject
from fusewright.train.tokenizer import BYTES, byte_tokenizer, ensure_chat_template
from fusewright.train.trainer import RecipeTrainer, make_optimizer

_FEW_STEPS = 10


class Run:
    def __init__(self, recipe: Recipe, ranks: Ranks, display: Display) -> None:
        recipe.check_ranks(ranks.count)
        self.recipe, self.ranks, self.display = recipe, ranks, display
        self.folder = RunFolder(recipe.out)

    def complete(self, load_tokenizer: Callable[[str], Any], load_model: Loader) -> None:
        recipe, folder, say = self.recipe, self.folder, self.display.say
        with folder.claimed(self.ranks, recipe.resume):
            self._expect_flags()
            if folder.state == FINISHED:
                self._finished_before()
                return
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
            folder.expect({"tokens": layout.tokens, "model": subject.fingerprint})
            say(subject.describe())
            try:
                monitor = self._train(subject, layout)
            except torch.OutOfMemoryError as error:
                remedy = "or lower --tokens" if folder.state == PREPARING else "and pass --resume"
                raise ValueError(
                    f"{self.ranks.device} ran out of memory; raise --accumulate or pass --gradient-checkpointing, "
                    f"which leave the losses as they are, {remedy}"
                ) from error
            subject.write(folder.path)
            if self.ranks.first:
                monitor.draw()
                folder.record(FINISHED)
                folder.tidy()
        if monitor.timed_seconds:
            say(f"Trained at {monitor.timed_tokens / monitor.timed_seconds:,.0f} tokens/s.")
        say(f"Wrote the model, {folder.log.name} and {folder.plot.name} to {folder.path}. Try it:")
        say(f"  fusewright generate {shlex.quote(str(folder.path))} --prompt 'Hello'")

    def _expect_flags(self) -> None:
        recipe = self.recipe
        self.folder.expect(
            {
                "preset": recipe.preset,
                "experts": recipe.experts,
                "lora-rank": recipe.adapter_rank,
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

    def _finished_before(self) -> None:
        if self.ranks.first:
            self.folder.tidy()
        self.display.say(f"{self.folder.path} has finished its {self.folder.settings.get('steps')} steps already.")

    def _corpus(self, path: Path, tokenizer: Any, layout: Layout, only: Use | None) -> Corpus:
        with self.display.tokenising(path.name) as progress:
            corpus = prepare_corpus(path, tokenizer, self.recipe.data_cache or self.folder.tokens, layout, progress)
        for line in corpus.describe(only):
            self.display.say(line)
        return corpus

    def _rows(self, tokenizer: Any, layout: Layout) -> tuple[Any, Plan, Evaluation]:
        recipe = self.recipe
        corpus = self._corpus(recipe.data, tokenizer, layout, "train" if recipe.eval_data else None)
        separate = self._corpus(recipe.eval_data, tokenizer, layout, "held out") if recipe.eval_data else None
        self.folder.expect({"data": corpus.fingerprint, "eval-data": separate and separate.fingerprint})
        batch = recipe.rows_a_step(len(corpus.train), self.ranks.count)
        plan = Plan(recipe.step_count(len(corpus.train), batch), batch, recipe.accumulate, recipe.seed)
        self.folder.expect({"batch": plan.batch, "steps": plan.steps})
        return corpus.train, plan, Evaluation(separate.train if separate else corpus.held_out, plan, bool(separate))

    def _train(self, subject: Subject, layout: Layout) -> Monitor:
        recipe, ranks, folder, say = self.recipe, self.ranks, self.folder, self.display.say
        subject.prepare()
        objective = Objective(subject.model, ranks.device, Convention())
        if recipe.model and (reason := settle_convention(objective)):
            say(f"Documents are not packed for this model, because {reason}. Each gets a row of its own.")
            layout = replace(layout, pack=False)
        rows, plan, evaluation = self._rows(subject.tokenizer, layout)

        where = device_facts(ranks.device).name
        if ranks.count > 1:
            where = f"{ranks.count} ranks of {where} with {'FSDP2' if recipe.fsdp else 'DDP'}"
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
        start = ranks.on_first(lambda: 0 if folder.state == PREPARING else latest_step(folder.checkpoints))
        if start >= plan.steps:
            raise ValueError(f"{folder.checkpoints} holds step {start} of {plan.steps}, so it is another run's")
        if start:
            ranks.each(lambda: load_checkpoint(folder.checkpoints, start, subject.model, optimizer, ranks))
        if recipe.resume:
            say(f"Resuming after step {start}." if start else "There is no checkpoint yet, so this starts from step 0.")
        ranks.on_first(lambda: rewind_log(folder.log, start))
        batches = Batches(rows, objective, plan, ranks, start)
        with self.display.training(start, plan.steps) as show:
            monitor = Monitor(recipe, batches, optimizer, evaluation, folder, show)
            with monitor.saving_on_interrupt():
                RecipeTrainer(recipe, batches, optimizer, monitor).train()
        return monitor

    def farewell(self) -> str:
        """What to say after Ctrl-C."""
        step = latest_step(self.folder.checkpoints)
        saved = f"Step {step} is saved" if step else "No step is saved yet"
        return f"Interrupted. {saved}; to continue, repeat the command with --resume."
