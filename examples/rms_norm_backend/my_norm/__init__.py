"""A package that ships its own C++ kernel. Importing it makes that a backend of `fusewright.rms_norm`."""

from pathlib import Path

import torch
from torch import Tensor

import fusewright as fw
from fusewright.extensions import Extension, register_backend

EXTENSION = Extension("my_norm_cpu", [Path(__file__).with_name("norm.cpp")], package="my_norm")


def rms_norm(x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
    return torch.ops.my_norm_cpu.rms_norm(x.contiguous(), weight.contiguous(), eps)


def refusal(x: Tensor, weight: Tensor | None) -> str | None:
    if weight is None or x.dtype != torch.float32 or weight.dtype != torch.float32:
        return "it takes float32, with a weight"
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return "it has no gradient"
    if torch.compiler.is_compiling():
        return "torch.compile needs torch.library.register_fake for it"
    return None


remove = register_backend(fw.rms_norm, "mine", rms_norm, refusal=refusal, extension=EXTENSION)
