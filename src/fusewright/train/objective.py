"""The loss of a batch of rows, for any causal language model."""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fusewright.data.rows import IGNORE
from fusewright.hf import logits_readers
from fusewright.hf.block.layer import BlockRecipe
from fusewright.hf.callers import GROUP
from fusewright.hf.recipe import patch_of
from fusewright.train.ranks import Ranks
from fusewright.train.rotary import DocumentTables
from fusewright.train.shapes import training_dtype

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PIECES = "piece_lengths"


@dataclass(frozen=True)
class Convention:
    """How a model must be called."""

    documents: Literal["boundaries", "positions"] | None = "boundaries"
    """What tells it where packed documents begin: `cu_seq_lens_q` with the positions, those alone, or nothing does."""
    shifts_labels: bool = True


def shifted(labels: np.ndarray) -> np.ndarray:
    return np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE)


class Objective(nn.Module):
    def __init__(self, model: "PreTrainedModel", device: torch.device, convention: Convention) -> None:
        super().__init__()
        self.model, self.device, self.convention = model, device, convention
        self.dtype = training_dtype(device)
        embedding = model.get_input_embeddings()  # PEFT's wrapper computes its weight, which it cannot in shards
        self.vocabulary = getattr(embedding, "original_module", embedding).weight.shape[0]
        parameters = inspect.signature(model.forward).parameters.values()
        takes_cache = any(p.name == "use_cache" or p.kind is p.VAR_KEYWORD for p in parameters)
        self.options = {"use_cache": False} if takes_cache else {}
        self.balances = bool(getattr(model.config.get_text_config(), "output_router_logits", False))
        """Whether its loss has a term for the experts' balance, over every token that is not masked."""
        recipes = (getattr(patch_of(module), "recipe", None) for module in model.modules())
        self.skips_padding = any(isinstance(recipe, BlockRecipe) for recipe in recipes)
        """Whether its layers leave out what a mask hides. Given a mask, stock layers would mix packed documents."""
        logits_readers.rule_out(model)  # so that a resumed run's first step is like any other
        self.tables = DocumentTables(model)

    @property
    def needs_lengths(self) -> bool:
        """Whether tokens that are neither attended to nor predicted can change the loss."""
        return self.balances or bool(self.tables.thresholds)

    def inputs(
        self,
        ids: np.ndarray,
        positions: np.ndarray,
        labels: np.ndarray | None = None,
        lengths: np.ndarray | None = None,
    ) -> dict[str, Any]:
        """What `outputs` takes, for `[rows, tokens]` arrays that are padded after `lengths`. Nothing here waits."""
        inputs: dict[str, Any] = {"input_ids": self._sent(self._checked(ids))}
        if labels is not None:
            if not self.convention.shifts_labels:
                labels = shifted(labels)
            inputs["labels"] = self._sent(labels)
        if self.convention.documents:
            inputs["position_ids"] = self._sent(positions)
        if self.balances or self.skips_padding:
            real = np.ones(ids.shape) if lengths is None else np.arange(ids.shape[1]) < lengths[:, None]
            inputs["attention_mask"] = self._sent(real.astype(np.int64))
        begins = np.diff(positions, prepend=positions[:, :1]) != 1
        edges = np.append(np.flatnonzero(begins), positions.size).astype(np.int32)
        if self.tables.thresholds:
            inputs[_PIECES] = np.diff(edges).tolist()
        if self.convention.documents == "boundaries":
            inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = self._sent(edges)
            inputs["max_length_q"] = inputs["max_length_k"] = int(np.diff(edges).max())
        return inputs

    def share(
        self, ids: np.ndarray, positions: np.ndarray, labels: np.ndarray, lengths: np.ndarray, ranks: Ranks
    ) -> dict[str, Any]:
        """The same for this rank's tokens of the rows, with `labels` that are shifted already."""
        own = ranks.own_tokens(ids.shape[1])
        arrays = {"input_ids": self._checked(ids), "position_ids": positions, "labels": labels}
        if self.balances:
            arrays["attention_mask"] = (np.arange(ids.shape[1]) < lengths[:, None]).astype(np.int64)
        inputs: dict[str, Any] = {name: self._sent(array[:, own]) for name, array in arrays.items()}
        return inputs | {"shift_labels": inputs["labels"], GROUP: ranks.group}

    def _checked(self, ids: np.ndarray) -> np.ndarray:
        if (highest := ids.max()) >= self.vocabulary:
            raise ValueError(f"the data holds token {highest}, but the model has {self.vocabulary}; use its tokenizer")
        return ids

    def outputs(self, inputs: dict[str, Any]) -> Any:
        inputs = dict(inputs)
        self.tables.lengths = inputs.pop(_PIECES, [])
        # Not Accelerate's autocast, which converts every output to float32.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype is torch.bfloat16):
            return self.model(**inputs, **self.options)

    def forward(self, inputs: dict[str, Any]) -> Tensor:
        """The mean over these rows' labels. Callers weight it, because many models ignore `num_items_in_batch`."""
        return self.outputs(inputs).loss.float()

    def _sent(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)
