"""`verify`: one training step with and without the patch, compared."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf.fused_forward import installed
from fusewright.hf.patch import check_model, patch, unpatch
from fusewright.runtime.device import autocast_dtype

_TOLERANCES = {torch.bfloat16: 0.1, torch.float16: 0.02}
_FULL_PRECISION_TOLERANCE = 1e-3


@dataclass(frozen=True, repr=False)
class Verification:
    stock_loss: float
    patched_loss: float
    gradient_differences: dict[str, float]
    """For each parameter that has a gradient, ‖patched - stock‖ / ‖stock‖. A gradient that is mere rounding noise
    is measured against a hundredth of the typical gradient instead."""
    tolerance: float

    @property
    def loss_difference(self) -> float:
        """Relative to the stock loss, or absolute for a loss under 1."""
        return abs(self.patched_loss - self.stock_loss) / max(abs(self.stock_loss), 1.0)

    @property
    def ok(self) -> bool:
        gradients_agree = all(difference <= self.tolerance for difference in self.gradient_differences.values())
        return gradients_agree and self.loss_difference <= self.tolerance / 10

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        name, worst = max(self.gradient_differences.items(), key=lambda item: (item[1] != item[1], item[1]))
        return (
            f"patched and stock {'agree' if self.ok else 'DIFFER'}\n"
            f"  loss: {self.patched_loss:.6f} against {self.stock_loss:.6f}\n"
            f"  largest of {len(self.gradient_differences)} gradient differences: {worst:.2e} in {name} "
            f"(tolerance {self.tolerance:g})"
        )


@contextmanager
def _patched(model: nn.Module, wanted: bool) -> Iterator[None]:
    """Switches an existing patch off for a while, or applies one for a while to a model without."""
    present = [fused for module in model.modules() if (fused := installed(module))]
    for fused in present:
        fused.recognise_again()
    recipes = [fused.recipe for fused in present]
    try:
        if wanted and not present:
            patch(model)
        for fused in present if not wanted else ():
            fused.recipe = None
        yield
    finally:
        for fused, recipe in zip(present, recipes, strict=True):
            fused.recipe = recipe
        if not present:
            unpatch(model)


def _step(
    model: nn.Module, batch: Mapping[str, Any], trained: dict[str, nn.Parameter]
) -> tuple[float, dict[str, Tensor]]:
    """The loss and the gradients. The model's gradients, buffers and random state are left as they were."""
    device = next(iter(trained.values())).device
    devices = sorted({p.device.index for p in trained.values() if p.device.type == device.type != "cpu"})
    earlier = {name: parameter.grad for name, parameter in trained.items()}
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        for parameter in trained.values():
            parameter.grad = None
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"), torch.enable_grad():
            loss = getattr(model(**batch), "loss", None)
            if loss is None:
                raise ValueError(f"the model returned no loss for a batch with {', '.join(batch)}; add its labels")
            loss.backward()
        return float(loss.detach()), {name: p.grad for name, p in trained.items() if p.grad is not None}
    finally:
        for name, parameter in trained.items():
            parameter.grad = earlier[name]
        with torch.no_grad():
            for buffer, value in buffers:
                buffer.copy_(value)


def _labels(ids: Tensor, mask: Any) -> Tensor:
    """Nothing is predicted for padding, or from it."""
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        return ids
    real = mask != 0
    return ids.masked_fill(~(real & torch.cat([real[..., :1], real[..., :-1]], -1)), -100)


def verify(model: nn.Module, batch: Mapping[str, Any] | Tensor, *, tolerance: float | None = None) -> Verification:
    """Runs one forward and backward pass with the patch and one without, and compares the loss and every gradient.

    The model may be patched or not, and is left as it was. The stock pass needs the stock model's memory.

    Args:
        batch: the model's keyword arguments, or token ids. Without `labels`, the real `input_ids` are used.
        tolerance: for gradients; the loss gets a tenth of it. By default 1e-3, or 0.02 in float16 and 0.1 in
            bfloat16, where the stock model's own rounding is most of the difference.
    """
    check_model(model)
    if isinstance(batch, Tensor):
        batch = {"input_ids": batch}
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch is a {type(batch).__name__}; pass a dict of the model's arguments, or token ids")
    if "labels" not in batch and "input_ids" in batch:
        batch = {**batch, "labels": _labels(batch["input_ids"], batch.get("attention_mask"))}
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not trained:
        raise ValueError("the model has no parameter that requires a gradient; unfreeze at least one")
    if tolerance is None:
        dtypes = {autocast_dtype(parameter) or parameter.dtype for parameter in model.parameters()}
        tolerance = max(_TOLERANCES.get(dtype, _FULL_PRECISION_TOLERANCE) for dtype in dtypes)

    with _patched(model, False):
        stock_loss, stock = _step(model, batch, trained)
    with _patched(model, True):
        patched_loss, patched = _step(model, batch, trained)

    norms = {name: float(grad.float().norm()) for name, grad in stock.items()}
    typical = (sum(norm**2 for norm in norms.values()) / max(len(norms), 1)) ** 0.5
    differences = {}
    for name in trained:
        if name in stock and name in patched:
            distance = float((patched[name].float() - stock[name].float()).norm())
            differences[name] = distance / max(norms[name], typical / 100, 1e-30)
        elif name in stock or name in patched:
            differences[name] = float("inf")
    return Verification(stock_loss, patched_loss, differences, tolerance)
