from typing import NamedTuple

import pytest
import torch

import fusewright as fw
from fusewright.ops.case import Draw
from fusewright.ops.kda import extensions
from fusewright.ops.kda.cases import delta_case


class Kit(NamedTuple):
    """A backend, with a dtype and a head size that it takes."""

    backend: str
    draw: Draw
    size: int

    @property
    def exact(self):
        return self.draw.dtype is torch.float32

    def case(self, function, batch, tokens, heads=None, **options):
        """Always with l2norm, which the native kernels need to take the whole call.

        A gradient with one number for each head may be near zero by chance, so 16-bit tests get eight heads.
        """
        heads, options = heads or (1 if self.exact else 8), {"use_qk_l2norm_in_kernel": True} | options
        return delta_case(function, batch, tokens, heads, self.size, **options)


def kit_of(backend, dtype, size, device, request):
    if backend != "torch":
        request.getfixturevalue("triton_backend")
    if backend == "native":
        if fw.device_facts(device).capability != (9, 0):
            pytest.skip("needs a Hopper GPU")
        try:
            extensions.CUDA.load()
        except fw.ExtensionError as error:
            pytest.skip(str(error))
    with fw.use_backend(backend):
        yield Kit(backend, Draw(device, dtype), size)


NARROW = [
    pytest.param((name, torch.bfloat16, 128), marks=pytest.mark.gpu, id=f"{name}-bf16") for name in ("triton", "native")
]


@pytest.fixture(params=[*(pytest.param((name, torch.float32, 16), id=name) for name in ("torch", "triton")), *NARROW])
def kit(request, device):
    yield from kit_of(*request.param, device, request)


@pytest.fixture(params=NARROW)
def gpu_kit(request, device):
    yield from kit_of(*request.param, device, request)
