"""Sum trees, and draws from each row of a matrix of weights. `spec` has their layout.

A row's tree leaves out the lowest level of sums, which is most of its memory. A draw adds up those that it needs.
"""

import itertools

import torch
import triton
import triton.language as tl

from .. import spec
from ..spec import Counter, level_sizes
from ._jit import blocks, counter_parts, kernel, lanes, launch, read_counter, share, share_of_row, u64
from .bits import divide, philox
from .race import race_rows
from .weights import load_floats

FANOUT = tl.constexpr(spec.FANOUT)
FANOUT_BITS = tl.constexpr(spec.FANOUT_BITS)
NAN = tl.constexpr(spec.NAN)

BLOCK = 128  # one for each thread: the work is a chain of loads
TILE = 2048  # weights of one row, for one warp


@triton.jit
def nodes_at(size: tl.tensor, level: tl.tensor) -> tl.tensor:
    """At that height above `size` leaves."""
    return ((size - 1) >> (FANOUT_BITS * level)) + 1


@triton.jit
def _nan_unless(good: tl.tensor, total: tl.tensor) -> tl.tensor:
    """A negative weight makes its sum NaN, which then spoils the root too."""
    return tl.where(good, total, tl.full([], NAN, tl.int64).to(tl.float64, bitcast=True))


@triton.jit
def value_of(values_ptr: tl.tensor, count: tl.tensor, node: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    """That of a node HEIGHT levels above `count` stored values."""
    first = node << (FANOUT_BITS * HEIGHT)
    return _value(values_ptr + first, (count - first).to(tl.int32), 0, HEIGHT)


@triton.jit
def _stored(first_ptr: tl.tensor, left: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    value = load_floats(first_ptr + NUMBER, left > NUMBER)
    return _nan_unless(value >= 0, value.to(tl.float64))


@triton.jit
def _parent(first_ptr: tl.tensor, left: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    total = _stored(first_ptr, left, NUMBER * FANOUT)
    for child in tl.static_range(1, FANOUT):
        total += _stored(first_ptr, left, NUMBER * FANOUT + child)
    return total


@triton.jit
def _value(first_ptr: tl.tensor, left: tl.tensor, NUMBER: tl.constexpr, HEIGHT: tl.constexpr) -> tl.tensor:
    """The NUMBER-th node at that height over the `left` values from `first_ptr` on."""
    tl.static_assert(HEIGHT <= 2)
    if HEIGHT == 0:
        total = _stored(first_ptr, left, NUMBER)
    elif HEIGHT == 1:
        total = _parent(first_ptr, left, NUMBER)
    else:
        total = _parent(first_ptr, left, NUMBER * FANOUT)
        for child in tl.static_range(1, FANOUT):
            total += _parent(first_ptr, left, NUMBER * FANOUT + child)
    return total


@kernel
def _level_kernel(
    sums_ptr: tl.tensor, values_ptr: tl.tensor, count: tl.uint64, width: tl.uint64, place: tl.uint64,
    stride: tl.uint64, start: tl.uint64, values: tl.uint64, HEIGHT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One level of every row's tree. A row's `values` are `stride` after the last row's, from `start` on."""
    first, mine = share(count, BLOCK)
    rows, node = divide(first + lanes(mine, BLOCK), nodes_at(u64(values), HEIGHT))
    below_ptr = values_ptr + (rows * u64(stride) + u64(start)).to(tl.int64)
    total = value_of(below_ptr, values.to(tl.int64), node.to(tl.int64), HEIGHT)
    tl.store(sums_ptr + (rows * u64(width) + u64(place) + node).to(tl.int64), total, mask=tl.arange(0, BLOCK) < mine)


@triton.jit
def _fold(values: tl.tensor) -> tl.tensor:
    """The sums of each eight, from left to right. `tl.sum` would choose its own order."""
    even, odd = tl.split(tl.reshape(values, [values.shape[0] // FANOUT, 2, 2, 2]))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    v0, v4 = tl.split(a)
    v1, v5 = tl.split(b)
    v2, v6 = tl.split(c)
    v3, v7 = tl.split(d)
    return v0.to(tl.float64) + v1 + v2 + v3 + v4 + v5 + v6 + v7


@triton.jit
def _two_levels(weights: tl.tensor) -> tl.tensor:
    return _nan_unless(~(tl.min(weights) < 0), _fold(_fold(weights)))


@kernel
def _tiles_kernel(
    sums_ptr: tl.tensor, weights_ptr: tl.tensor, width: tl.uint64, size: tl.uint64, TILE: tl.constexpr
) -> None:
    """The second level of long rows, from loads in which neighbouring threads have neighbouring weights."""
    row, first = share_of_row(size, TILE)
    offsets = tl.arange(0, TILE)
    start, left = row * size.to(tl.int64) + first, (size.to(tl.int64) - first).to(tl.int32)
    if (start % 8 == 0) & (left >= TILE):  # loads of 16 bytes
        sums = _two_levels(load_floats(weights_ptr + start // 8 * 8 + offsets, True))
    else:
        sums = _two_levels(load_floats(weights_ptr + start + offsets, offsets < left))
    nodes = tl.arange(0, TILE // 64)
    tl.store(sums_ptr + row * width.to(tl.int64) + first // 64 + nodes, sums, 64 * nodes < left)


@triton.jit
def _step(
    values_ptr: tl.tensor, count: tl.tensor, node: tl.tensor, target: tl.tensor, scale: tl.tensor, HEIGHT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """To a child, which is HEIGHT levels above `count` stored values."""
    first = node << (FANOUT_BITS * (HEIGHT + 1))
    first_ptr, left = values_ptr + first, (count - first).to(tl.int32)
    child, running, before = tl.zeros_like(left), tl.zeros_like(target), tl.zeros_like(target)
    for number in tl.static_range(FANOUT):
        value = _value(first_ptr, left, number, HEIGHT)
        chosen = (value > 0) & (running <= target)
        child, before = tl.where(chosen, number, child), tl.where(chosen, running, before)
        running += value * scale
    return node * FANOUT + child, target - before


@triton.jit
def descend(
    root_ptr: tl.tensor, leaves_ptr: tl.tensor, size: tl.tensor, height: tl.tensor, bits: tl.tensor, GAP: tl.constexpr
) -> tl.tensor:
    """To a leaf. The lowest GAP levels of sums are not stored."""
    total, one = tl.load(root_ptr), tl.full([], 1.0, tl.float64)
    scale = tl.where(total < tl.full([], 2.0**-500, tl.float64), tl.full([], 2.0**500, tl.float64), one)
    target = (bits >> 12).to(tl.float64) * tl.full([], 2.0**-52, tl.float64) * (total * scale)
    node, level, back = tl.zeros(bits.shape, tl.int64), height.to(tl.int64) - 1, tl.zeros([], tl.int64)
    while level > GAP:
        count = nodes_at(size.to(tl.int64), level)
        back += count
        node, target = _step(root_ptr - back, count, node, target, scale, 0)
        level -= 1
    for above in tl.static_range(GAP, -1, -1):
        node, target = _step(leaves_ptr, size.to(tl.int64), node, target, scale, above)
    return node


@kernel
def _row_draws_kernel(
    out_ptr: tl.tensor, totals_ptr: tl.tensor, sums_ptr: tl.tensor, weights_ptr: tl.tensor, counter_ptr: tl.tensor,
    counter: tl.uint64, total: tl.uint64, count: tl.uint64, each: tl.uint64, size: tl.uint64, width: tl.uint64,
    built: tl.uint64, height: tl.uint64, key: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program makes `each` draws. If the trees are not `built` to their height, it has one row, and finishes that."""
    level, level_ptr = built.to(tl.int64), sums_ptr + tl.program_id(0).to(tl.int64) * width.to(tl.int64)
    while level < height.to(tl.int64):
        below, node = nodes_at(size.to(tl.int64), level), tl.arange(0, BLOCK).to(tl.int64)
        done = tl.zeros([], tl.int64)
        while done * FANOUT < below:
            own = done + node
            tl.store(level_ptr + below + own, value_of(level_ptr, below, own, 1), own * FANOUT < below)
            done += BLOCK
        tl.debug_barrier()
        level, level_ptr = level + 1, level_ptr + below
    first = u64(tl.program_id(0)) * u64(each)
    places = first + lanes(tl.minimum(u64(total) - first, u64(each)).to(tl.int32), BLOCK)  # spare lanes store the same
    rows, number = divide(places, u64(count))
    root_ptr = sums_ptr + ((rows + 1) * u64(width) - 1).to(tl.int64)
    leaves_ptr = weights_ptr + (rows * u64(size)).to(tl.int64)
    bits = philox(u64(key), number, (read_counter(counter_ptr, counter) << 32) + rows)[0]
    tl.store(out_ptr + places.to(tl.int64), descend(root_ptr, leaves_ptr, size, height, bits, 1))
    root = tl.load(root_ptr)
    tl.store(totals_ptr + rows.to(tl.int64), tl.where(root - root == 0, root, 0.0), number == 0)


def row_draws(
    weights: torch.Tensor, count: int, replacement: bool, key: int, race_key: int, counter: Counter
) -> tuple[torch.Tensor, torch.Tensor]:
    """`count` draws from each row of a matrix, and the rows' sums. That of a bad row is given as 0."""
    rows, size = weights.shape
    levels, drawn = level_sizes(size)[1:] or [1], count if replacement else 1
    sums = weights.new_empty(rows, width := sum(levels), dtype=torch.float64)
    totals, lowest = sums.new_empty(rows), rows * levels[0]
    if size >= TILE // 4:
        launch(_tiles_kernel, rows * -(-size // TILE), sums, weights, width, size, TILE, num_warps=1)
    else:
        launch(_level_kernel, blocks(lowest, BLOCK), sums, weights, lowest, width, 0, size, 0, size, 2, BLOCK)
    # A program for each row saves a launch for each level, where it has neither too much to do nor too little.
    height, by_row, start = len(levels) + 1, drawn <= BLOCK and size <= 2**20 and rows <= max(size, 1024), 0
    for below, nodes in () if by_row else itertools.pairwise(levels):
        arguments = rows * nodes, width, start + below, width, start, below, 1, BLOCK
        launch(_level_kernel, blocks(rows * nodes, BLOCK), sums, sums, *arguments)
        start += below
    out, each = weights.new_empty(rows, drawn, dtype=torch.int64), drawn if by_row else BLOCK
    numbers = rows * drawn, drawn, each, size, width, 2 if by_row else height, height, key, BLOCK
    launch(_row_draws_kernel, -(-rows * drawn // each), out, totals, sums, weights, *counter_parts(counter), *numbers)
    if drawn < count:
        out, good = race_rows(weights, out, count, race_key, counter)
        totals *= good
    return out, totals
