"""`quantize`."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from torch import nn

from fusewright.hf.fused_forward import switched_off
from fusewright.hf.patch import check_model
from fusewright.hf.recipe import FP8, is_plain
from fusewright.nn.int8 import QuantizedLinear
from fusewright.ops.common import check_choice
from fusewright.quant.batches import Batch, without_padding
from fusewright.quant.calibration import calibrate
from fusewright.quant.check import changed_groups
from fusewright.quant.convert import Conversion
from fusewright.quant.folding import Folding
from fusewright.quant.layerwise import Walk
from fusewright.quant.report import QuantizeReport
from fusewright.quant.rounding import Rounder
from fusewright.quant.scheme import LEVELS, NAMES, Level, Name, Scheme
from fusewright.quant.serving import prepare
from fusewright.quant.smoothing import choose_scales
from fusewright.quant.survey import survey
from fusewright.runtime.signals import uninterrupted

Progress = Callable[[str, int, int], object]
_TRACED_TOKENS, _CHECKED_TOKENS = 8, 64


def _check_float_model(model: Any) -> None:
    check_model(model)
    if any(FP8 in module.__dict__ for module in model.modules()):
        raise ValueError("the model is set to train in FP8; call fusewright.patch(model, precision='bf16') first")
    if hasattr(model, "peft_config"):
        raise ValueError("the model has PEFT adapters; merge them first, with merge_and_unload()")
    if "get_input_embeddings" not in dir(type(model)) or not hasattr(model, "config"):
        raise TypeError(f"model is a {type(model).__name__}; pass a transformers model itself, with no wrapper")
    if getattr(model.config, "is_encoder_decoder", False):
        raise ValueError("the model is an encoder-decoder; quantize takes models that run on input_ids alone")
    has_quantized = any(isinstance(module, QuantizedLinear) for module in model.modules())
    if has_quantized or getattr(model.config, "quantization_config", None):
        raise ValueError("the model is quantised already; start from its float checkpoint")
    for path, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{path} is offloaded, or was never loaded; load the whole model onto the CPU or GPUs")
        if not is_plain(parameter):
            raise TypeError(
                f"{path} is a {type(parameter).__name__} of {parameter.dtype}; "
                "quantize takes unsharded float32, bfloat16 or float16 weights"
            )


def _scheme(name: Name, alpha: float | str | None, level: Level | None, per_channel: bool | None) -> Scheme:
    is_share = isinstance(alpha, int | float) and type(alpha) is not bool and 0 <= alpha <= 1
    if not is_share and alpha not in ("auto", None):
        raise ValueError(f"alpha is {alpha!r}; it must be a number from 0 to 1, 'auto', or None for no smoothing")
    check_choice("level", level, tuple(LEVELS))
    check_choice("scheme", name, NAMES)
    if name != "w8a8" and (level is not None or per_channel is not None):
        raise ValueError(f"level and per_channel are options of the scheme 'w8a8'; leave them out for {name!r}")
    return Scheme(level is None if per_channel is None else bool(per_channel), LEVELS[level], name)


def _ignored(model: nn.Module, ignore: Iterable[str] | str) -> Callable[[str], bool]:
    """A pattern names whole parts of a path: "mlp" and "layers.0" match "model.layers.0.mlp.up_proj"."""

    def matches(path: str, pattern: str) -> bool:
        return fnmatchcase(f".{path}.", f"*.{pattern}.*")

    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    for pattern in patterns:
        if isinstance(pattern, re.Pattern) or not any(matches(path, pattern) for path, _ in model.named_modules()):
            raise ValueError(f"ignore holds {pattern!r}, which matches no module; print(model) shows their names")
    return lambda path: any(matches(path, pattern) for pattern in patterns)


@contextmanager
def _as_stock(model: nn.Module) -> Iterator[None]:
    """For now, the model evaluates with its own code. New tensors are ordinary ones, whatever mode the caller is in."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        stack.enter_context(switched_off(model))
        for kind in {parameter.device.type for parameter in model.parameters()}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        with torch.inference_mode(False), torch.no_grad():
            yield


def _counter(progress: Progress | None, stage: str, total: int) -> Callable[[int], None]:
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress and total:
            progress(stage, done, total)

    advance(0)
    return advance


def _bytes(model: nn.Module, paths: Iterable[str]) -> int:
    return sum(parameter.nbytes for path in paths for parameter in model.get_submodule(path).parameters())


def quantize(
    model: nn.Module,
    batches: Iterable[Batch] | Batch,
    *,
    scheme: Name = "w8a8",
    compensate: bool | None = None,
    alpha: float | Literal["auto"] | None = "auto",
    level: Level | None = None,
    per_channel: bool | None = None,
    ignore: Iterable[str] | str = (),
    progress: Progress | None = None,
) -> QuantizeReport:
    """Converts a transformers model to 8-bit or 4-bit weights, in place, for inference.

    It works on whichever devices the model is, a layer at a time, so memory stays near one copy. If it raises, the
    model is unchanged. A Ctrl-C during the last step, the conversion, takes effect after it.

    These stay float: embeddings, the output head, routers, layers that text does not reach, layers with hooks, layers
    whose weight other code reads, and experts that are not plain SwiGLU or GeGLU. The report gives the reasons.

    The model ends in evaluation mode, patched, and without a gradient. `copy.deepcopy`, `.to()`, hooks and
    `torch.compile` work. A pickled or unpatched one is right, but lacks the fused steps. It refers to itself, so
    `gc.collect()` frees it after `del`. On a CPU, "fp8" and "w4a16" are slower than floats.

    Args:
        batches: `[sequences, tokens]` ids of typical text, or a tokenizer's results. Padding is left out: by the
            `attention_mask`, or else by `config.pad_token_id` at either end.
        scheme: "w8a8" has int8 weights and activations, and "fp8" has both in FP8. "w4a16" has 4-bit weights in groups
            of 128, or of 64 or 32 where that does not divide a layer's input. Our native kernels take only 128.
        compensate: later columns make up for each one's rounding, as in GPTQ. It takes several times as long, and is
            the default for 4 bits only: with 8, it gained nothing on SmolLM2.
        alpha: from 0 to 1, how much of the activations' range moves into the weights. "auto" searches it for each
            group of layers, and also tries fitting each channel's scale. For that it holds 256 input rows of every
            layer in CPU memory. None does not smooth.
        level: for "w8a8", activations get a scale for each token ("O1"), each call ("O2"), or a calibrated one ("O3").
            The default is O1's activations with a scale for each output channel of the weights. Keep it unless a server
            needs another: the levels lost far more on the small models measured. Under "O2", a token's result depends
            on its batch.
        per_channel: whether weights have those scales. With a `level` they have one in all, unless this is True.
        ignore: modules to keep float, such as "down_proj", "layers.0" or "layers.*.mlp".
        progress: called with the stage's name, the steps done, and their total.
    """
    _check_float_model(model)
    plan, is_ignored = _scheme(scheme, alpha, level, per_channel), _ignored(model, ignore)
    sequences = without_padding(model, batches)
    longest = max(sequences, key=lambda ids: ids.shape[1])[:1]
    with _as_stock(model):
        layers, floats, groups, unsmoothed = survey(model, longest[:, :_TRACED_TOKENS], is_ignored, plan.takes)
        if not layers:
            causes = "; ".join(f"{path}: {cause}" for path, cause in list(floats.items())[:3])
            raise ValueError(f"the model has no linear layer that can be quantised ({causes or 'none was found'})")
        advance = _counter(progress, "Calibrating", sum(map(len, sequences)))
        static = plan.activations == "static"
        observed = calibrate(model, layers, sequences, sample=alpha == "auto", static=static, advance=advance)
        advance = _counter(progress, "Smoothing", 0 if alpha is None else len(groups))
        choices = {} if alpha is None else choose_scales(groups, observed, plan, alpha, advance)
        unsmoothed |= {group.path: "the search found it best as it is" for group, c in choices.items() if c is None}
        chosen = {group: choice for group, choice in choices.items() if choice}
        advance = _counter(progress, "Checking", 1)
        changed = changed_groups(model, longest[:, :_CHECKED_TOKENS], {g: c.scales for g, c in chosen.items()})
        chosen = {group: choice for group, choice in chosen.items() if group not in changed}
        conversion = Conversion(observed, folding := Folding({g: c.scales for g, c in chosen.items()}), plan)
        advance(1)
        paths = tuple(layer.path for layer in layers)
        if scheme == "w4a16" if compensate is None else compensate:
            walk = Walk(model, paths, longest[:, :_TRACED_TOKENS])
            advance = _counter(progress, "Rounding", len(walk.layers))
            rounder = Rounder(folding, plan, observed, conversion.weight_scales)
            conversion.rounded = rounder.run(walk, sequences, advance)
    float_bytes = _bytes(model, paths)
    with uninterrupted(), torch.inference_mode(False), torch.no_grad():
        conversion.apply(model)
        foreign = [layer for layer in layers if not (layer.gating or isinstance(layer.module, nn.Linear))]
        fused = prepare(model, {layer.path: layer.transposed for layer in foreign})
    return QuantizeReport(
        scheme=str(plan),
        kind=plan.kind,
        quantized=paths,
        kept_float=floats,
        smoothed={group.path: choice.alpha for group, choice in chosen.items()},
        unsmoothed=unsmoothed,
        rolled_back={group.path: f"it moved the float output by {by:.1%}" for group, by in changed.items()},
        fused=fused,
        float_bytes=float_bytes,
        int8_bytes=_bytes(model, paths),
    )
