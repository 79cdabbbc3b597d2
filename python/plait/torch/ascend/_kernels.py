"""Triton kernels for Ascend. The blocks take the tasks in turn, so any number of them will do."""

# Triton reads the annotations, and takes only constexpr.
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202

import triton
import triton.language as tl


@triton.jit
def blend(
    x, comb, y, post, out, tokens, sources, targets, width, comb_stride, post_stride,
    X_TERM: tl.constexpr, HAS_Y: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """out[j] = the sum of comb[i, j] * x[i], or x[j], or neither; plus perhaps post[j] * y."""
    tiles, groups = tl.cdiv(width, TILE), tl.cdiv(targets, GROUP)
    for task in range(tl.program_id(0), tokens * groups * tiles, tl.num_programs(0)):
        token = tl.cast(task // (groups * tiles), tl.int64)
        own = task // tiles % groups * GROUP + tl.arange(0, GROUP)
        columns = task % tiles * TILE + tl.arange(0, TILE)
        is_own, is_column = own < targets, columns < width
        places = (token * targets + own[:, None]) * width + columns[None, :]
        is_inside = is_own[:, None] & is_column[None, :]
        total = tl.zeros((GROUP, TILE), tl.float32)
        if X_TERM == "identity":
            total = tl.load(x + places, is_inside, 0).to(tl.float32)
        if X_TERM == "comb":
            for source in range(sources):
                row = tl.load(x + (token * sources + source) * width + columns, is_column, 0)
                weights = tl.load(comb + token * comb_stride + source * targets + own, is_own, 0)
                total += weights[:, None] * row.to(tl.float32)[None, :]
        if HAS_Y:
            update = tl.load(y + token * width + columns, is_column, 0).to(tl.float32)
            total += tl.load(post + token * post_stride + own, is_own, 0)[:, None] * update[None, :]
        tl.store(out + places, total.to(out.dtype.element_ty), is_inside)


@triton.jit
def multiply_slices(
    a, b, sums, m, n, k, depth,
    TRANSPOSE_A: tl.constexpr, TRANSPOSE_B: tl.constexpr, WIDENS_A: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """sums[s] = a @ b, over the s-th slice of K. `depth` is a slice's, and a multiple of STEP."""
    down, across = tl.cdiv(m, TILE), tl.cdiv(n, TILE)
    for task in range(tl.program_id(0), tl.cdiv(k, depth) * down * across, tl.num_programs(0)):
        part = task // (down * across)
        rows = tl.cast(task // across % down * TILE, tl.int64) + tl.arange(0, TILE)[:, None]
        columns = tl.cast(task % across * TILE, tl.int64) + tl.arange(0, TILE)[None, :]
        total = tl.zeros((TILE, TILE), tl.float32)
        for first in range(part * depth, tl.minimum((part + 1) * depth, k), STEP):
            along = tl.cast(first, tl.int64) + tl.arange(0, STEP)
            in_a = along[None, :] * m + rows if TRANSPOSE_A else rows * k + along[None, :]
            in_b = columns * k + along[:, None] if TRANSPOSE_B else along[:, None] * n + columns
            left = tl.load(a + in_a, (rows < m) & (along[None, :] < k), 0)
            right = tl.load(b + in_b, (along[:, None] < k) & (columns < n), 0)
            if WIDENS_A:
                left = left.to(tl.float32)
            total = tl.dot(left, right, total)
        places = (tl.cast(part, tl.int64) * m + rows) * n + columns
        tl.store(sums + places, total, (rows < m) & (columns < n))


@triton.jit
def add_slices(sums, bias, out, slices, m, n, HAS_BIAS: tl.constexpr, TILE: tl.constexpr):
    """In order, and then the bias."""
    tiles = tl.cdiv(n, TILE)
    for task in range(tl.program_id(0), m * tiles, tl.num_programs(0)):
        row = tl.cast(task // tiles, tl.int64)
        columns = task % tiles * TILE + tl.arange(0, TILE)
        total = tl.zeros((TILE,), tl.float32)
        for part in range(slices):
            total += tl.load(
                sums + (tl.cast(part, tl.int64) * m + row) * n + columns, columns < n, 0
            )
        if HAS_BIAS:
            total += tl.load(bias + columns, columns < n, 0)
        tl.store(out + row * n + columns, total.to(out.dtype.element_ty), columns < n)


@triton.jit
def _sinkhorn(logits, is_inside, eps, iterations, HAS_EPS: tl.constexpr):
    """The padding is a block of its own on the diagonal, so that no line sums to zero."""
    logits = logits - tl.max(logits, 1)[:, None]
    sums = tl.sum(tl.exp(logits), 1)[:, None]
    if not HAS_EPS:  # or a whole column could underflow
        logits = logits - tl.max(logits, 0)[None, :]
    matrix = tl.exp(logits) / sums + is_inside * eps
    matrix = matrix / (tl.sum(matrix, 0)[None, :] + eps)
    for _ in range(1, iterations):
        matrix = matrix / (tl.sum(matrix, 1)[:, None] + eps)
        matrix = matrix / (tl.sum(matrix, 0)[None, :] + eps)
    return matrix


@triton.jit
def gates(
    x, projection, scale, base, pre, post, comb, tokens, values, rows,
    iterations, eps, pre_eps, inner_eps, outer_eps, post_gain, post_eps, limit,
    N: tl.constexpr, PADDED: tl.constexpr, COMB: tl.constexpr, HAS_EPS: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """From fn times a token's streams to its pre, post and comb."""
    streams = tl.arange(0, PADDED)
    is_stream = streams < N
    for task in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(task, tl.int64)
        squares = tl.zeros((TILE,), tl.float32)
        for first in range(0, values, TILE):
            columns = first + tl.arange(0, TILE)
            some = tl.load(x + token * values + columns, columns < values, 0).to(tl.float32)
            squares += some * some
        # A token of zeros stays zeros, even with no eps.
        divisor = tl.maximum(tl.sqrt(tl.sum(squares, 0) / values + inner_eps) + outer_eps, 1e-30)
        own = projection + token * rows

        logit = tl.load(own + streams, is_stream, 0) / divisor * tl.load(scale)
        gate = tl.sigmoid(logit + tl.load(base + streams, is_stream, 0))
        tl.store(pre + token * N + streams, gate + pre_eps, is_stream)
        logit = tl.load(own + N + streams, is_stream, 0) / divisor * tl.load(scale + 1)
        gate = tl.sigmoid(logit + tl.load(base + N + streams, is_stream, 0))
        tl.store(post + token * N + streams, post_gain * gate + post_eps, is_stream)

        if COMB != "identity":
            entries = streams[:, None] * N + streams[None, :]
            is_entry = is_stream[:, None] & is_stream[None, :]
            logits = tl.load(own + 2 * N + entries, is_entry, 0) / divisor * tl.load(scale + 2)
            logits += tl.load(base + 2 * N + entries, is_entry, 0)
            logits = tl.where(logits > limit, limit, tl.where(logits < -limit, -limit, logits))
            if COMB == "sinkhorn_transposed":
                logits = tl.trans(logits)
            real = is_stream.to(tl.float32)
            logits = tl.where(real[:, None] == real[None, :], logits, -float("inf"))
            matrix = _sinkhorn(logits, real[:, None] * real[None, :], eps, iterations, HAS_EPS)
            if COMB == "sinkhorn_by_target":
                matrix = tl.trans(matrix)
            tl.store(comb + token * N * N + entries, matrix, is_entry)
