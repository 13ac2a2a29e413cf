"""Triton kernels for every norm. A pointer that is None removes its part of the formula at compile time.

    u = (x + residual) * act(gate)        if the gate comes before
    n = (u - mean(u)) * rstd              the mean only if CENTER
    y = (n * (offset + weight) + bias) * act(gate)        if the gate comes after

A program holds a tile of ROWS × BLOCK. When BLOCK covers the width, each tensor crosses memory once. A wider row is
cut into column blocks, and a kernel that runs first gathers the row sums, which reads the inputs a second time.
`stats` holds rstd for each row, interleaved with the mean if CENTER.
"""

import triton
import triton.language as tl

from fusewright.ops.fp8.kernel_math import split_power, store_scales
from fusewright.ops.kernel_math import activate, peak_bits
from fusewright.runtime.launch import Kernel


@triton.jit
def _load(base: tl.tensor, stride: tl.tensor, row: tl.tensor, col: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(base + row * stride + col, mask, other=0.0).to(tl.float32)


@triton.jit
def _row_sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, axis=1, keep_dims=True)


@triton.jit
def _norm_input(
    X: tl.tensor, RESIDUAL: tl.tensor, GATE: tl.tensor, TOTAL: tl.tensor,
    x_stride: tl.tensor, other_stride: tl.tensor, row: tl.tensor, col: tl.tensor, mask: tl.tensor,
    ACTIVATION: tl.constexpr, GATE_BEFORE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    u = _load(X, x_stride, row, col, mask)
    if RESIDUAL is not None:
        # Rounded as the stored sum is, which the backward pass reads.
        u = (u + _load(RESIDUAL, other_stride, row, col, mask)).to(TOTAL.dtype.element_ty).to(tl.float32)
    if GATE_BEFORE:
        value, _ = activate(_load(GATE, other_stride, row, col, mask), ACTIVATION)
        u *= value
    return u


@Kernel
@triton.jit
def norm_wide_stats(
    X: tl.tensor, RESIDUAL: tl.tensor, GATE: tl.tensor, TOTAL: tl.tensor, STATS: tl.tensor,
    x_stride: tl.tensor, other_stride: tl.tensor, eps: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CENTER: tl.constexpr, ACTIVATION: tl.constexpr, GATE_BEFORE: tl.constexpr,
) -> None:  # fmt: skip
    """The statistics of one wide row. The variance takes its own pass, since E[u²] - E[u]² cancels."""
    row = tl.program_id(0).to(tl.int64)
    mean = 0.0
    for moment in tl.static_range(1 if CENTER else 2, 3):
        sums = tl.zeros([BLOCK], tl.float32)
        for start in range(0, WIDTH, BLOCK):
            col = start + tl.arange(0, BLOCK)
            mask = col < WIDTH
            u = _norm_input(X, RESIDUAL, GATE, TOTAL, x_stride, other_stride, row, col, mask, ACTIVATION, GATE_BEFORE)
            u = tl.where(mask, u - mean, 0.0)
            sums += u if moment == 1 else u * u
        if moment == 1:
            mean = tl.sum(sums) / WIDTH
            tl.store(STATS + 2 * row + 1, mean)
        else:
            tl.store(STATS + (1 + CENTER) * row, tl.rsqrt(tl.sum(sums) / WIDTH + eps))


@Kernel
@triton.jit(do_not_specialize=["rows"])
def norm_forward(
    X: tl.tensor, RESIDUAL: tl.tensor, GATE: tl.tensor, WEIGHT: tl.tensor, BIAS: tl.tensor,
    TOTAL: tl.tensor, STATS: tl.tensor, VALUES: tl.tensor, SCALES: tl.tensor, Y: tl.tensor, POWERS: tl.tensor,
    rows: tl.tensor, x_stride: tl.tensor, other_stride: tl.tensor, eps: tl.float32, offset: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, CENTER: tl.constexpr, CAST_EARLY: tl.constexpr,
    ACTIVATION: tl.constexpr, GATE_BEFORE: tl.constexpr,
) -> None:  # fmt: skip
    """Reads x and writes y, `[rows, WIDTH]` each; a residual adds a read and a write, a gate one read.

    VALUES gets y in FP8. Without a bias or a gate, POWERS can take each weight's power of two out of that.
    """
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = (tl.program_id(0) % BLOCKS) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (col < WIDTH)
    stats = STATS + (1 + CENTER) * row

    u = _norm_input(X, RESIDUAL, GATE, TOTAL, x_stride, other_stride, row, col, mask, ACTIVATION, GATE_BEFORE)
    if WEIGHT is not None:
        weight = tl.load(WEIGHT + col, col < WIDTH).to(tl.float32) + offset
    if TOTAL is not None:
        tl.store(TOTAL + row * WIDTH + col, u, mask)
    if BLOCKS > 1:
        if CENTER:
            u -= tl.load(stats + 1, row < rows)
        rstd = tl.load(stats, row < rows)
    else:
        if CENTER:
            mean = _row_sum(u) / WIDTH
            tl.store(stats + 1, mean, row < rows)
            u = tl.where(col < WIDTH, u - mean, 0.0)
        rstd = tl.rsqrt(_row_sum(u * u) / WIDTH + eps)
        tl.store(stats, rstd, row < rows)

    y = u * rstd
    if CAST_EARLY:
        if RESIDUAL is not None:
            y = y.to(TOTAL.dtype.element_ty).to(tl.float32)
        else:
            y = y.to(X.dtype.element_ty).to(tl.float32)
    operand = y
    if POWERS is not None:
        significand, power = split_power(weight)
        operand *= significand
        if tl.program_id(0) == 0:
            tl.store(POWERS + col, power, col < WIDTH)
    if WEIGHT is not None:
        y *= weight
    if BIAS is not None:
        y += tl.load(BIAS + col, col < WIDTH).to(tl.float32)
    if GATE is not None and not GATE_BEFORE:
        value, _ = activate(_load(GATE, other_stride, row, col, mask), ACTIVATION)
        y *= value
    if Y is not None:
        tl.store(Y + row * WIDTH + col, y, mask)
    if VALUES is not None:
        tl.static_assert(BLOCKS == 1)
        if POWERS is None:
            operand = y
        operand *= store_scales(SCALES + row, peak_bits(tl.where(mask, operand, 0.0)), row < rows)
        tl.store(VALUES + row * WIDTH + col, operand.to(tl.float8e4nv), mask)


@triton.jit
def _backward_terms(
    x: tl.tensor, dy: tl.tensor, gating: tl.tensor, STATS: tl.tensor, row: tl.tensor, live: tl.tensor,
    CENTER: tl.constexpr, GATED: tl.constexpr, GATE_BEFORE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The normalised value, the gradient of its affine image, and rstd."""
    if GATE_BEFORE:
        x *= gating
    elif GATED:
        dy *= gating
    if CENTER:
        x -= tl.load(STATS + 2 * row + 1, live, other=0.0)
    rstd = tl.load(STATS + (1 + CENTER) * row, live, other=0.0)
    return x * rstd, dy, rstd


@Kernel
@triton.jit
def norm_wide_grad_means(
    X: tl.tensor, GATE: tl.tensor, WEIGHT: tl.tensor, STATS: tl.tensor, DY: tl.tensor, MEANS: tl.tensor,
    x_stride: tl.tensor, other_stride: tl.tensor, dy_stride: tl.tensor, offset: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CENTER: tl.constexpr, ACTIVATION: tl.constexpr, GATE_BEFORE: tl.constexpr,
) -> None:  # fmt: skip
    """mean(dn·n) and mean(dn) of one wide row."""
    row = tl.program_id(0).to(tl.int64)
    along = tl.zeros([BLOCK], tl.float32)
    plain = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        col = start + tl.arange(0, BLOCK)
        mask = col < WIDTH
        gating = 1.0
        if GATE is not None:
            gating, _ = activate(_load(GATE, other_stride, row, col, mask), ACTIVATION)
        x, dy = _load(X, x_stride, row, col, mask), _load(DY, dy_stride, row, col, mask)
        n, dn, _rstd = _backward_terms(x, dy, gating, STATS, row, row >= 0, CENTER, GATE is not None, GATE_BEFORE)
        if WEIGHT is not None:
            dn *= tl.load(WEIGHT + col, mask, other=0.0).to(tl.float32) + offset
        along += dn * n
        plain += dn
    tl.store(MEANS + 2 * row, tl.sum(along) / WIDTH)
    tl.store(MEANS + 2 * row + 1, tl.sum(plain) / WIDTH)


@Kernel
@triton.jit(do_not_specialize=["rows", "groups"])
def norm_backward(
    X: tl.tensor, GATE: tl.tensor, WEIGHT: tl.tensor, STATS: tl.tensor, MEANS: tl.tensor,
    DY: tl.tensor, DTOTAL: tl.tensor, DX: tl.tensor, DGATE: tl.tensor, PARTIALS: tl.tensor, Y: tl.tensor,
    SCALES: tl.tensor, DX_VALUES: tl.tensor, DX_SCALES: tl.tensor, rows: tl.tensor, groups: tl.tensor,
    x_stride: tl.tensor, other_stride: tl.tensor, dy_stride: tl.tensor, offset: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr, CENTER: tl.constexpr,
    ACTIVATION: tl.constexpr, GATE_BEFORE: tl.constexpr, WEIGHT_GRAD: tl.constexpr, BIAS_GRAD: tl.constexpr,
    CAST_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """du = rstd · (dn - n·mean(dn·n) - mean(dn)). Reads x and dy, writes dx. With Y, it writes y again, unbiased.

    With SCALES, X is the forward pass's VALUES, from which n follows. DX_VALUES gets dx in FP8 too.

    Each of `groups` programs walks every `groups`-th tile, and leaves its share of the weight's and the bias's gradient
    in `PARTIALS[parameter, group, WIDTH]`. No atomics, so the bits repeat.
    """
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    group = (tl.program_id(0) // BLOCKS).to(tl.int64)
    col = (tl.program_id(0) % BLOCKS) * BLOCK + tl.arange(0, BLOCK)[None, :]
    weight = 1.0
    if WEIGHT is not None:
        weight = tl.load(WEIGHT + col, col < WIDTH, other=0.0).to(tl.float32) + offset
    dweight = tl.zeros([ROWS, BLOCK], tl.float32)
    dbias = tl.zeros([ROWS, BLOCK], tl.float32)

    for start in tl.range(group * ROWS, rows, groups * ROWS, num_stages=STAGES):
        row = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        live = row < rows
        mask = live & (col < WIDTH)
        x, dy = _load(X, x_stride, row, col, mask), _load(DY, dy_stride, row, col, mask)
        gating = 1.0
        if GATE is not None:
            gating, slope = activate(_load(GATE, other_stride, row, col, mask), ACTIVATION)
        n, daffine, rstd = _backward_terms(x, dy, gating, STATS, row, live, CENTER, GATE is not None, GATE_BEFORE)
        if SCALES is not None:
            tl.static_assert(BLOCKS == 1)
            n = x * tl.load(SCALES + row, live, other=0.0)
            if WEIGHT is not None:
                n *= 1 / split_power(weight)[0]
        if Y is not None:
            tl.store(
                Y + row * WIDTH + col, (n.to(X.dtype.element_ty).to(tl.float32) if CAST_EARLY else n) * weight, mask
            )
        if WEIGHT_GRAD:
            dweight += daffine * n
        if BIAS_GRAD:
            dbias += daffine

        dn = daffine * weight
        if BLOCKS > 1:
            du = dn - n * tl.load(MEANS + 2 * row, live)
            if CENTER:
                du -= tl.load(MEANS + 2 * row + 1, live)
        else:
            du = dn - n * (_row_sum(dn * n) / WIDTH)
            if CENTER:
                du -= _row_sum(dn) / WIDTH
        du *= rstd
        if DGATE is not None:
            tl.store(DGATE + row * WIDTH + col, (du * x if GATE_BEFORE else dy * n * weight) * slope, mask)
        if DX is not None:
            if GATE_BEFORE:
                du *= gating
            if DTOTAL is not None:
                du += _load(DTOTAL, other_stride, row, col, mask)
            tl.store(DX + row * WIDTH + col, du, mask)
            if DX_VALUES is not None:
                tl.static_assert(BLOCKS == 1)
                # Through both dtypes, so that it rounds as a pass of its own would under autocast.
                du = tl.where(mask, du.to(DX.dtype.element_ty).to(DY.dtype.element_ty).to(tl.float32), 0.0)
                du *= store_scales(DX_SCALES + row, peak_bits(du), live)
                tl.store(DX_VALUES + row * WIDTH + col, du.to(tl.float8e4nv), mask)

    if WEIGHT_GRAD:
        tl.store(PARTIALS + group * WIDTH + col, tl.sum(dweight, axis=0, keep_dims=True), col < WIDTH)
    if BIAS_GRAD:
        slot = WEIGHT_GRAD * groups + group
        tl.store(PARTIALS + slot * WIDTH + col, tl.sum(dbias, axis=0, keep_dims=True), col < WIDTH)


@Kernel
@triton.jit(do_not_specialize=["groups"])
def norm_sum_partials(
    PARTIALS: tl.tensor, FIRST: tl.tensor, SECOND: tl.tensor, groups: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums `PARTIALS[parameter, groups, WIDTH]` over its groups into one or two gradients, rounding once."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    parameter = tl.program_id(0) // BLOCKS
    col = (tl.program_id(0) % BLOCKS) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, groups, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        sums += _load(PARTIALS, WIDTH, parameter * groups + row, col[None, :], (row < groups) & (col[None, :] < WIDTH))
    total = tl.sum(sums, axis=0)
    if parameter == 0:
        tl.store(FIRST + col, total, col < WIDTH)
    elif SECOND is not None:
        tl.store(SECOND + col, total, col < WIDTH)
