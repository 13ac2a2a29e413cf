"""Checkpoints of weights and the optimizer's state, in safetensors and JSON. Trainer's own are pickles, and not atomic.

A checkpoint has `checkpoint.json`, with `format`, `step`, the number of `shards` and their `checksums`, and a
`rank-R.safetensors` for each shard. Those hold `model/NAME` for each trained weight and saved buffer, and the
optimizer's state as `KIND/NAME`: for AdamW, `exp_avg`, `exp_avg_sq` and `step`. A Python number is an int64 or a
float64. A tensor is its parts joined along the first dimension, so any number of ranks can load it. The step fixes the
rows, the learning rate and the random state. The old checkpoint goes only when the new one is complete.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fusewright.quant.checkpoint.manifest import digest
from fusewright.quant.checkpoint.shards import open_file
from fusewright.runtime.durable import draft_of, flush, publish
from fusewright.train.ranks import Ranks
from fusewright.train.records import damaged, read_versioned, verify, write_versioned
from fusewright.train.scratch import CHECKPOINT_RECORD, latest_step, remove_checkpoints

_MOMENTS = ("exp_avg", "exp_avg_sq")
_NUMBERS = {int: torch.int64, float: torch.float64}


def _shard_name(rank: int) -> str:
    return f"rank-{rank}.safetensors"


def local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def trained_tensors(model: nn.Module) -> dict[str, Tensor]:
    """All that training can change, with tied weights once."""
    saved = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad} | buffers


def _stored(state: Tensor | float) -> Tensor:
    """A number has a dtype that no optimizer's tensors have. Small tensors are copied, since some share tables."""
    if not isinstance(state, Tensor):
        return torch.tensor(state, dtype=_NUMBERS[type(state)])
    return state.clone() if state.dim() == 1 else state


def save_checkpoint(folder: Path, step: int, model: nn.Module, optimizer: Optimizer | None, ranks: Ranks) -> None:
    """Without an `optimizer`, only the weights."""
    target, tensors, state = folder / f"step-{step}", {}, optimizer.state if optimizer else {}
    for name, tensor in trained_tensors(model).items():
        tensors[f"model/{name}"] = tensor
        tensors |= {f"{kind}/{name}": _stored(value) for kind, value in state.get(tensor, {}).items()}
    mine = {
        key: local(value).contiguous() for key, value in tensors.items() if ranks.first or isinstance(value, DTensor)
    }

    def begin() -> None:
        remove_checkpoints(folder, keep=latest_step(folder))
        draft_of(target).mkdir(parents=True)

    def write() -> str | None:
        path = draft_of(target) / _shard_name(ranks.index)
        if mine:
            try:
                save_file(mine, path)
            except SafetensorError as error:
                raise OSError(f"cannot write {path}: {error}; make room, then pass --resume") from error
            flush(path)
        return digest(path) if mine else None

    def commit() -> None:
        draft = draft_of(target)
        write_versioned(draft / CHECKPOINT_RECORD, step=step, shards=len(checksums), checksums=checksums)
        if target.exists():  # a folder of the user's, whose files stay
            for name in (*map(_shard_name, range(len(checksums))), CHECKPOINT_RECORD):
                os.replace(draft / name, target / name)
            flush(target)
        else:
            publish(target)
        flush(folder.parent)
        remove_checkpoints(folder, keep=step)

    ranks.on_first(begin)
    checksums = [found for found in ranks.each(write) if found]
    ranks.on_first(commit)


class _Reader:
    """The checkpoint of one step. The ranks check its files between them."""

    def __init__(self, folder: Path, step: int, ranks: Ranks, stack: ExitStack) -> None:
        self.source, self.ranks = folder / f"step-{step}", ranks
        record = read_versioned(path := self.source / CHECKPOINT_RECORD, step=int, shards=int)
        if record["step"] != step:
            raise damaged(path, f"it is of step {record['step']}")
        if record["format"] > 1:  # the first has no checksums
            if not isinstance(checksums := record.get("checksums"), list) or len(checksums) != record["shards"]:
                raise damaged(path, "it lacks a checksum for each shard")
            for rank in range(ranks.index, len(checksums), ranks.count):
                verify(self.source / _shard_name(rank), str(checksums[rank]))
        self.holders: dict[str, list[safe_open]] = {}
        """The files that hold each key."""
        for rank in range(record["shards"]):
            file = stack.enter_context(open_file(self.source / _shard_name(rank)))
            for key in file.keys():
                self.holders.setdefault(key, []).append(file)

    def fill(self, target: Tensor, key: str) -> Tensor:
        """Reads only the rows that this rank holds."""
        parts = [file.get_slice(key) for file in self.holders.get(key, [])]
        shapes = [part.get_shape() for part in parts]
        whole = [sum(shape[0] for shape in shapes), *shapes[0][1:]] if shapes[1:] else next(iter(shapes), None)
        if whole != list(target.shape):
            found = f"has {key} in shape {whole}, not {list(target.shape)}" if parts else f"lacks {key}"
            raise ValueError(f"{self.source} {found}, so it is damaged or another model's; choose another --out")
        mine = local(target)
        if not target.dim():
            mine.copy_(self.holders[key][0].get_tensor(key))
            return target
        # `offset` is where this rank's rows begin, counted from the part in hand.
        offset = self.ranks.own_rows(len(target)).start if isinstance(target, DTensor) else 0
        for part, (length, *_) in zip(parts, shapes, strict=True):
            low, high = max(offset, 0), min(offset + len(mine), length)
            if low < high:
                mine[low - offset : high - offset].copy_(part[low:high])
            offset -= length
        return target

    def unsharded(self, key: str) -> Tensor | float:
        """Undoes `_stored`, for state that the first rank wrote whole."""
        value = self.holders[key][0].get_tensor(key)
        return value.item() if value.dtype in _NUMBERS.values() else value.to(self.ranks.device, copy=True)


def last_weights(folder: Path, model: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Each trained tensor of a model that is not sharded, with its value in the latest checkpoint, one at a time."""
    with ExitStack() as stack:
        reader = _Reader(folder, latest_step(folder), Ranks(torch.device("cpu")), stack)
        for name, tensor in trained_tensors(model).items():
            yield tensor, reader.fill(torch.empty(tensor.shape, dtype=tensor.dtype), f"model/{name}")


@torch.no_grad()
def load_checkpoint(folder: Path, step: int, model: nn.Module, optimizer: Optimizer, ranks: Ranks) -> None:
    moments = _MOMENTS if type(optimizer) is torch.optim.AdamW else ()  # no other state is ever sharded
    with ExitStack() as stack:
        reader = _Reader(folder, step, ranks, stack)
        kinds = {key.partition("/")[0] for key in reader.holders} - {"model"}
        for name, tensor in trained_tensors(model).items():
            reader.fill(tensor, f"model/{name}")
            # A parameter that has had no gradient has no state.
            if stored := {kind for kind in kinds if f"{kind}/{name}" in reader.holders}:
                state = {kind: reader.unsharded(f"{kind}/{name}") for kind in stored.difference(moments)}
                state |= {kind: reader.fill(torch.zeros_like(tensor), f"{kind}/{name}") for kind in moments}
                optimizer.state[tensor] = state
