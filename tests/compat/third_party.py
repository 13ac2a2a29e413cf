"""A Triton op written as FLA's users write theirs."""

import torch
import triton
import triton.language as tl

from fusewright.compat.fla.utils import (
    IS_NVIDIA_HOPPER,
    autocast_custom_bwd,
    autocast_custom_fwd,
    autotune_cache_kwargs,
    check_shared_mem,
    input_guard,
    is_amd,
)

BLOCK = 64 if check_shared_mem("hopper") else 32
WARPS = 4 if IS_NVIDIA_HOPPER or is_amd else 2


@triton.autotune([triton.Config({"BLOCK": BLOCK}, num_warps=WARPS)], key=["size"], **autotune_cache_kwargs)
@triton.jit
def product_kernel(a, b, out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(a + at, at < size) * tl.load(b + at, at < size), at < size)


def product(a, b):
    out = a.new_empty(a.shape)
    product_kernel[lambda meta: (triton.cdiv(a.numel(), meta["BLOCK"]),)](a, b, out, a.numel())
    return out


class Product(torch.autograd.Function):
    @staticmethod
    @input_guard
    @autocast_custom_fwd
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return product(a, b)

    @staticmethod
    @input_guard
    @autocast_custom_bwd
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return product(grad, b), product(grad, a)
