"""A run's folder: whose it is, and how far the run has come.

`fusewright-run.json` has `format`, `state` (`preparing`, `training` or `finished`), the `settings` that `--resume`
compares, and `facts` such as the result's checksums. The format is 2. Format 1, which has no checksums, opens too, and
moves to format 2 when it resumes. `log.jsonl` has a `log.Entry` for each step, with null for what was not measured.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fusewright.quant.checkpoint.folder import finish_save
from fusewright.quant.checkpoint.layout import CONFIG, RUN_RECORD
from fusewright.runtime.durable import draft_of
from fusewright.train.log import read_log
from fusewright.train.ranks import Ranks
from fusewright.train.records import damaged, read_versioned, write_versioned
from fusewright.train.scratch import holds_tokens, remove_checkpoints, remove_tokens

_LOG, _LOCK = "log.jsonl", ".fusewright-run.lock"
PREPARING, TRAINING, FINISHED = "preparing", "training", "finished"
"""Until two steps have worked or one is saved, a run is preparing, and any command may take its folder."""
SAMPLED = "sampled-weights"
_FINGERPRINTS = {
    "model": "the model's weights (--model) changed",
    SAMPLED: "the model's weights (--model) changed",
    "adapter": "the adapter (--model) changed",
    "data": "the data (--data) or the tokenizer changed",
    "eval-data": "the evaluation data (--eval-data) or the tokenizer changed",
}


def _read_record(path: Path) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The state, the settings and the facts, in today's format."""
    found = read_versioned(path, state=str, settings=dict)
    if found["format"] == 1:  # it knew its model by a sample, and added nothing to it
        found["facts"] = {}
        if sample := found["settings"].pop("model", None):
            found["settings"][SAMPLED] = sample
        # It saved no last step. One that was killed after its model was committed has only this left to do.
        logged = [entry.step for entry in read_log(path.with_name(_LOG))]
        if found["state"] == TRAINING and found["settings"].get("steps") in logged:
            finish_save(path.parent)
            if path.with_name(CONFIG).exists():
                found["state"] = FINISHED
                write_versioned(path, **{name: found[name] for name in ("state", "settings", "facts")})
    if found["state"] not in (PREPARING, TRAINING, FINISHED) or not isinstance(found.get("facts"), dict):
        raise damaged(path, "it does not say how far the run has come")
    return found["state"], {"4bit": False} | found["settings"], found["facts"]


def _difference(name: str, old: Any, new: Any) -> str:
    if name != "config":
        return f"--{name} was {_shown(old)} and is now {_shown(new)}"
    if not (old and new):
        return "the model's config (--model) changed"
    key = min(key for key in old | new if (key in old, repr(old.get(key))) != (key in new, repr(new.get(key))))
    return f"{key} in the model's config (--model) was {_shown(old.get(key))} and is now {_shown(new.get(key))}"


class RunFolder:
    def __init__(self, path: Path, data_cache: Path | None = None) -> None:
        self.path = path
        self.checkpoints, self.tokens = path / "checkpoints", path / "tokens"
        self.log, self.plot = path / _LOG, path / "loss.png"
        self.state = PREPARING
        self.settings: dict[str, Any] = {}
        """What the command chose, and `--resume` compares."""
        self.facts: dict[str, Any] = {}
        """What the run worked out from them."""
        self._keeps_tokens = data_cache is not None and data_cache.resolve() == self.tokens.resolve()
        self._lock = FileLock(path / _LOCK, timeout=0)

    @contextmanager
    def claimed(self, ranks: Ranks, resume: bool) -> Iterator[None]:
        existed = self.path.exists()
        try:
            self.state, self.settings, self.facts = ranks.on_first(lambda: self._claim(resume))
            if not all(ranks.each((self.path / RUN_RECORD).exists)):
                raise ValueError(f"not every rank sees {self.path}; put --out on a file system that all nodes share")
            yield
        finally:
            # Tokens are worth keeping for the corrected command. With none, leave no trace.
            unused = self._lock.is_locked and self._never_began() and self._holds_nothing_of_use()
            if unused:
                remove_tokens(self.tokens)
                self.log.unlink(missing_ok=True)
                (self.path / RUN_RECORD).unlink(missing_ok=True)
            self._lock.release()
            if unused:
                with suppress(OSError):
                    (self.path / _LOCK).unlink(missing_ok=True)
                    if not existed:
                        self.path.rmdir()

    def expect(self, settings: dict[str, Any]) -> None:
        """Takes more of this command's settings, which must be those of the run that it resumes."""
        changed = [name for name, value in settings.items() if self.settings.get(name) != value]
        if changed and self.state != PREPARING:
            # Other settings feed the data's fingerprint, so it is to blame only if they are equal.
            differences = [
                _difference(name, self.settings.get(name), settings[name])
                for name in changed
                if name not in _FINGERPRINTS
            ] or [_FINGERPRINTS[name] for name in changed]
            raise ValueError(
                f"cannot resume {self.path}: {', '.join(differences)}; repeat its command, or choose another --out"
            )
        self.settings |= settings

    def record(self, state: str) -> None:
        settings, facts = ({}, {}) if state == PREPARING else (self.settings, self.facts)
        write_versioned(self.path / RUN_RECORD, state=state, settings=settings, facts=facts)
        self.state = state

    def tidy(self) -> None:
        """Removes what only an unfinished run needs."""
        remove_checkpoints(self.checkpoints)
        if not self._keeps_tokens:
            remove_tokens(self.tokens)

    def _holds_only(self, *names: str) -> bool:
        return all(path.name in names for path in self.path.iterdir())

    def _holds_nothing_of_use(self) -> bool:
        """Data that could not be read leaves only a lock among the tokens, and the digest of a large file."""
        known = self._holds_only(RUN_RECORD, _LOCK, self.log.name, self.tokens.name)
        return known and not holds_tokens(self.tokens) and not self._log_is_foreign()

    def _log_is_foreign(self) -> bool:
        return self.log.exists() and self.log.stat().st_size > 0 and not read_log(self.log)

    def _never_began(self) -> bool:
        with suppress(OSError, ValueError):
            return read_versioned(self.path / RUN_RECORD).get("state") == PREPARING
        return False

    def _claim(self, resume: bool) -> tuple[str, dict[str, Any], dict[str, Any]]:
        record = self.path / RUN_RECORD
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file; --out needs a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        if not self._holds_only(_LOCK, draft_of(record).name) and not record.exists():
            raise FileExistsError(f"{self.path} holds files that are no training run; pass a new or empty --out")
        try:
            self._lock.acquire()
        except Timeout:
            raise FileExistsError(f"another run is using {self.path}; stop it, or choose another --out") from None
        if not record.exists():
            self.record(PREPARING)
        state, settings, facts = _read_record(record)
        # A run that is preparing has drawn no plot.
        if state == PREPARING and (self.plot.exists() or self._log_is_foreign()):
            foreign = self.plot if self.plot.exists() else self.log
            raise FileExistsError(
                f"{foreign} is not this run's, and would be replaced; move it, or choose another --out"
            )
        if state != PREPARING and not resume:
            remedy = "pass --resume to continue it, or " if state == TRAINING else ""
            kind = "an unfinished" if state == TRAINING else "a finished"
            raise FileExistsError(f"{self.path} holds {kind} run; {remedy}choose another --out")
        return state, settings, facts


def _shown(value: object) -> str:
    return "on" if value is True else "off" if value is False else "unset" if value is None else str(value)
