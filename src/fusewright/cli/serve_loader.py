"""Takes the place of the class with which `transformers serve` loads a model, since it has no option for one.

The server may pickle it for a process of its own.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from transformers.cli.serving import model_manager

from fusewright.cli import models
from fusewright.cli.common import make_console
from fusewright.hf.patch import patch
from fusewright.train.adapter_folder import adapter_folder

REPLACED = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"
_Stock: Any = getattr(model_manager, REPLACED)


class Loader(_Stock):
    served: ClassVar[tuple[str, torch.device, str | None]]
    """The model's name, device and dtype. An instance takes them along to the server's process."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._served = self.served
        super().__init__(*args, **kwargs)

    def _load_model(self, *args: Any, **kwargs: Any) -> Any:
        patch(model := models.load_model(*self._served), loss=False)
        models.advise_build(make_console(stderr=True), model)
        return model

    def load_processor(self, *args: Any, **kwargs: Any) -> Any:
        return models.load_tokenizer(self._served[0])

    _load_processor: Callable[..., Any] = load_processor  # its name in transformers 5.17

    def load_config(self, name: str) -> Any:
        return super().load_config(adapter.base if (adapter := adapter_folder(self._served[0])) else name)
