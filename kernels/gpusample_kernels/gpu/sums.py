"""Sum trees: draws from each row of a matrix of weights, and from priorities that change. `spec` has their layout."""

import torch
import triton
import triton.language as tl

from .. import spec
from ..spec import level_sizes
from ._jit import blocks, kernel, lanes, launch, share, store, u64
from .bits import divide, philox
from .race import race_rows
from .weights import load_weights

FANOUT = tl.constexpr(spec.FANOUT)
FANOUT_BITS = tl.constexpr(spec.FANOUT_BITS)
NAN = tl.constexpr(spec.NAN)
LARGEST_PRIORITY = tl.constexpr(spec.LARGEST_PRIORITY)
BAD_INDEX = tl.constexpr(spec.BAD_INDEX)
BAD_PRIORITY = tl.constexpr(spec.BAD_PRIORITY)
NO_PRIORITY = tl.constexpr(spec.NO_PRIORITY)

BLOCK = 128  # one for each thread: the work is a chain of loads
UPDATE_BLOCK = 256


@triton.jit
def _nodes(size: tl.tensor, level: tl.tensor) -> tl.tensor:
    """At that height above `size` leaves."""
    return ((size - 1) >> (FANOUT_BITS * level)) + 1


@triton.jit
def _children(values_ptr: tl.tensor, parent: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a node's children start, and how many nodes their level has from there on."""
    return values_ptr + parent * FANOUT, (count - parent * FANOUT).to(tl.int32)


@triton.jit
def _sum_of(values_ptr: tl.tensor, parent: tl.tensor, count: tl.tensor) -> tl.tensor:
    """NaN if any child is negative, which then spoils the root too."""
    children_ptr, left = _children(values_ptr, parent, count)
    total, nan = tl.zeros(parent.shape, tl.float64), tl.full([], NAN, tl.int64).to(tl.float64, bitcast=True)
    for number in tl.static_range(FANOUT):
        value = tl.load(children_ptr + number, mask=number < left, other=0.0).to(tl.float64)
        total += tl.where(value < 0, nan, value)
    return total


@kernel
def _level_kernel(
    sums_ptr: tl.tensor, children_ptr: tl.tensor, count: tl.uint64, width: tl.uint64, place: tl.uint64,
    stride: tl.uint64, start: tl.uint64, children: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One level of every row's tree. A row's `children` are `stride` after the last row's, from `start` on."""
    first, mine = share(count, BLOCK)
    rows, parent = divide(first + lanes(mine, BLOCK), (u64(children) + (FANOUT - 1)) >> FANOUT_BITS)
    below_ptr = children_ptr + (rows * u64(stride) + u64(start)).to(tl.int64)
    total = _sum_of(below_ptr, parent.to(tl.int64), children.to(tl.int64))
    tl.store(sums_ptr + (rows * u64(width) + u64(place) + parent).to(tl.int64), total, mask=tl.arange(0, BLOCK) < mine)


@triton.jit
def _step(
    values_ptr: tl.tensor, count: tl.tensor, node: tl.tensor, target: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    children_ptr, left = _children(values_ptr, node, count)
    child, running, before = tl.zeros_like(left), tl.zeros_like(target), tl.zeros_like(target)
    for number in tl.static_range(FANOUT):
        value = tl.load(children_ptr + number, mask=number < left, other=0.0).to(tl.float64)
        chosen = (value > 0) & (running <= target)
        child, before = tl.where(chosen, number, child), tl.where(chosen, running, before)
        running += value * scale
    return node * FANOUT + child, target - before


@triton.jit
def _descend(
    root_ptr: tl.tensor, leaves_ptr: tl.tensor, size: tl.tensor, height: tl.tensor, bits: tl.tensor
) -> tl.tensor:
    total, one = tl.load(root_ptr), tl.full([], 1.0, tl.float64)
    scale = tl.where(total < tl.full([], 2.0**-500, tl.float64), tl.full([], 2.0**500, tl.float64), one)
    target = (bits >> 12).to(tl.float64) * tl.full([], 2.0**-52, tl.float64) * (total * scale)
    node, level, back = tl.zeros(bits.shape, tl.int64), height.to(tl.int64) - 1, tl.zeros([], tl.int64)
    while level > 0:
        count = _nodes(size.to(tl.int64), level)
        back += count
        node, target = _step(root_ptr - back, count, node, target, scale)
        level -= 1
    return _step(leaves_ptr, size.to(tl.int64), node, target, scale)[0]


@kernel
def _row_draws_kernel(
    out_ptr: tl.tensor, sums_ptr: tl.tensor, weights_ptr: tl.tensor, total: tl.uint64, count: tl.uint64,
    size: tl.uint64, width: tl.uint64, height: tl.uint64, key: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(total, BLOCK)
    rows, number = divide(first + lanes(mine, BLOCK), u64(count))
    root_ptr = sums_ptr + ((rows + 1) * u64(width) - 1).to(tl.int64)
    leaves_ptr, bits = weights_ptr + (rows * u64(size)).to(tl.int64), philox(u64(key), number, rows)[0]
    store(out_ptr, first, mine, _descend(root_ptr, leaves_ptr, size, height, bits), BLOCK)


def row_draws(
    weights: torch.Tensor, count: int, replacement: bool, key: int, race_key: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """`count` draws from each row of a matrix, and the rows' sums. The results are described at the CPU twin."""
    (rows, size), raced = weights.shape, count > 1 and not replacement
    levels = level_sizes(size)
    sums = torch.empty(rows, width := sum(levels), dtype=torch.float64, device=weights.device)
    source, below, place = weights, (size, 0, size), 0
    for nodes in levels:
        launch(_level_kernel, blocks(rows * nodes, BLOCK), sums, source, rows * nodes, width, place, *below, BLOCK)
        source, below, place = sums, (width, place, nodes), place + nodes
    drawn = torch.empty(rows, 1 if raced else count, dtype=torch.int64, device=weights.device)
    arguments = drawn.numel(), drawn.shape[1], size, width, len(levels), key, BLOCK
    launch(_row_draws_kernel, blocks(drawn.numel(), BLOCK), drawn, sums, weights, *arguments)
    return race_rows(weights, drawn, count, race_key) if raced else drawn, sums[:, -1]


@triton.jit
def _report(status_ptr: tl.tensor, fault: tl.tensor, place: tl.tensor, value: tl.tensor) -> None:
    first = tl.load(status_ptr + 1) == 0
    tl.debug_barrier()  # every thread has read it
    tl.store(status_ptr + 1, fault, mask=first)
    tl.store(status_ptr + 2, place, mask=first)
    tl.store(status_ptr + 3, value, mask=first)


@triton.jit
def _tile(
    indices_ptr: tl.tensor, priorities_ptr: tl.tensor, first: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    mask, mine = first + tl.arange(0, BLOCK) < count, tl.minimum(count - first, BLOCK)
    indices = tl.load(indices_ptr + first + tl.arange(0, BLOCK), mask=mask, other=0)
    return indices, load_weights(priorities_ptr, first, mine, BLOCK), mask


@kernel
def _update_kernel(
    tree_ptr: tl.tensor, status_ptr: tl.tensor, indices_ptr: tl.tensor, priorities_ptr: tl.tensor,
    count: tl.uint64, size: tl.uint64, height: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program, whose barriers order the levels. Several programs would need a launch for each level."""
    end, places, bits_ptr = count.to(tl.int64), tl.arange(0, BLOCK), tree_ptr.to(tl.pointer_type(tl.int64))
    first, bad = tl.zeros([], tl.int64), end
    while first < end:
        indices, bits, _ = _tile(indices_ptr, priorities_ptr, first, end, BLOCK)
        wrong = (u64(indices) >= u64(size)) | (bits > tl.full([], LARGEST_PRIORITY, tl.uint64))
        bad = tl.minimum(bad, tl.min(tl.where(wrong, first + places, end)))
        first += BLOCK
    if bad < end:
        index, priority = tl.load(indices_ptr + bad), tl.load(priorities_ptr + bad).to(tl.float64)
        outside = u64(index) >= u64(size)
        value = tl.where(outside, index, priority.to(tl.int64, bitcast=True))
        _report(status_ptr, tl.where(outside, BAD_INDEX, BAD_PRIORITY).to(tl.int64), bad, value)
    first = tl.where(bad < end, end, 0)
    while first < end:
        node, bits, mask = _tile(indices_ptr, priorities_ptr, first, end, BLOCK)
        mask &= u64(node) < u64(size)  # in case another stream has changed them since
        ticket = -1 - places.to(tl.int64)  # below any priority's bits, and least for the last of a repeated index
        tl.atomic_min(bits_ptr + node, ticket, mask=mask)
        tl.debug_barrier()
        mask &= tl.load(bits_ptr + node, mask=mask, volatile=True) == ticket
        tl.debug_barrier()
        tl.store(bits_ptr + node, bits.to(tl.int64), mask=mask)
        level, start = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
        while level < height.to(tl.int64):
            tl.debug_barrier()
            below, node = _nodes(size.to(tl.int64), level), tl.where(mask, node >> FANOUT_BITS, 0)
            tl.store(tree_ptr + start + below + node, _sum_of(tree_ptr + start, node, below), mask=mask)
            level, start = level + 1, start + below
        tl.debug_barrier()
        first += BLOCK


def update_priorities(
    tree: torch.Tensor, status: torch.Tensor, size: int, positions: torch.Tensor, weights: torch.Tensor
) -> None:
    """Give the leaves at `positions` those weights; the last wins. If any is bad, change none, and report it."""
    arguments = len(positions), size, len(level_sizes(size)), UPDATE_BLOCK
    launch(_update_kernel, 1, tree, status, positions, weights, *arguments, num_warps=UPDATE_BLOCK // 32)


@kernel
def _priority_draws_kernel(
    out_ptr: tl.tensor, shares_ptr: tl.tensor, tree_ptr: tl.tensor, status_ptr: tl.tensor,
    count: tl.uint64, size: tl.uint64, root: tl.uint64, height: tl.uint64, key: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    number, root_ptr = u64(tl.load(status_ptr)) + first + lanes(mine, BLOCK), tree_ptr + root.to(tl.int64)
    node = _descend(root_ptr, tree_ptr, size, height, philox(u64(key), number, tl.zeros_like(number))[0])
    store(out_ptr, first, mine, node, BLOCK)
    store(shares_ptr, first, mine, tl.load(tree_ptr + node) / tl.load(root_ptr), BLOCK)


@kernel
def _count_kernel(status_ptr: tl.tensor, tree_ptr: tl.tensor, count: tl.uint64, root: tl.uint64) -> None:
    """The count is kept on the device, so that a CUDA graph draws anew each time that it is replayed."""
    drawn, zero = tl.load(status_ptr), tl.zeros([], tl.int64)
    if tl.load(tree_ptr + root.to(tl.int64)) > 0:
        tl.store(status_ptr, drawn + count.to(tl.int64))
    else:
        _report(status_ptr, zero + NO_PRIORITY, zero, zero)


def priority_draws(
    out: torch.Tensor, shares: torch.Tensor, tree: torch.Tensor, status: torch.Tensor, size: int, key: int
) -> None:
    """The next draws and their probabilities. They are counted in `status`, unless all priorities are 0."""
    arguments = len(out), size, len(tree) - 1, len(level_sizes(size)), key, BLOCK
    launch(_priority_draws_kernel, blocks(len(out), BLOCK), out, shares, tree, status, *arguments)
    launch(_count_kernel, 1, status, tree, len(out), len(tree) - 1, num_warps=1)
