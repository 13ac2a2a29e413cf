"""Races attention against the kernel that a PyTorch user would take for each pattern. Masks are prepared beforehand."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.bench import ops, timing
from fusewright.bench.turns import Result, ShowStatus, take_turns
from fusewright.bench.workloads import packed_lengths
from fusewright.ops.attention.api import attention
from fusewright.ops.attention.cases import attention_case
from fusewright.ops.attention.plan import prepare_attention
from fusewright.ops.case import Case, Draw
from fusewright.runtime.dispatch import explain, use_backend
from fusewright.testing import oracle

Attend = Callable[..., Tensor]
_TURNS = 3


class Row(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    tokens: int
    size: int
    options: dict[str, Any]

    @property
    def label(self) -> str:
        words = [name if value is True else f"{name} {value:g}" for name, value in self.options.items()]
        return ", ".join([f"{self.batch}x{self.tokens}", f"{self.heads}/{self.key_heads} heads of {self.size}", *words])


ROWS = [
    *(Row(1, 32, 8, 16384, size, {"packed": True}) for size in (64, 128)),
    *(Row(8, heads, 8, 2048, 128, {}) for heads in (16, 32)),
    Row(4, 32, 8, 4096, 128, {"window": 512}),
    Row(4, 64, 8, 4096, 64, {"window": 512, "sinks": True}),
    Row(4, 32, 16, 4096, 128, {"window": 512, "softcap": 50.0}),
    Row(1, 64, 8, 4096, 64, {"sinks": True}),
    Row(2, 8, 4, 4096, 256, {"softcap": 50.0}),
]


def _varlen(bounds: Tensor) -> Attend:
    """What `torch.nn.attention.varlen` calls. In PyTorch 2.11 that takes no grouped heads."""
    rest = bounds, bounds, *[int(bounds.diff().max())] * 2, 0.0, True, False

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        tokens = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
        return torch.ops.aten._flash_attention_forward(*tokens, *rest)[0].transpose(0, 1)[None]

    return attend


def _flex(row: Row, device: torch.device) -> Attend:
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    window, cap = row.options.get("window"), row.options.get("softcap")

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key <= query if window is None else (key <= query) & (query - key < window)

    mask = create_block_mask(sees, None, None, row.tokens, row.tokens, device)
    run: Any = partial(flex_attention, block_mask=mask, enable_gqa=True)
    run = partial(run, score_mod=lambda score, *places: cap * torch.tanh(score / cap)) if cap else run

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Any:
        if sinks is None:
            return run(q, k, v)
        y, more = run(q, k, v, return_aux=AuxRequest(lse=True))
        return (y * torch.sigmoid(more.lse - sinks[:, None])[..., None]).to(y.dtype)

    torch.compiler.reset()
    return torch.compile(attend, dynamic=False, fullgraph=True)


def _in_triton(function: Attend, /, **inputs: Tensor) -> Tensor:
    with use_backend("triton"):
        return function(**inputs)


def _case(row: Row) -> Case:
    options = dict(row.options)
    if options.pop("packed", False):
        options["cu_seqlens"] = tuple(accumulate(packed_lengths(400, row.tokens), initial=0))
    return attention_case(row.batch, row.heads, row.key_heads, row.tokens, row.tokens, row.size, causal=True, **options)


def steps_of(row: Row, draw: Draw) -> tuple[str | None, dict[str, timing.Timed]]:
    """Our backend, and each contestant's forward and backward pass."""
    case, device = _case(row), draw.device
    inputs = case.inputs(draw)
    bounds = inputs.pop("cu_seqlens", None)
    plan = prepare_attention(row.batch, row.tokens, row.tokens, device, causal=True, cu_seqlens=bounds)
    options = {name: value for name, value in case.options.items() if name != "causal"}
    functions: dict[str, Attend] = {"fusewright": partial(attention, plan=plan, **options)}
    if bounds is not None:
        functions["varlen"] = _varlen(bounds.int())
    elif row.options:
        functions["flex"] = _flex(row, device)
    else:
        sdpa = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        functions["pytorch"] = lambda q, k, v: sdpa(q, k, v)
    ours, theirs = (function(**inputs).detach() for function in functions.values())
    if (backend := explain(functions["fusewright"], **inputs).backend) == "native":
        functions["triton"] = partial(_in_triton, functions["fusewright"])
    if not oracle.relative_error(ours, theirs.float()) < 0.01:
        raise AssertionError(f"{row.label}: our result differs from the rival's")
    steps = {name: ops.training_step(function, inputs, draw) for name, function in functions.items()}
    return backend, steps


def _turn(steps: dict[str, timing.Timed], device: torch.device, name: str) -> Result:
    return {"wall_ms": timing.wall_ms(steps[name], device, budget=0.1)}


def race(device: torch.device, dtype: torch.dtype, show_status: ShowStatus) -> Iterator[dict[str, Any]]:
    for row in ROWS:
        show_status(f"attention {row.label}")
        draw, group = Draw(device, dtype), row.heads // row.key_heads
        # One group of one row, since the oracle holds the whole matrix.
        oracle.check(_case(row._replace(batch=1, heads=group, key_heads=1)), draw, oracle=torch.float32)
        with torch.autograd.set_multithreading_enabled(False):
            backend, steps = steps_of(row, draw)
            results = take_turns(dict.fromkeys(steps, _TURNS), partial(_turn, steps, device))
        yield {"op": "attention", "case": row.label, "bound": "attention", "backend": backend, "results": results}
