"""What `quantize` is asked to make."""

from typing import Literal, NamedTuple

from torch import Tensor

from fusewright.nn.int8 import Activations
from fusewright.quant import formats

Name = Literal["w8a8", "fp8", "w4a16"]
Level = Literal["O1", "O2", "O3"]
NAMES = ("w8a8", "fp8", "w4a16")
LEVELS: dict[str | None, Activations] = {None: "token", "O1": "token", "O2": "tensor", "O3": "static"}
GROUPS = (128, 64, 32)
"""The first that divides a layer's input. vLLM has kernels for these."""
_WORDS = {"token": "per-token", "tensor": "per-tensor dynamic", "static": "per-tensor static"}


class Scheme(NamedTuple):
    per_channel: bool
    activations: Activations
    name: Name = "w8a8"

    def __str__(self) -> str:
        if self.name == "w4a16":
            return "4-bit weights in groups, float activations"
        kind = "FP8 " * (self.name == "fp8")
        unit = "channel" if self.per_channel else "tensor"
        return f"per-{unit} {kind}weights, {_WORDS[self.activations]} {kind}activations"

    @property
    def kind(self) -> str:
        return {"w8a8": "int8", "w4a16": "int4"}.get(self.name, self.name)

    def takes(self, width: int) -> bool:
        return self.name != "w4a16" or width % GROUPS[-1] == 0

    def format_for(self, width: int) -> str:
        if self.name == "w4a16":
            return f"int4/{next(group for group in GROUPS if width % group == 0)}"
        return formats.FP8 if self.name == "fp8" else self.activations

    def rounded_input(self, x: Tensor, absmax: Tensor) -> Tensor:
        """What a layer makes of float32 rows. `absmax` is the calibrated one."""
        if self.name == "w4a16":
            return x
        peaks = x.abs().amax(-1, keepdim=True) if self.activations == "token" else absmax
        return formats.on_grid(self.format_for(x.shape[-1]), x, peaks)
