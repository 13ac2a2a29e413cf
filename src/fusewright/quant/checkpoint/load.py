"""`load_quantized`."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.ops.int8.scales import NARROW_FLOATS
from fusewright.quant.checkpoint.config import KEYS, Groups
from fusewright.quant.checkpoint.folder import finish_save
from fusewright.quant.checkpoint.layers import LayerReader, Stored
from fusewright.quant.checkpoint.layout import CONFIG, GENERATION_CONFIG, SIDECAR
from fusewright.quant.checkpoint.shards import Tensors, read_json
from fusewright.quant.serving import prepare
from fusewright.runtime.errors import first_line

_CACHE_SCALES = (".k_scale", ".v_scale", ".k_zero_point", ".v_zero_point")


def locate(path: str | os.PathLike[str], weights: bool = True) -> Path:
    """A folder with a config.json. A name that is no path is fetched from the Hugging Face hub, without its code."""
    from huggingface_hub import snapshot_download

    folder = Path(path).expanduser()
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; pass the folder that holds {CONFIG}")
    if not folder.exists():
        patterns = ["*.json", "model*.safetensors", SIDECAR] if weights else [CONFIG]
        try:
            folder = Path(snapshot_download(os.fspath(path), allow_patterns=patterns, ignore_patterns=["*/*"]))
        except Exception as error:  # the hub client has no common base for its failures
            raise FileNotFoundError(f"{path} is no folder, and the hub did not give it: {first_line(error)}") from error
    finish_save(folder)
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(f"{folder} has no {CONFIG}; pass the folder that save_pretrained wrote")
    return folder


def _skeleton(folder: Path, stored: dict[str, Any], dtype: torch.dtype | None) -> Any:
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each architecture checks its config in its own way
        raise ValueError(f"transformers cannot read {folder / CONFIG}: {first_line(error)}") from error
    for key in KEYS:
        config.__dict__.pop(key, None)
    kind = getattr(transformers, str((stored.get("architectures") or [""])[0]), None)
    with torch.device("meta"):
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind._from_config(config, dtype=dtype or config.dtype)  # type: ignore[attr-defined]
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype or config.dtype, trust_remote_code=False
        )


def _float_state(tensors: Tensors, found: dict[str, Stored]) -> dict[str, Tensor]:
    """The remaining tensors. The quantised layers' float weights are stood in for by one number each."""
    for key in tensors.files:
        if tensors.has_8_bits(key) or key.endswith(".weight_scale"):
            raise ValueError(
                f"{tensors.folder} has an unsupported scheme: {key} belongs to no linear layer, or whole set of "
                "experts, that is stored quantised"
            )
    state = {key: tensors.take(key).clone() for key in list(tensors.files) if not key.endswith(_CACHE_SCALES)}
    for path, stored in found.items():
        for key, parameter in stored.module.named_parameters(path):
            state[key] = torch.zeros((), dtype=parameter.dtype, device="cpu").expand(parameter.shape)
    return state


def _float_model(folder: Path, skeleton: Any, state: dict[str, Tensor], options: dict[str, Any]) -> Any:
    from transformers import GenerationConfig

    if skeleton.can_generate() and (folder / GENERATION_CONFIG).is_file():
        options["generation_config"] = GenerationConfig.from_dict(read_json(folder / GENERATION_CONFIG))
    model, notes = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict=state,
        dtype=skeleton.dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        use_kernels=False,
        **options,
    )
    for key in sorted(notes["missing_keys"]):
        raise ValueError(f"the checkpoint in {folder} lacks the tensor {key}")
    for key, shape, wanted in sorted(notes["mismatched_keys"]):
        raise ValueError(f"{folder}: {key} has shape {tuple(shape)}, but {CONFIG} makes it {tuple(wanted)}")
    return model


def load_quantized(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    attn_implementation: str | None = None,
) -> Any:
    """Loads a compressed-tensors checkpoint in W8A8, FP8 or W4A16, ours or another tool's, as a model on our kernels.

    It builds no float weight for a quantised layer, unpickles nothing, and runs no code from the checkpoint. It
    fetches no kernel from the hub.

    Scales must be symmetric. It takes int8 or FP8 weights with a scale for each channel or tensor and activations as in
    `quantize`'s levels, or 4-bit weights alone in groups of a multiple of 8. FP8 activations get a scale for each
    token, whatever the checkpoint says. Anything else, and any truncated or missing file, gets an error that names it.
    A `kv_cache_scheme` is skipped with a warning.

    Args:
        path: a folder, or a model's name on the Hugging Face hub.
        device: by default PyTorch's, which is the CPU unless you have changed it.
        dtype: of the activations and the float parameters. By default the checkpoint's.
        attn_implementation: as in `from_pretrained`.
    """
    if dtype is not None and dtype not in NARROW_FLOATS:
        raise ValueError(f"dtype is {dtype!r}; it must be one of {', '.join(map(str, NARROW_FLOATS))}")
    target = torch.empty(0, device=device).device
    stored = read_json((folder := locate(path, weights=False)) / CONFIG)
    groups = Groups(folder / CONFIG, stored)
    with torch.inference_mode(False), torch.no_grad():
        tensors, skeleton = Tensors(folder := locate(path)), _skeleton(folder, stored, dtype)
        reader = LayerReader(tensors, groups, target)
        found = reader.find(skeleton)
        layers, state = reader.build(found), _float_state(tensors, found)
        if not found:
            raise ValueError(f"{folder} holds no quantised layer; if it came with a file {SIDECAR}, put that back")
        options = {"attn_implementation": attn_implementation} if attn_implementation else {}
        with torch.device("cpu"):
            model = _float_model(folder, skeleton, state, options)
        for name, layer in layers.items():
            model.set_submodule(name, layer)
        model.to(target)
        model.name_or_path = model.config.name_or_path = os.fspath(path)
        foreign = [name for name, s in found.items() if len(s.pieces) == 1 and not isinstance(s.module, nn.Linear)]
        prepare(model, {name: found[name].transposed for name in foreign})
    return model
