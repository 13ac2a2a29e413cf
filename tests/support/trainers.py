"""TRL's trainers on a toy model."""

import pytest
import torch

from tests.support.models import tiny
from tests.support.words import make_tokenizer, words

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")


def _texts(seed):
    generator = torch.Generator().manual_seed(seed)
    return [
        " " + words(torch.randint(3, 250, (2 + (3 * n + seed) % 5,), generator=generator).tolist()) for n in range(8)
    ]


def _reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


COLUMNS = {
    "SFT": {"completion": _texts(1)},
    "DPO": {"chosen": _texts(1), "rejected": _texts(2)},
    "KTO": {"completion": _texts(1), "label": [True, False] * 4},
    "GRPO": {},
}


def toy(model_type="llama", seed=None):
    """A seed gives other weights."""
    model = tiny(model_type, num_hidden_layers=2, vocab_size=320)
    if seed is not None:
        torch.manual_seed(seed)
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def make_trainer(kind, model, folder, **options):
    settings = {"max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 0.05, "optim": "sgd"}
    settings |= {"logging_steps": 1, "report_to": [], "save_strategy": "no", "disable_tqdm": True, "bf16": False}
    settings |= {"use_cpu": not torch.cuda.is_available(), "dataloader_pin_memory": False}
    extra = {"ref_model": toy(model.config.model_type, seed=1)} if kind in ("DPO", "KTO") else {}
    if kind == "GRPO":
        settings, extra = settings | {"num_generations": 2, "max_completion_length": 6}, {"reward_funcs": _reward}
    return getattr(trl, f"{kind}Trainer")(
        model=model,
        args=getattr(trl, f"{kind}Config")(output_dir=str(folder), **settings | options),
        train_dataset=datasets.Dataset.from_dict({"prompt": _texts(0), **COLUMNS[kind]}),
        processing_class=make_tokenizer(eos_token="w2", pad_token="?"),
        **extra,
    )
