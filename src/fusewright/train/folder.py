"""A run's folder: whose it is, and how far the run has come."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fusewright.quant.checkpoint.shards import read_json
from fusewright.runtime.durable import draft_of, write_file
from fusewright.train.ranks import Ranks

FORMAT = 1
RECORD, _LOCK = "fusewright-run.json", ".fusewright-run.lock"
PREPARING, TRAINING, FINISHED = "preparing", "training", "finished"
"""Until two steps have worked or one is saved, a run is preparing, and any command may take its folder."""
_FINGERPRINTS = {"model": "the model's weights", "data": "the data", "eval-data": "the evaluation data"}


def read_versioned(path: Path) -> dict[str, Any]:
    found = read_json(path)
    if found.get("format") != FORMAT:
        raise ValueError(
            f"{path} has format {found.get('format')}, and this fusewright reads {FORMAT}; use the one that wrote it"
        )
    return found


def write_versioned(path: Path, **fields: Any) -> None:
    text = json.dumps({"format": FORMAT, **fields}, indent=1) + "\n"
    write_file(path, lambda draft: draft.write_text(text, encoding="utf-8"))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.tokens = path / "checkpoints", path / "tokens"
        self.log, self.plot = path / "log.jsonl", path / "loss.png"
        self.state = PREPARING
        self.settings: dict[str, Any] = {}
        self._lock = FileLock(path / _LOCK, timeout=0)

    @contextmanager
    def claimed(self, ranks: Ranks, resume: bool) -> Iterator[None]:
        existed = self.path.exists()
        try:
            self.state, self.settings = ranks.on_first(lambda: self._claim(resume))
            if not all(ranks.each((self.path / RECORD).exists)):
                raise ValueError(f"not every rank sees {self.path}; put --out on a file system that all nodes share")
            yield
        finally:
            # Tokens are worth keeping for the corrected command. With none, leave no trace.
            unused = self._lock.is_locked and self._never_began() and self._holds_nothing_of_use()
            if unused:
                shutil.rmtree(self.tokens, ignore_errors=True)
                self.log.unlink(missing_ok=True)
                (self.path / RECORD).unlink(missing_ok=True)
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
                f"--{name} was {_shown(self.settings.get(name))} and is now {_shown(settings[name])}"
                for name in changed
                if name not in _FINGERPRINTS
            ] or [f"{_FINGERPRINTS[name]} (--{name}) or the tokenizer changed" for name in changed]
            raise ValueError(
                f"cannot resume {self.path}: {', '.join(differences)}; repeat its command, or choose another --out"
            )
        self.settings |= settings

    def record(self, state: str) -> None:
        write_versioned(self.path / RECORD, state=state, settings=self.settings if state != PREPARING else {})
        self.state = state

    def tidy(self) -> None:
        """Removes what only an unfinished run needs."""
        for folder in (self.checkpoints, self.tokens):
            shutil.rmtree(folder, ignore_errors=True)

    def _holds_only(self, *names: str) -> bool:
        return all(path.name in names for path in self.path.iterdir())

    def _holds_nothing_of_use(self) -> bool:
        """Data that could not be read leaves only a lock among the tokens, and the digest of a large file."""
        no_corpus = all(path.suffix in (".lock", ".digest") for path in self.tokens.glob("*"))
        return no_corpus and self._holds_only(RECORD, _LOCK, self.log.name, self.tokens.name)

    def _never_began(self) -> bool:
        with suppress(OSError, ValueError):
            return read_versioned(self.path / RECORD).get("state") == PREPARING
        return False

    def _claim(self, resume: bool) -> tuple[str, dict[str, Any]]:
        record = self.path / RECORD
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
        found = read_versioned(record)
        state, settings = found.get("state"), found.get("settings")
        if state not in (PREPARING, TRAINING, FINISHED) or not isinstance(settings, dict):
            raise ValueError(f"{record} is damaged; restore it, or choose another --out")
        if state != PREPARING and not resume:
            remedy = "pass --resume to continue it, or " if state == TRAINING else ""
            kind = "an unfinished" if state == TRAINING else "a finished"
            raise FileExistsError(f"{self.path} holds {kind} run; {remedy}choose another --out")
        return state, settings


def _shown(value: Any) -> str:
    return "on" if value is True else "off" if value is False else "unset" if value is None else str(value)
