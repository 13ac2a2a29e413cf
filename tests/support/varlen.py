"""A stand-in for the variable-length kernels, so that what is passed to them is tested on a CPU too."""

import sys
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F

from fusewright.ops.attention import choice, varlen
from fusewright.ops.attention.api import ATTENTION


def kernel(q, k, v, query_bounds, key_bounds, most_queries, most_keys, dropout_p, causal, softmax_scale):
    """It holds the caller to the real ones' contract, in which a token outside every sequence is left unwritten."""
    for bounds, x, most in ((query_bounds, q, most_queries), (key_bounds, k, most_keys)):
        assert bounds.dtype is torch.int32 and x.stride(2) == 1 and (bounds[0], bounds[-1]) == (0, len(x))
        assert 0 <= bounds.diff().min() and bounds.diff().max() <= most
    parts = []
    for (top, bottom), (left, right) in zip(
        pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True
    ):
        seen = torch.ones(bottom - top, right - left, dtype=torch.bool, device=q.device)
        seen = seen.tril(right - left - bottom + top) if causal else seen
        keys, values = (x[left:right].repeat_interleave(q.shape[1] // k.shape[1], 1).float() for x in (k, v))
        logits = torch.einsum("qhd,khd->hqk", q[top:bottom].float(), keys) * softmax_scale
        weights = logits.masked_fill(~seen, -1e30).softmax(2) * seen
        parts.append(torch.einsum("hqk,khd->qhd", F.dropout(weights, dropout_p), values))
    return torch.cat(parts).to(q.dtype)


def _whole_batch(q, k, v, **options):
    bounds = [torch.arange(len(x) + 1, dtype=torch.int32) * x.shape[1] for x in (q, k)]
    flat = (x.flatten(0, 1).contiguous() for x in (q, k, v))
    return kernel(*flat, *bounds, q.shape[1], k.shape[1], **options).view(q.shape)


@contextmanager
def stood_in(flash_attn=False):
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(choice, "device_refusal", return_value=None))
        stack.enter_context(mock.patch.object(varlen, "_pytorch_kernel", kernel))
        if flash_attn:
            package = SimpleNamespace(flash_attn_varlen_func=kernel, flash_attn_func=_whole_batch)
            stack.enter_context(mock.patch.object(choice, "_is_installed", return_value=True))
            stack.enter_context(mock.patch.object(ATTENTION.backends[0], "function", None))
            sys.modules["flash_attn"] = package
            stack.callback(sys.modules.pop, "fusewright.ops.attention.flash", None)
            stack.callback(sys.modules.pop, "flash_attn")
        yield
