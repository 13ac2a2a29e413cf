"""The backends that take a whole mask: SDPA, and the NPU's fused op."""

import importlib

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.attention import cudnn_faults
from fusewright.ops.attention.options import AttentionOptions
from fusewright.ops.attention.pattern import Pattern


def needs_no_mask(pattern: Pattern) -> bool:
    """Under a causal mask, no real query reaches padding that trails."""
    if any([part is not None for part in (pattern.mask, pattern.packed, pattern.given, pattern.window)]):
        return False
    if pattern.causal and pattern.shape[1] != pattern.shape[2]:
        return False
    return pattern.real[1] is None or (pattern.causal and pattern.trailing)


def _repeated(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def _zeroed(y: Tensor, blind: Tensor | None) -> Tensor:
    return y if blind is None else torch.where(blind, 0, y)


def sdpa(options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: None) -> Tensor:
    given = pattern.mask
    if given is not None and given.element_size() > 2 and q.element_size() == 2:  # the kernels want one dtype
        return sdpa(options, pattern, q.float(), k.float(), v.float(), sinks).to(q.dtype)
    if needs_no_mask(pattern):
        mask, blind = None, None if pattern.real[0] is None else ~pattern.real[0][:, None, :, None]
    else:
        mask, blind = pattern.dense(q.dtype)
    shape = (*q.shape[:3], v.shape[3])
    if q.shape[2] == 1 and mask is not None and mask.shape[1] == 1:  # a group's heads as queries, so no key is copied
        q = q.reshape(*k.shape[:2], -1, q.shape[3])
    on_cudnn = torch.is_grad_enabled() and cudnn_faults.may_reach_cudnn(q)
    if on_cudnn and mask is not None:
        k, v, mask = cudnn_faults.with_whole_tiles(k, v, mask)
    # On a GPU, only the kernels for 16 bits and no mask are sure to take grouped heads.
    if not (q.is_cpu or (mask is None and q.element_size() == 2 and k.shape[3] == v.shape[3] <= 256)):
        k, v = _repeated(k, q.shape[1]), _repeated(v, q.shape[1])
    causal, grouped = pattern.causal and mask is None, True if k.shape[1] != q.shape[1] else False  # no SymBool
    dropout = cudnn_faults.with_own_plans(options.dropout) if on_cudnn else options.dropout
    y = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=options.scale, enable_gqa=grouped)
    y = cudnn_faults.with_dense_gradient(y.transpose(1, 2)).transpose(1, 2) if on_cudnn else y
    return _zeroed(y if y.shape == shape else y.reshape(shape), blind)


def npu(options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: None) -> Tensor:
    """Untested on an NPU. Its mask is True where a key is hidden."""
    mask, blind = pattern.dense(q.dtype)
    hidden = None if mask is None else (~mask).expand(q.shape[0], -1, q.shape[2], -1).contiguous()
    y = importlib.import_module("torch_npu").npu_fusion_attention(
        q, k, v, q.shape[1], "BNSD", atten_mask=hidden, scale=options.scale, keep_prob=1 - options.dropout
    )
    return _zeroed(y[0], blind)
