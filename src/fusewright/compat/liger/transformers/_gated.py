"""What Liger's gated MLPs share."""

from typing import TYPE_CHECKING

from torch import nn

from fusewright.ops.common import check_choice

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def check_silu(config: "PreTrainedConfig") -> None:
    name = "hidden_activation" if getattr(config, "hidden_activation", None) else "hidden_act"
    check_choice(f"config.{name}", getattr(config, name), ("silu", "swish"))


class ThreeProjections(nn.Module):
    def __init__(self, config: "PreTrainedConfig", intermediate_size: int | None = None, bias: bool = False) -> None:
        super().__init__()
        self.config, self.hidden_size = config, config.hidden_size
        self.intermediate_size = config.intermediate_size if intermediate_size is None else intermediate_size
        self.gate_proj, self.up_proj = (nn.Linear(self.hidden_size, self.intermediate_size, bias) for _ in range(2))
        self.down_proj = nn.Linear(self.intermediate_size, self.hidden_size, bias)
