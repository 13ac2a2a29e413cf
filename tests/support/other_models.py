"""Toy vision, speech and encoder models, each with a batch: `MODELS[name](device, padding)`."""

import torch
import transformers

from tests.support.models import perturbed

_ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = {**_ENCODER, "hidden_size": 64, "vocab_size": 256, "num_key_value_heads": 2, "pad_token_id": 0}
_DECODER |= {"bos_token_id": 1, "eos_token_id": 2}
IMAGE = 255


def _normal(*shape, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def padded_text(device, padding, tokens=16):
    """Nothing is predicted for padding, or from it."""
    ids = torch.randint(3, 250, (3, tokens), generator=torch.Generator().manual_seed(0)).to(device)
    if padding is None:
        return {"input_ids": ids, "labels": ids.clone(), "use_cache": False}
    real = (torch.arange(tokens) < torch.tensor([[tokens], [tokens * 11 // 16], [tokens * 13 // 16]])).to(device)
    real = real.flip(1) if padding == "left" else real
    labels = ids.masked_fill(~(real & real.roll(1, 1)), -100)
    return {"input_ids": ids, "attention_mask": real.long(), "labels": labels, "use_cache": False}


def _with_images(batch, count):
    batch["input_ids"][:, 6 : 6 + count], batch["labels"][:, 6 : 6 + count] = IMAGE, -100
    return batch


def _made(kind, config, device):
    torch.manual_seed(0)
    return perturbed(kind(config)).to(device).eval()


def bert(device, padding):
    batch = padded_text(device, padding)
    del batch["use_cache"]
    return _made(transformers.BertForMaskedLM, transformers.BertConfig(vocab_size=256, **_ENCODER), device), batch


def vit(device, padding):
    config = transformers.ViTConfig(image_size=16, patch_size=4, **_ENCODER)
    batch = {"pixel_values": _normal(2, 3, 16, 16, device=device), "labels": torch.tensor([0, 1], device=device)}
    return _made(transformers.ViTForImageClassification, config, device), batch


def whisper(device, padding):
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **{"vocab_size": 256, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "pad_token_id": 0},
        **{"bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
    )
    text = padded_text(device, padding)
    batch = {f"decoder_{name}": text.pop(name, None) for name in ("input_ids", "attention_mask")} | text
    return _made(transformers.WhisperForConditionalGeneration, config, device), batch | {
        "input_features": _normal(3, 8, 20, device=device)
    }


def blip2(device, padding):
    config = transformers.Blip2Config(
        vision_config={**_ENCODER, "image_size": 16, "patch_size": 4, "initializer_range": 0.1},
        qformer_config={**_ENCODER, "encoder_hidden_size": 32, "vocab_size": 256},
        text_config={**_ENCODER, "model_type": "opt", "ffn_dim": 48, "word_embed_proj_dim": 32, "vocab_size": 256},
        num_query_tokens=4,
        image_token_index=IMAGE,
    )
    batch = _with_images(padded_text(device, padding), 4) | {"pixel_values": _normal(3, 3, 16, 16, device=device)}
    batch.setdefault("attention_mask", torch.ones_like(batch["input_ids"]))
    return _made(transformers.Blip2ForConditionalGeneration, config, device), batch


def qwen2_vl(device, padding):
    config = transformers.Qwen2VLConfig(
        text_config={
            **_DECODER,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
        },
        vision_config={"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2},
        **{"image_token_id": IMAGE, "video_token_id": 254, "vision_start_token_id": 253, "vision_end_token_id": 252},
    )
    batch = _with_images(padded_text(device, padding), 4)
    batch |= {"pixel_values": _normal(48, 24, device=device), "mm_token_type_ids": (batch["input_ids"] == IMAGE).int()}
    batch["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 3, device=device)
    return _made(transformers.Qwen2VLForConditionalGeneration, config, device), batch


def llama_vision(device, padding):
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "attention_heads": 4}
    vision |= {"num_global_layers": 1, "image_size": 8, "patch_size": 4, "intermediate_layers_indices": [0]}
    config = transformers.MllamaConfig(
        vision_config=vision
        | {"vision_output_dim": 64, "max_num_tiles": 2, "supported_aspect_ratios": [[1, 1], [1, 2]]},
        text_config={**_DECODER, "num_hidden_layers": 3, "cross_attention_layers": [1]},
        image_token_index=IMAGE,
    )
    ones = {"aspect_ratio_ids": (3, 1), "aspect_ratio_mask": (3, 1, 2), "cross_attention_mask": (3, 16, 1, 2)}
    batch = {name: torch.ones(shape, dtype=torch.long, device=device) for name, shape in ones.items()}
    batch |= _with_images(padded_text(device, padding), 1) | {"pixel_values": _normal(3, 1, 2, 3, 8, 8, device=device)}
    return _made(transformers.MllamaForConditionalGeneration, config, device), batch


MODELS = {build.__name__: build for build in (bert, vit, whisper, blip2, qwen2_vl, llama_vision)}
