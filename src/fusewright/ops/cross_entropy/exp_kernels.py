"""A chunk of `linear_cross_entropy` with no softmax pass: the product that makes the logits exponentiates them.

For a token with logits x, target y and a reference r, the product stores E = exp(x - r), with E_y = 0. Then

    dlogits = share · E + own · onehot(y)

for two numbers a token. `share` scales the input before the weight's product, and the result of the input's. The
target's term, the largest, is added apart in float32. That saves three of the six trips that logits make through
memory, and they are never rounded to 16 bits.

r is the target's own logit, which is cheap to find first. bfloat16 has float32's range, so that serves until a logit
exceeds it by _HEADROOM. If one does, the product runs again with the row's maximum; the device decides, so the host
does not wait.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from fusewright.ops import hopper
from fusewright.ops.cross_entropy.reference import LossOptions
from fusewright.ops.head.chunks import accumulate
from fusewright.ops.head.rows import Chunk
from fusewright.ops.hopper import split_columns, tile_position
from fusewright.runtime.launch import Kernel, ceil_div, next_power_of_2

_HEADROOM = 50.0


@Kernel
@triton.jit(do_not_specialize=["ignore_index"])
def exp_pick(
    X: tl.tensor, WEIGHT: tl.tensor, TARGET: tl.tensor, LABEL: tl.tensor, PICKED: tl.tensor, REFERENCE: tl.tensor,
    REDO: tl.tensor, ignore_index: tl.tensor, scale: tl.float32,
    CLASSES: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One token's target logit. An ignored token gets the label -1 and the reference +inf, so that its E is 0."""
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(TARGET + row)
    counted = (target != ignore_index) & (target >= 0) & (target < CLASSES)
    products = tl.zeros([BLOCK], tl.float32)
    for start in range(0, HIDDEN, BLOCK):
        col = start + tl.arange(0, BLOCK)
        x = tl.load(X + row * HIDDEN + col, col < HIDDEN, other=0.0).to(tl.float32)
        products += x * tl.load(WEIGHT + tl.where(counted, target, 0) * HIDDEN + col, col < HIDDEN, other=0.0)
    picked = tl.sum(products) * scale
    tl.store(LABEL + row, tl.where(counted, target, -1))
    tl.store(PICKED + row, picked)
    tl.store(REFERENCE + row, tl.where(counted, picked, float("inf")))
    if row == 0:
        tl.store(REDO, 0)


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def exp_product(
    X: tl.tensor, WEIGHT: tl.tensor, LABEL: tl.tensor, REFERENCE: tl.tensor, REDO: tl.tensor,
    E: tl.tensor, SUMS: tl.tensor, PEAKS: tl.tensor, tokens: tl.tensor, scale: tl.float32,
    CLASSES: tl.constexpr, HIDDEN: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """E for `[tokens, CLASSES]`, and each tile's row sums and row maxima, `[class tiles, tokens]`. It writes E once.

    Persistent: one program for each multiprocessor. With REDO, it runs only if that flag is set.
    """
    if REDO is not None:
        if tl.load(REDO) == 0:
            return
    rows = tokens.to(tl.int32)
    inputs = tl.make_tensor_descriptor(X, [rows, HIDDEN], [HIDDEN, 1], [ROWS, 64])
    weights = tl.make_tensor_descriptor(WEIGHT, [CLASSES, HIDDEN], [HIDDEN, 1], [COLS, 64])
    results = tl.make_tensor_descriptor(E, [rows, CLASSES], [STRIDE, 1], [ROWS, COLS // 2])
    ACROSS: tl.constexpr = (CLASSES + COLS - 1) // COLS
    down = tl.cdiv(rows, ROWS)

    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        top, across = tile_position(tile, down, ACROSS)
        top *= ROWS
        logits = tl.zeros([ROWS, COLS], tl.float32)
        for start in range(0, HIDDEN, 64):
            logits = tl.dot(inputs.load([top, start]), weights.load([across * COLS, start]).T, logits)

        row, col = top + tl.arange(0, ROWS), tl.arange(0, COLS)[None, :]
        own = tl.load(LABEL + row, row < rows, other=-1) - across * COLS
        reference = tl.load(REFERENCE + row, row < rows, other=float("inf"))
        exponent = logits * (scale * 1.4426950408889634) - (reference * 1.4426950408889634)[:, None]
        others = col != own[:, None]
        if CLASSES % COLS:
            others &= col < CLASSES - across * COLS
        exponent = tl.where(others, exponent, -float("inf"))
        partial = across.to(tl.int64) * rows + row
        tl.store(PEAKS + partial, tl.max(exponent, axis=1), row < rows)
        e = tl.exp2(exponent)
        tl.store(SUMS + partial, tl.sum(e, axis=1), row < rows)
        left, right = split_columns(e.to(E.dtype.element_ty))
        results.store([top, across * COLS], left)
        results.store([top, across * COLS + COLS // 2], right)


@triton.jit
def _over_tiles(
    PARTIALS: tl.tensor, row: tl.tensor, tokens: tl.tensor, TILES: tl.constexpr, MAX: tl.constexpr
) -> tl.tensor:
    """The maximum or the sum of each row's partials."""
    NEUTRAL: tl.constexpr = -float("inf") if MAX else 0.0
    kept = tl.full([256, row.shape[0]], NEUTRAL, tl.float32)
    for start in range(0, TILES, 256):
        tile = start + tl.arange(0, 256)[:, None]
        values = tl.load(
            PARTIALS + tile * tokens + row[None, :], (tile < TILES) & (row < tokens)[None, :], other=NEUTRAL
        )
        kept = tl.maximum(kept, values) if MAX else kept + values
    return tl.max(kept, axis=0) if MAX else tl.sum(kept, axis=0)


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def exp_check(
    PEAKS: tl.tensor, REFERENCE: tl.tensor, REDO: tl.tensor, tokens: tl.tensor,
    TILES: tl.constexpr, ROWS: tl.constexpr, HEADROOM: tl.constexpr,
) -> None:  # fmt: skip
    """Moves the reference up to the maximum wherever that is too far above it, and asks for the product again."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    excess = _over_tiles(PEAKS, row, tokens, TILES, True) * 0.6931471805599453
    moved = excess > HEADROOM
    tl.store(REFERENCE + row, tl.load(REFERENCE + row, moved) + excess, moved)
    if tl.max(moved.to(tl.int32)) > 0:
        tl.store(REDO, 1)


@Kernel
@triton.jit(do_not_specialize=["tokens", "grad_stride", "z_grad_stride"])
def exp_finish(
    SUMS: tl.tensor, LABEL: tl.tensor, PICKED: tl.tensor, REFERENCE: tl.tensor, CLASS_WEIGHT: tl.tensor,
    LOSS_GRAD: tl.tensor, Z_GRAD: tl.tensor, LOSS: tl.tensor, Z: tl.tensor, CORRECT: tl.tensor,
    SHARE: tl.tensor, OWN: tl.tensor,
    tokens: tl.tensor, grad_stride: tl.tensor, z_grad_stride: tl.tensor, scale: tl.float32,
    TILES: tl.constexpr, ROWS: tl.constexpr, Z_LOSS: tl.constexpr,
) -> None:  # fmt: skip
    """Each token's loss, and the two factors of its gradient."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < tokens
    label = tl.load(LABEL + row, live, other=-1)
    counted = label >= 0
    picked = tl.load(PICKED + row, counted, other=0.0)
    reference = tl.load(REFERENCE + row, counted, other=0.0)
    rest, mine = _over_tiles(SUMS, row, tokens, TILES, False), tl.exp(picked - reference)
    total = rest + mine
    hard = tl.where(counted, 1.0, 0.0) if CLASS_WEIGHT is None else tl.load(CLASS_WEIGHT + label, counted, other=0.0)
    lse = tl.where(counted, reference + tl.log(total), 0.0)
    tl.store(LOSS + row, tl.where(counted, hard * (tl.log(total) + (reference - picked)), 0.0), live)
    tl.store(Z + row, lse * lse if Z_LOSS else 0.0, live)
    tl.store(CORRECT + row, 0.0, live)

    pull = tl.load(LOSS_GRAD + row * grad_stride, counted, other=0.0) * hard * scale
    push = tl.load(Z_GRAD + row * z_grad_stride, counted, other=0.0) * 2 * lse * scale if Z_LOSS else 0.0
    tl.store(SHARE + row, (pull + push) / total, live)
    tl.store(OWN + row, push * (mine / total) - pull * (rest / total), live)  # 1 - p_y, without cancelling


@Kernel
@triton.jit
def exp_scale_rows(
    SOURCE: tl.tensor, SHARE: tl.tensor, WEIGHT: tl.tensor, LABEL: tl.tensor, OWN: tl.tensor, OUT: tl.tensor,
    HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out = share · source for one token, plus own · weight[y] if WEIGHT is given."""
    row = tl.program_id(0).to(tl.int64)
    for start in range(0, HIDDEN, BLOCK):
        col = start + tl.arange(0, BLOCK)
        out = tl.load(SOURCE + row * HIDDEN + col, col < HIDDEN).to(tl.float32) * tl.load(SHARE + row)
        if WEIGHT is not None:
            label = tl.maximum(tl.load(LABEL + row), 0).to(tl.int64)
            out += tl.load(OWN + row) * tl.load(WEIGHT + label * HIDDEN + col, col < HIDDEN).to(tl.float32)
        tl.store(OUT + row * HIDDEN + col, out, col < HIDDEN)


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def exp_add_targets(
    X: tl.tensor, OWN: tl.tensor, SORTED: tl.tensor, ORDER: tl.tensor, DWEIGHT: tl.tensor, tokens: tl.tensor,
    HIDDEN: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """dweight[y] += own · x. A label's first token sums for all that share it: no atomics, so the bits repeat."""
    BLOCKS: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK
    at = (tl.program_id(0) // BLOCKS).to(tl.int64)
    label = tl.load(SORTED + at)
    if (label < 0) | (label == tl.load(SORTED + at - 1, at > 0, other=-1)):
        return
    col = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    target = DWEIGHT + label.to(tl.int64) * HIDDEN + col
    total = tl.load(target, col < HIDDEN)
    following = label
    while following == label:
        for step in tl.static_range(ROWS):  # unrolled, so that a frequent label's loads overlap
            same = tl.load(SORTED + at + step, at + step < tokens, other=-1) == label
            row = tl.load(ORDER + at + step, same, other=0)
            x = tl.load(X + row * HIDDEN + col, tl.where(same, col, HIDDEN) < HIDDEN, other=0.0)
            total += tl.load(OWN + row, same, other=0.0) * x.to(tl.float32)
        at += ROWS
        following = tl.load(SORTED + at, at < tokens, other=-1)
    tl.store(target, total, col < HIDDEN)


def _pays(chunk: Chunk) -> bool:
    """Measured on an H100. A small chunk waits on the host, which this path asks for more launches."""
    large = chunk.x.shape[0] >= 1024 and chunk.weight.shape[0] >= 16384 and 512 <= chunk.weight.shape[1] <= 4096
    return large and hopper.is_hopper_bf16(chunk.x)


def takes(options: LossOptions, chunk: Chunk) -> bool:
    if (
        chunk.upstream is None
        or chunk.bias is not None
        or options.label_smoothing
        or options.softcap
        or options.accuracy
    ):
        return False
    if chunk.dweight is not None and chunk.dweight.dtype is not torch.float32:
        return False
    return hopper.can_describe(chunk.x, chunk.weight) and _pays(chunk)


def run(options: LossOptions, chunk: Chunk) -> None:
    x, weight, e, scale = chunk.x, chunk.weight, chunk.logits, options.logit_scale
    tokens, (classes, hidden) = x.shape[0], weight.shape
    tiles, row = ceil_div(classes, hopper.TILE["COLS"]), {"HIDDEN": hidden, "BLOCK": min(2048, next_power_of_2(hidden))}
    picked, reference, share, own = (x.new_empty(tokens, dtype=torch.float32) for _ in range(4))
    sums, peaks = (x.new_empty(tiles * tokens, dtype=torch.float32) for _ in range(2))
    label, redo = x.new_empty(tokens, dtype=torch.int32), x.new_empty(1, dtype=torch.int32)
    product = exp_product.configure(8, CLASSES=classes, HIDDEN=hidden, STRIDE=e.stride(0), **hopper.TILE)

    pick = exp_pick.configure(4, CLASSES=classes, **row)
    pick(tokens, x, weight, chunk.target.contiguous(), label, picked, reference, redo, options.ignore_index, scale)
    hopper.launch_persistent(product, tokens, classes, x, weight, label, reference, None, e, sums, peaks, tokens, scale)
    exp_check.configure(4, TILES=tiles, ROWS=8, HEADROOM=_HEADROOM)(ceil_div(tokens, 8), peaks, reference, redo, tokens)
    hopper.launch_persistent(product, tokens, classes, x, weight, label, reference, redo, e, sums, peaks, tokens, scale)

    upstream: Any = chunk.upstream
    class_weight = None if chunk.shared[0] is None else chunk.shared[0].contiguous()
    exp_finish.configure(4, TILES=tiles, ROWS=8, Z_LOSS=options.z_loss)(
        ceil_div(tokens, 8), sums, label, picked, reference, class_weight, *upstream, *chunk.results, share, own,
        tokens, upstream[0].stride(0), upstream[1].stride(0), scale,
    )  # fmt: skip
    scale_rows = exp_scale_rows.configure(4, **row)
    if chunk.dweight is not None:
        scaled = torch.empty_like(x)
        scale_rows(tokens, x, share, None, None, None, scaled)
        accumulate(chunk.dweight, e.t(), scaled, chunk.first)
        del scaled
        add_targets = exp_add_targets.configure(4, HIDDEN=hidden, BLOCK=1024, ROWS=8)
        add_targets(tokens * ceil_div(hidden, 1024), x, own, *label.sort(stable=True), chunk.dweight, tokens)
    if chunk.dx is not None:
        unscaled = torch.empty_like(x, dtype=torch.float32)
        accumulate(unscaled, e, weight, first=True)
        scale_rows(tokens, unscaled, share, weight, label, own, chunk.dx)
