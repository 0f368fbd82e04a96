"""Sum trees, and draws from each row of a matrix of weights. `spec` has their layout.

A row's tree leaves out the lowest level of sums, which is most of its memory. A draw adds up those that it needs.
"""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from .. import spec
from ..spec import Counter, level_sizes
from ._jit import blocks, counter_parts, kernel, launch, offsets_below, share, share_of_row, u32, u64
from .bits import divide, epoch_of_row, philox
from .race import PLACED, place_by_counting, race_rows, write_keys
from .verdicts import Verdict, reject
from .weights import BAD_WEIGHTS, load_floats

FANOUT = tl.constexpr(spec.FANOUT)
FANOUT_BITS = tl.constexpr(spec.FANOUT_BITS)
NAN = tl.constexpr(spec.NAN)

BLOCK = 128  # one for each thread: the work is a chain of loads
TILE = tl.constexpr(2048)  # weights of one row, for one warp

# Short rows take one launch, in which a warp builds a row's tree and makes 32 of its draws, or runs its race. That is
# more work for each row, which costs less than another launch would while there are not too many warps.
SHORT_ROW, SHORT_RACE, MOST_WARPS = 8192, tl.constexpr(256), 8192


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
    rows, node = divide(first + offsets_below(mine, BLOCK), nodes_at(u64(values), HEIGHT))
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


@triton.jit
def _sum_tile(level_ptr: tl.tensor, weights_ptr: tl.tensor, row: tl.tensor, first: tl.tensor, size: tl.tensor) -> None:
    """Part of a row's second level, from loads in which neighbouring threads have neighbouring weights."""
    offsets, nodes = tl.arange(0, TILE), tl.arange(0, TILE // 64)
    start, left = row * size.to(tl.int64) + first, (size.to(tl.int64) - first).to(tl.int32)
    if (start % 8 == 0) & (left >= TILE):  # loads of 16 bytes
        sums = _two_levels(load_floats(weights_ptr + start // 8 * 8 + offsets, True))
    else:
        sums = _two_levels(load_floats(weights_ptr + start + offsets, offsets < left))
    tl.store(level_ptr + first // 64 + nodes, sums, 64 * nodes < left)


@kernel
def _tiles_kernel(sums_ptr: tl.tensor, weights_ptr: tl.tensor, width: tl.uint64, size: tl.uint64) -> None:
    row, first = share_of_row(size, TILE)
    _sum_tile(sums_ptr + row * width.to(tl.int64), weights_ptr, row, first, size)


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


@triton.jit
def _finish_tree(level_ptr: tl.tensor, size: tl.tensor, height: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Add up one row's levels above the second."""
    level = tl.full([], 2, tl.int64)
    while level < height.to(tl.int64):
        below, done = nodes_at(size.to(tl.int64), level), tl.zeros([], tl.int64)
        while done * FANOUT < below:
            own = done + tl.arange(0, BLOCK)
            tl.store(level_ptr + below + own, value_of(level_ptr, below, own, 1), own * FANOUT < below)
            done += BLOCK
        tl.debug_barrier()
        level, level_ptr = level + 1, level_ptr + below


@kernel
def _row_draws_kernel(
    out_ptr: tl.tensor, word_ptr: tl.tensor, sums_ptr: tl.tensor, keys_ptr: tl.tensor, weights_ptr: tl.tensor,
    counter_ptr: tl.tensor, counter: tl.uint64, waits: tl.uint64, shared: tl.uint64, drawn: tl.uint64, count: tl.uint64,
    size: tl.uint64, width: tl.uint64, height: tl.uint64, key: tl.uint64, race_key: tl.uint64, built: tl.uint64,
    SHORT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's tree gives `drawn` of its `count` draws. With `keys_ptr`, its race then gives the rest.

    Unless the trees are `built`, each program has one row, and builds what is missing of its tree: all of it if the
    row is SHORT. Programs of one row write the same sums. `shared` is the draws that neighbouring programs share.
    """
    row, first = share_of_row(shared, BLOCK)
    level_ptr = sums_ptr + row * width.to(tl.int64)
    if SHORT:
        done = tl.zeros([], tl.int64)
        while done < size.to(tl.int64):
            _sum_tile(level_ptr, weights_ptr, row, done, size)
            done += TILE
        tl.debug_barrier()
    if built == 0:
        _finish_tree(level_ptr, size, height, BLOCK)
    mine = tl.minimum(u64(shared) - u64(first), BLOCK).to(tl.int32)
    rows, number = divide(u64(first) + offsets_below(mine, BLOCK), u64(drawn))  # spare elements store the same
    rows += u64(row)
    root_ptr = sums_ptr + ((rows + 1) * u64(width) - 1).to(tl.int64)
    root, bits = tl.load(root_ptr), philox(u64(key), number, epoch_of_row(counter_ptr, counter, rows))[0]
    reject((word_ptr, waits), tl.min(((root > 0) & (root - root == 0)).to(tl.int32)) == 0, BAD_WEIGHTS)
    found = descend(root_ptr, weights_ptr + (rows * u64(size)).to(tl.int64), size, height, bits, 1)
    if keys_ptr is None:
        tl.store(out_ptr + (rows * u64(drawn) + number).to(tl.int64), found)
    else:
        keys_ptr, weights_ptr = keys_ptr + row * SHORT_RACE, weights_ptr + row * size.to(tl.int64)
        write_keys(
            keys_ptr, weights_ptr, size, race_key, epoch_of_row(counter_ptr, counter, row), tl.max(u32(found)), BLOCK
        )
        placed = 0
        while placed < size.to(tl.int32):
            place_by_counting(out_ptr + row * count.to(tl.int64), (word_ptr, waits), keys_ptr, placed, size, count)
            placed += PLACED


def _start_trees(sums: torch.Tensor, weights: torch.Tensor, levels: Sequence[int], whole: bool) -> None:
    """The second level of each, or the `whole`, with a launch for each level."""
    (rows, size), width, start = weights.shape, sums.shape[1], 0
    if size >= TILE.value // 4:
        launch(_tiles_kernel, rows * blocks(size, TILE.value), sums, weights, width, size, num_warps=1)
    else:
        lowest = rows * levels[0]
        launch(_level_kernel, blocks(lowest, BLOCK), sums, weights, lowest, width, 0, size, 0, size, 2, BLOCK)
    for below, nodes in itertools.pairwise(levels) if whole else ():
        arguments = rows * nodes, width, start + below, width, start, below, 1, BLOCK
        launch(_level_kernel, blocks(rows * nodes, BLOCK), sums, sums, *arguments)
        start += below


def row_draws(
    weights: torch.Tensor,
    count: int,
    replacement: bool,
    key: int,
    race_key: int,
    counter: Counter,
    waits: bool = True,
    totals: torch.Tensor | None = None,
) -> tuple[torch.Tensor, bool]:
    """`count` draws from each row of a matrix. The arguments are described at the CPU twin."""
    rows, size = weights.shape
    levels, drawn = level_sizes(size)[1:] or (1,), count if replacement else 1
    sums = weights.new_empty(rows, width := sum(levels), dtype=torch.float64)
    verdict = Verdict(out := weights.new_empty(rows, count, dtype=torch.int64), waits)
    short, built = size <= SHORT_ROW and rows * -(-drawn // 32) <= MOST_WARPS, False
    if not short:
        # A program for each row saves a launch for each level, where it has neither too much to do nor too little.
        built = drawn > BLOCK or size > 2**20 or rows > max(size, 1024)
        _start_trees(sums, weights, levels, built)
    keys = out.new_empty(rows, SHORT_RACE.value) if drawn < count and short and size <= SHORT_RACE.value else None
    firsts = out.new_empty(rows, 1) if drawn < count and keys is None else out
    block, shared = 32 if short else BLOCK, rows * drawn if built else drawn
    tensors = firsts, verdict.word, sums, keys, weights, *counter_parts(counter)
    numbers = verdict.waits, shared, drawn, count, size, width, len(levels) + 1, key, race_key, int(built)
    programs = (1 if built else rows) * -(-shared // block)
    launch(_row_draws_kernel, programs, *tensors, *numbers, short, block, num_warps=block // 32)
    if firsts is not out:
        race_rows(out, verdict, weights, firsts, race_key, counter)
    if totals is not None:
        totals.copy_(sums[:, -1])
    return out, verdict.good()
