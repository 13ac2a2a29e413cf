"""`verify`: one training step with and without the patch, compared."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fusewright.hf import probe
from fusewright.hf.fused_forward import patches_in, switched_off
from fusewright.hf.heads import find_heads
from fusewright.hf.patch import check_model, patch, unpatch
from fusewright.hf.precision import has_rounded
from fusewright.runtime.device import autocast_dtype

_TOLERANCES = {torch.bfloat16: 0.1, torch.float16: 0.02}
_FULL_PRECISION_TOLERANCE, _FP8_TOLERANCE = 1e-3, 0.5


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
        """Whether every gradient is within `tolerance`, and the loss within a tenth of it."""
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
def _patched(model: nn.Module) -> Iterator[None]:
    """A model without a patch gets one for now."""
    with ExitStack() as undo:
        if not patches_in(model):
            undo.callback(unpatch, model)
            patch(model)
        yield


@contextmanager
def _without_adapter_dropout(model: nn.Module) -> Iterator[None]:
    """The fused products draw other masks than PyTorch does."""
    with ExitStack() as undo:
        for path, module in model.named_modules():
            if ".lora_dropout." in f".{path}" and module.training:
                undo.callback(module.train)
                module.eval()
        yield


@contextmanager
def _tolerances(model: nn.Module) -> Iterator[set[float]]:
    """One for each dtype that products run in. The weights do not tell all: a 4-bit layer has a dtype of its own for
    them, and autocast may begin inside the model, as Accelerate arranges."""
    found = {_FULL_PRECISION_TOLERANCE}

    def see(module: nn.Module, *call: Any) -> None:
        for weight in module.parameters(recurse=False):
            dtypes = weight.dtype, autocast_dtype(weight), getattr(module, "compute_dtype", None)
            found.update(_TOLERANCES[dtype] for dtype in dtypes if dtype in _TOLERANCES)
            if weight.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
                found.add(_TOLERANCES[torch.float16])  # it has as many digits

    with ExitStack() as hooks:
        for module in model.modules():
            if module._parameters:
                see(module)
                hooks.enter_context(module.register_forward_hook(see))
        yield found


def _objective(outputs: Any, mask: Any) -> Tensor:
    """The model's loss or, without one, the mean squared distance of its outputs from fixed random targets."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
    if loss is not None:
        return loss.mean()
    generator, distances = torch.Generator().manual_seed(0), []
    for y in tree_leaves(outputs):
        if isinstance(y, Tensor) and y.is_floating_point() and y.requires_grad and y.numel():
            if isinstance(mask, Tensor) and mask.dim() == 2 and y.shape[:2] == mask.shape:
                y = y[mask.to(y.device) != 0]
            targets = torch.randn(y.shape, generator=generator, device="cpu").to(y.device)
            distances.append((y.float().nan_to_num(torch.nan, 0, 0) - targets).square().mean().cpu())
    if not distances:
        raise ValueError(f"the model returned a {type(outputs).__name__} with no loss, and no tensor with a gradient")
    return torch.stack(distances).mean()


def _step(
    model: nn.Module, loss_of: Callable[[], Tensor], trained: dict[str, nn.Parameter]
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
            (loss := loss_of()).backward()
        return float(loss.detach()), {name: p.grad for name, p in trained.items() if p.grad is not None}
    finally:
        for name, parameter in trained.items():
            parameter.grad = earlier[name]
        with torch.no_grad():
            for buffer, value in buffers:
                buffer.copy_(value)


def _predicts_tokens(model: nn.Module) -> bool:
    if any(hasattr(type(module), "get_output_embeddings") for module in model.modules()):
        return bool(find_heads(model))
    return "labels" in probe.parameter_names(model.forward)[0] or probe.takes_keywords(model.forward)


def _labels(ids: Tensor, mask: Any) -> Tensor:
    """Nothing is predicted for padding, or from it."""
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        return ids
    real = mask != 0
    return ids.masked_fill(~(real & torch.cat([real[..., :1], real[..., :-1]], -1)), -100)


def verify(model: nn.Module, batch: Mapping[str, Any] | Tensor, *, tolerance: float | None = None) -> Verification:
    """Runs one forward and backward pass with the patch and one without, and compares the loss and every gradient.

    Both start from the same random state, with LoRA's dropout off. A model that reseeds itself, as Reformer does, needs
    `model.eval()`. The stock pass needs the stock model's memory, so use a small batch, and verify before sharding.

    The model may be patched or not, and is left as it was. The frequencies of `rope_type="dynamic"` are the exception:
    they follow the batch's length, as in any call.

    Args:
        batch: the model's keyword arguments, token ids, or its one floating-point input. A language model without
            `labels` gets the real `input_ids`. If no loss comes back, the outputs are scored against random targets.
        tolerance: for gradients; the loss gets a tenth of it. By default 1e-3, or 0.02 where products run in float16
            or TF32 and 0.1 in bfloat16, since the stock model's own rounding is then most of the difference. If any
            runs in FP8, it is 0.5.
    """
    check_model(model)
    args: tuple[Tensor, ...] = ()
    if isinstance(batch, Tensor):
        args, batch = ((batch,), {}) if batch.is_floating_point() else ((), {"input_ids": batch})
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch is a {type(batch).__name__}; pass a dict of the model's arguments, or token ids")
    if "labels" not in batch and "input_ids" in batch and _predicts_tokens(model):
        batch = {**batch, "labels": _labels(batch["input_ids"], batch.get("attention_mask"))}
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not trained:
        raise ValueError("the model has no parameter that requires a gradient; unfreeze at least one")

    def loss_of() -> Tensor:
        return _objective(model(*args, **batch), batch.get("attention_mask"))

    with _without_adapter_dropout(model):
        with switched_off(model), _tolerances(model) as tolerances:
            stock_loss, stock = _step(model, loss_of, trained)
        with _patched(model):
            patched_loss, patched = _step(model, loss_of, trained)
            tolerances |= {_FP8_TOLERANCE} if has_rounded(model) else set()

    norms = {name: float(grad.float().norm()) for name, grad in stock.items()}
    typical = (sum(norm**2 for norm in norms.values()) / max(len(norms), 1)) ** 0.5
    differences = {}
    for name in trained:
        if name in stock and name in patched:
            distance = float((patched[name].float() - stock[name].float()).norm())
            differences[name] = distance / max(norms[name], typical / 100, 1e-30)
        elif name in stock or name in patched:
            differences[name] = float("inf")
    return Verification(stock_loss, patched_loss, differences, max(tolerances) if tolerance is None else tolerance)
