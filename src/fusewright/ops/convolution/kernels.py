"""The convolution's Triton kernels.

The batch is one axis of `tokens` tokens, which sequences divide: at BOUNDS, or without them every `length` tokens.
Token t of that axis, in sequence n, is at `X + n * x_gap + t * x_stride`. Results, weights and states are contiguous.

A program takes BLOCK channels of `run` consecutive tokens, and walks down each sequence that it meets there. A window
is a tuple of TAPS rows in registers, oldest first, so that sliding it costs nothing and no thread reads another's.
"""

# Triton grows a tuple only by concatenation.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from fusewright.runtime.launch import Kernel


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    """Half the instructions of `tl.sigmoid`, whose exponential and division both guard against denormals."""
    root = tl.math.rsqrt(1 + tl.math.exp2(z * -1.4426950408889634))
    return root * root


@triton.jit
def _only_if(condition: tl.tensor, live: tl.tensor) -> tl.tensor:
    """`live & condition` for a scalar condition, which Triton's interpreter would turn into integers."""
    return tl.where(condition, live, False)


@triton.jit
def _mix(window: tl.tensor, weights: tl.tensor, bias: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    z = bias
    for tap in tl.static_range(TAPS):
        z = tl.fma(window[tap], weights[tap], z)
    return z


@triton.jit
def _output(
    window: tl.tensor, weights: tl.tensor, bias: tl.tensor, TAPS: tl.constexpr, SILU: tl.constexpr
) -> tl.tensor:
    y = _mix(window, weights, bias, TAPS)
    if SILU:
        y *= _sigmoid(y)
    return y


@triton.jit
def _before_activation(
    dy: tl.tensor, window: tl.tensor, weights: tl.tensor, bias: tl.tensor, TAPS: tl.constexpr, SILU: tl.constexpr
) -> tl.tensor:
    dz = dy.to(tl.float32)
    if SILU:
        z = _mix(window, weights, bias, TAPS)
        s = _sigmoid(z)
        dz *= s + z * s * (1 - s)
    return dz


@triton.jit
def _slide(window: tl.tensor, row: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    moved = (row.to(tl.float32),)
    for tap in tl.static_range(1, TAPS):
        moved = (window[TAPS - tap],) + moved
    return moved


@triton.jit
def _zeros(col: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    rows = ()
    for _ in tl.static_range(COUNT):
        rows = rows + (tl.zeros(col.shape, tl.float32),)
    return rows


@triton.jit
def _load_rows(
    pointers: tl.tensor, stride: tl.tensor, count: tl.tensor, live: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Zero from `count` on. They are loaded together since the compiler will not move a load above a store."""
    rows = ()
    for row in tl.static_range(ROWS):
        rows = rows + (tl.load(pointers + row * stride, _only_if(row < count, live), 0.0),)
    return rows


@triton.jit
def _load_taps(
    TABLE: tl.tensor, index: tl.tensor, col: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, TAPS: tl.constexpr
) -> tl.tensor:
    """`TABLE[index, col, :]` as a window, or zeros if there is no table."""
    if TABLE is None:
        window = _zeros(col, TAPS)
    else:
        window = ()
        for tap in tl.static_range(TAPS):
            window = window + (tl.load(TABLE + (index * WIDTH + col) * TAPS + tap, live, 0.0).to(tl.float32),)
    return window


@triton.jit
def _load_bias(BIAS: tl.tensor, col: tl.tensor, live: tl.tensor) -> tl.tensor:
    if BIAS is None:
        bias = tl.zeros(col.shape, tl.float32)
    else:
        bias = tl.load(BIAS + col, live, 0.0).to(tl.float32)
    return bias


@triton.jit
def _place(program: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A program's run or sequence, its channels, and which of those exist."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    col = (program % BLOCKS).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if WIDTH % BLOCK == 0:
        live = tl.full([BLOCK], True, tl.int1)
    else:
        live = col < WIDTH
    return (program // BLOCKS).to(tl.int64), col, live


@triton.jit
def _bound(BOUNDS: tl.tensor, index: tl.tensor, tokens: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Where a sequence starts. It is safe to index with, whatever BOUNDS holds."""
    if BOUNDS is None:
        bound = index * length
    else:
        bound = tl.minimum(tl.maximum(tl.load(BOUNDS + index).to(tl.int64), 0), tokens)
    return bound


@triton.jit
def _sequence_of(BOUNDS: tl.tensor, token: tl.tensor, sequences: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The last sequence that starts at or before a token, or else the first."""
    if BOUNDS is None:
        found = token // length
    else:
        found = tl.zeros([], tl.int64)
        left = found + sequences
        while left > 1:
            half = left >> 1
            found = tl.where(tl.load(BOUNDS + found + half) <= token, found + half, found)
            left -= half
    return found


@triton.jit
def _zero_padding(
    out: tl.tensor, BOUNDS: tl.tensor, low: tl.tensor, high: tl.tensor, tokens: tl.tensor, sequences: tl.tensor,
    live: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    if BOUNDS is not None:
        for token in range(low, tl.minimum(high, _bound(BOUNDS, 0, tokens, 0))):
            tl.store(out + tl.cast(token, tl.int64) * WIDTH, 0.0, live)
        for token in range(tl.maximum(low, _bound(BOUNDS, sequences, tokens, 0)), high):
            tl.store(out + tl.cast(token, tl.int64) * WIDTH, 0.0, live)


@triton.jit
def _window_before(
    x: tl.tensor, INITIAL: tl.tensor, x_stride: tl.tensor, sequence: tl.tensor, seen: tl.tensor,
    col: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The inputs before `x`, which is `seen` tokens into its sequence. The oldest is left zero: no output reads it."""
    window = _zeros(col, 1)
    for tap in tl.static_range(1, TAPS):
        row = tl.load(x + (tap - TAPS) * x_stride, _only_if(seen + tap >= TAPS, live), 0.0).to(tl.float32)
        if INITIAL is not None:
            kept = tl.load(
                INITIAL + (sequence * WIDTH + col) * TAPS + seen + tap, _only_if(seen + tap < TAPS, live), 0.0
            )
            row += kept.to(tl.float32)
        window = window + (row,)
    return window


@triton.jit
def _write_final(
    X: tl.tensor, INITIAL: tl.tensor, BOUNDS: tl.tensor, FINAL: tl.tensor, program: tl.tensor,
    tokens: tl.tensor, length: tl.tensor, x_gap: tl.tensor, x_stride: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """BLOCK elements of one sequence's final state."""
    sequence, element, live = _place(program, WIDTH * TAPS, BLOCK)
    end = _bound(BOUNDS, sequence + 1, tokens, length)
    count = tl.maximum(end - _bound(BOUNDS, sequence, tokens, length), 0)
    back = TAPS - element % TAPS
    x = X + sequence * x_gap + (end - back) * x_stride + element // TAPS
    value = tl.load(x, live & (back <= count), 0.0).to(tl.float32)
    element += sequence * (WIDTH * TAPS)
    if INITIAL is not None:
        value = tl.where(back > count, tl.load(INITIAL + element + count, live & (back > count)).to(tl.float32), value)
    tl.store(FINAL + element, value, live)


@triton.jit
def _judge_bounds(BOUNDS: tl.tensor, VALID: tl.tensor, tokens: tl.tensor, sequences: tl.tensor) -> None:
    wrong = tl.zeros([256], tl.int1)
    for first in range(0, sequences, 256):
        index = first + tl.arange(0, 256)
        start = tl.load(BOUNDS + index, index < sequences, 0)
        end = tl.load(BOUNDS + index + 1, index < sequences, 0)
        wrong |= (start < 0) | (end < start) | (end > tokens)
    tl.store(VALID, 1 - tl.max(wrong.to(tl.int32), 0))


@Kernel
@triton.jit(do_not_specialize=["tokens", "length", "sequences", "run", "walkers"])
def convolution_forward(
    X: tl.tensor, WEIGHT: tl.tensor, BIAS: tl.tensor, INITIAL: tl.tensor, BOUNDS: tl.tensor,
    Y: tl.tensor, FINAL: tl.tensor, VALID: tl.tensor,
    tokens: tl.tensor, length: tl.tensor, sequences: tl.tensor, run: tl.tensor, walkers: tl.tensor,
    x_gap: tl.tensor, x_stride: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """y[t] = silu(z[t]), where z[t] = bias + Σₖ weight[k]·x[t - (TAPS - 1) + k].

    Reads x and writes y, `[tokens, WIDTH]`, once; each run also reads the TAPS - 1 rows before it. The programs after
    the first `walkers` write FINAL, `[sequences, WIDTH, TAPS]`, and a last one says in VALID whether BOUNDS is.
    """
    program = tl.program_id(0)
    if program < walkers:
        index, col, live = _place(program, WIDTH, BLOCK)
        low = index * run
        high = tl.minimum(low + run, tokens)
        weights = _load_taps(WEIGHT, 0, col, live, WIDTH, TAPS)
        bias = _load_bias(BIAS, col, live)
        sequence = _sequence_of(BOUNDS, low, sequences, length)
        start = _bound(BOUNDS, sequence, tokens, length)
        while (sequence < sequences) & (start < high):
            end = _bound(BOUNDS, sequence + 1, tokens, length)
            first = tl.maximum(low, start)
            if first < end:
                count = (tl.minimum(high, end) - first).to(tl.int32)
                x = X + sequence * x_gap + first * x_stride + col
                y = Y + first * WIDTH + col
                window = _window_before(x, INITIAL, x_stride, sequence, first - start, col, live, WIDTH, TAPS)
                for done in tl.range(0, count, ROWS, num_stages=STAGES):
                    rows = _load_rows(x + done * x_stride, x_stride, count - done, live, ROWS)
                    for row in tl.static_range(ROWS):
                        window = _slide(window, rows[row], TAPS)
                        target = y + tl.cast(done, tl.int64) * WIDTH + row * WIDTH
                        tl.store(target, _output(window, weights, bias, TAPS, SILU), _only_if(row < count - done, live))
            sequence += 1
            start = end
        _zero_padding(Y + col, BOUNDS, low, high, tokens, sequences, live, WIDTH)
    elif BOUNDS is not None and program == tl.num_programs(0) - 1:
        _judge_bounds(BOUNDS, VALID, tokens, sequences)
    elif FINAL is not None:
        _write_final(X, INITIAL, BOUNDS, FINAL, program - walkers, tokens, length, x_gap, x_stride, WIDTH, TAPS, BLOCK)


@triton.jit
def _columns(tile: tl.tensor, tap: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    window = ()
    for index in tl.static_range(TAPS):
        window = window + (tl.sum(tl.where(tap == index, tile.to(tl.float32), -0.0), 1),)
    return window


@Kernel
@triton.jit
def convolution_step(
    X: tl.tensor, WEIGHT: tl.tensor, BIAS: tl.tensor, INITIAL: tl.tensor, Y: tl.tensor, FINAL: tl.tensor,
    x_stride: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, BLOCK: tl.constexpr, PADDED_TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """`convolution_forward`, to the bit, for one token of each sequence.

    The states, `[sequences, WIDTH, TAPS]`, are most of the bytes here, so each moves once and in whole vectors.
    """
    sequence, col, live = _place(tl.program_id(0), WIDTH, BLOCK)
    tap = tl.arange(0, PADDED_TAPS)[None, :]
    element = col[:, None] * TAPS + tap
    mask = live[:, None] & (tap < TAPS)
    weights = _columns(tl.load(WEIGHT + element, mask), tap, TAPS)
    element += sequence * (WIDTH * TAPS)
    if INITIAL is None:
        window = _zeros(col, TAPS)
    else:
        window = _columns(tl.load(INITIAL + element, mask), tap, TAPS)
    window = _slide(window, tl.load(X + sequence * x_stride + col, live), TAPS)
    tl.store(Y + sequence * WIDTH + col, _output(window, weights, _load_bias(BIAS, col, live), TAPS, SILU), live)
    if FINAL is not None:
        final = tl.zeros([BLOCK, PADDED_TAPS], tl.float32)
        for index in tl.static_range(TAPS):
            final = tl.where(tap == index, window[index][:, None], final)
        tl.store(FINAL + element, final, mask)


@triton.jit
def _accumulate(sums: tl.tensor, window: tl.tensor, dz: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    """Each tap's gradient, then the bias's."""
    added = ()
    for tap in tl.static_range(TAPS):
        added = added + (tl.fma(window[tap], dz, sums[tap]),)
    return added + (sums[TAPS] + dz,)


@triton.jit
def _unmix(grads: tl.tensor, weights: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    """The gradient of the input at the oldest token of a window of dz."""
    dx = grads[0] * weights[TAPS - 1]
    for tap in tl.static_range(1, TAPS):
        dx = tl.fma(grads[tap], weights[TAPS - 1 - tap], dx)
    return dx


@Kernel
@triton.jit(do_not_specialize=["tokens", "length", "sequences", "run"])
def convolution_backward(
    X: tl.tensor, WEIGHT: tl.tensor, BIAS: tl.tensor, INITIAL: tl.tensor, BOUNDS: tl.tensor,
    DY: tl.tensor, DX: tl.tensor, PARTIALS: tl.tensor,
    tokens: tl.tensor, length: tl.tensor, sequences: tl.tensor, run: tl.tensor,
    x_gap: tl.tensor, x_stride: tl.tensor, dy_gap: tl.tensor, dy_stride: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """dz = dy·silu'(z), dx[t] = Σₖ weight[k]·dz[t + (TAPS - 1) - k], dweight[k] = Σₜ dz[t]·x[t - (TAPS - 1) + k].

    Reads x and dy and writes dx, `[tokens, WIDTH]`, once. dx trails dz by TAPS - 1 tokens, so the walk goes that far
    past its run. Each run's share of dweight, and of dbias = Σₜ dz[t], goes to `PARTIALS[run, tap or bias, WIDTH]`.
    """
    LAG: tl.constexpr = TAPS - 1
    PARTS: tl.constexpr = TAPS + (BIAS is not None)
    index, col, live = _place(tl.program_id(0), WIDTH, BLOCK)
    low = index * run
    high = tl.minimum(low + run, tokens)
    weights = _load_taps(WEIGHT, 0, col, live, WIDTH, TAPS)
    bias = _load_bias(BIAS, col, live)
    sums = _zeros(col, TAPS + 1)
    sequence = _sequence_of(BOUNDS, low, sequences, length)
    start = _bound(BOUNDS, sequence, tokens, length)
    while (sequence < sequences) & (start < high):
        end = _bound(BOUNDS, sequence + 1, tokens, length)
        first = tl.maximum(low, start)
        if first < end:
            count = (tl.minimum(high, end) - first).to(tl.int32)
            readable = (tl.minimum(high + LAG, end) - first).to(tl.int32)
            x = X + sequence * x_gap + first * x_stride + col
            dy = DY + sequence * dy_gap + first * dy_stride + col
            window = _window_before(x, INITIAL, x_stride, sequence, first - start, col, live, WIDTH, TAPS)
            grads = _zeros(col, TAPS)
            for done in tl.range(0, count + LAG, ROWS, num_stages=STAGES):
                x_rows = _load_rows(x + done * x_stride, x_stride, readable - done, live, ROWS)
                dy_rows = _load_rows(dy + done * dy_stride, dy_stride, readable - done, live, ROWS)
                for row in tl.static_range(ROWS):
                    window = _slide(window, x_rows[row], TAPS)
                    dz = _before_activation(dy_rows[row], window, weights, bias, TAPS, SILU)
                    if PARTIALS is not None:
                        sums = _accumulate(sums, window, tl.where(row < count - done, dz, 0.0), TAPS)
                    if DX is not None:
                        grads = _slide(grads, dz, TAPS)
                        owned = (done + row >= LAG) & (row - LAG < count - done)
                        target = DX + (first + done) * WIDTH + col + (row - LAG) * WIDTH
                        tl.store(target, _unmix(grads, weights, TAPS), _only_if(owned, live))
        sequence += 1
        start = end
    if PARTIALS is not None:
        for part in tl.static_range(PARTS):
            tl.store(PARTIALS + (index * PARTS + part) * WIDTH + col, sums[part], live)
    if DX is not None:
        _zero_padding(DX + col, BOUNDS, low, high, tokens, sequences, live, WIDTH)


@Kernel
@triton.jit(do_not_specialize=["tokens", "length"])
def convolution_state_backward(
    X: tl.tensor, WEIGHT: tl.tensor, BIAS: tl.tensor, INITIAL: tl.tensor, BOUNDS: tl.tensor,
    DY: tl.tensor, DFINAL: tl.tensor, DX: tl.tensor, DINITIAL: tl.tensor,
    tokens: tl.tensor, length: tl.tensor,
    x_gap: tl.tensor, x_stride: tl.tensor, dy_gap: tl.tensor, dy_stride: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Adds dfinal to the last TAPS rows of each sequence's dx, and writes dinitial, `[sequences, WIDTH, TAPS]`.

    dinitial is dx continued to the TAPS tokens before the sequence, which only its first TAPS - 1 outputs read.
    """
    sequence, col, live = _place(tl.program_id(0), WIDTH, BLOCK)
    start = _bound(BOUNDS, sequence, tokens, length)
    count = tl.maximum(_bound(BOUNDS, sequence + 1, tokens, length) - start, 0)
    state = (sequence * WIDTH + col) * TAPS
    if DINITIAL is not None:
        weights = _load_taps(WEIGHT, 0, col, live, WIDTH, TAPS)
        bias = _load_bias(BIAS, col, live)
        window = _load_taps(INITIAL, sequence, col, live, WIDTH, TAPS)
        x_rows = _load_rows(X + sequence * x_gap + start * x_stride + col, x_stride, count, live, TAPS - 1)
        dy_rows = _load_rows(DY + sequence * dy_gap + start * dy_stride + col, dy_stride, count, live, TAPS - 1)
        grads = _zeros(col, TAPS)
        for tap in tl.static_range(TAPS):
            if tap > 0:
                window = _slide(window, x_rows[tap - 1], TAPS)
                dz = _before_activation(dy_rows[tap - 1], window, weights, bias, TAPS, SILU)
                grads = _slide(grads, tl.where(tap <= count, dz, 0.0), TAPS)
            total = _unmix(grads, weights, TAPS)
            if DFINAL is not None:
                total += tl.load(DFINAL + state + tap - count, _only_if(tap >= count, live), 0.0).to(tl.float32)
            tl.store(DINITIAL + state + tap, total, live)
    if DFINAL is not None and DX is not None:
        for tap in tl.static_range(TAPS):
            dx = DX + (start + count + tap - TAPS) * WIDTH + col
            mask = _only_if(count + tap >= TAPS, live)
            tl.store(dx, tl.load(dx, mask).to(tl.float32) + tl.load(DFINAL + state + tap, mask).to(tl.float32), mask)


@Kernel
@triton.jit(do_not_specialize=["runs"])
def convolution_sum_partials(
    PARTIALS: tl.tensor, DWEIGHT: tl.tensor, DBIAS: tl.tensor, runs: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums `PARTIALS[runs, PARTS, WIDTH]` in a fixed order into `[WIDTH, TAPS]` and `[WIDTH]`, rounding once."""
    part, col, live = _place(tl.program_id(0), WIDTH, BLOCK)
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(0, runs, ROWS):
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        sums += tl.load(PARTIALS + (row * PARTS + part) * WIDTH + col[None, :], (row < runs) & live[None, :], 0.0)
    total = tl.sum(sums, 0)
    if DWEIGHT is not None:
        tl.store(DWEIGHT + col * TAPS + part, total, _only_if(part < TAPS, live))
    if DBIAS is not None:
        tl.store(DBIAS + col, total, _only_if(part == TAPS, live))
