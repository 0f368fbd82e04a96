"""Sum trees: draws from each row of a matrix of weights, and from priorities that change. `spec` has their layout."""

import torch
from numba import float64, uint64

from .. import spec
from ..spec import FANOUT, FANOUT_BITS, INFINITY, NAN, ONE, TINY, Counter, tree_size
from ._jit import Buffer, after, buffer, counter_parts, epoch_of_row, get, helper, kernel, put, store, take
from ._vectors import Vector, any_of, arange, as_bits, as_float, element, minimum, read, where, write
from .bits import philox
from .race import race_rows
from .weights import WIDTH, decode, load_weights, widened


@helper
def _nodes(size: int, level: int) -> int:
    """At that height above `size` leaves."""
    return ((size - uint64(1)) >> (uint64(FANOUT_BITS) * level)) + uint64(1)


@helper
def _height(size: int) -> tuple[int, int]:
    """That of the root, and its place among the sums."""
    level, place = uint64(1), uint64(0)
    while _nodes(size, level) > 1:
        level, place = level + uint64(1), place + _nodes(size, level)
    return level, place


@helper
def _add_level(parents: Buffer, children: Buffer) -> None:
    for first in range(uint64(0), children[1], uint64(WIDTH)):
        bits = load_weights(children, first)
        values = as_float(where(bits > INFINITY, NAN, bits))  # so a negative weight spoils its root too
        for group in range(WIDTH // FANOUT):
            total, parent = 0.0, (first >> uint64(FANOUT_BITS)) + uint64(group)
            for child in range(FANOUT):
                total += element(values, group * FANOUT + child)
            if parent < parents[1]:
                put(parents, parent, as_bits(total))


@kernel
def _build_kernel(sums: Buffer, totals: Buffer, weights: Buffer, size: int) -> None:
    height, root = _height(size)
    for row in range(weights[1] // size):
        children = weights[0] + row * size * weights[2], size, weights[2]
        address = after(sums, row * (root + uint64(1)))[0]
        for level in range(uint64(1), height + uint64(1)):
            parents = address, _nodes(size, level), uint64(8)
            _add_level(parents, children)
            children, address = parents, address + parents[1] * uint64(8)
        put(totals, row, where(get(children, 0) < INFINITY, get(children, 0), 0))


@helper
def _step(
    values: Buffer, starts: Vector, count: int, node: Vector, target: Vector, scale: Vector
) -> tuple[Vector, Vector]:
    """To a child, in a level of `count` nodes."""
    first = node = node << FANOUT_BITS
    running = before = as_float(node & 0)
    ragged = any_of(first + FANOUT > count)
    for number in range(FANOUT):
        child = first + number
        if ragged:
            value = where(child < count, take(values, starts + minimum(child, count - uint64(1))), 0)
        else:
            value = take(values, starts + child)
        value = decode(value, values[2])
        chosen = (value > 0) & (as_bits(running) <= as_bits(target))
        node, before = where(chosen, child, node), where(chosen, running, before)
        running = running + as_float(value) * scale
    return node, target - before


@helper
def _descend(sums: Buffer, weights: Buffer, size: int, rows: Vector, bits: Vector) -> Vector:
    """All elements go down a level at a time, so that their cache misses overlap."""
    level, place = _height(size)
    tops, node = rows * (place + uint64(1)), bits & 0
    total = take(sums, tops + place)
    scale = where(total < TINY, 2.0**500, 1.0)
    target = (as_float((bits >> 12) | ONE) - 1.0) * (as_float(total) * scale)
    while level > 1:
        level -= uint64(1)
        place -= _nodes(size, level)
        node, target = _step((sums[0], sums[1], uint64(8)), tops + place, _nodes(size, level), node, target, scale)
    return _step(weights, rows * size, size, node, target, scale)[0]


@kernel
def _row_draws_kernel(
    out: Buffer, sums: Buffer, weights: Buffer, size: int, count: int, key: int, epochs: Buffer, epoch: int
) -> None:
    for first in range(uint64(0), out[1], uint64(WIDTH)):
        places = minimum(first + arange(WIDTH), out[1] - uint64(1))
        rows = places // count
        bits = philox(key, places - rows * count, epoch_of_row(epochs, epoch, rows))[0]
        store(out, first, _descend(sums, weights, size, rows, bits), WIDTH)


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
    """`count` draws from each row of a matrix. `totals` gets the rows' sums.

    A row is bad if its sum is not positive and finite, or it runs out of weights.
    """
    weights, (rows, size) = widened(weights), weights.shape
    sums = torch.empty(rows * tree_size(size), dtype=torch.float64, device="cpu")
    totals = sums.new_empty(rows) if totals is None else totals  # a bad row's is set to 0
    drawn = torch.empty(rows, count if replacement else 1, dtype=torch.int64, device="cpu")
    _build_kernel(buffer(sums), buffer(totals), buffer(weights), size)
    _row_draws_kernel(buffer(drawn), buffer(sums), buffer(weights), size, drawn.shape[1], key, *counter_parts(counter))
    if drawn.shape[1] < count:
        drawn = race_rows(weights, drawn, totals, count, race_key, counter)
    return drawn, bool(totals.view(torch.int64).numpy().all())


@helper
def _report(status: Buffer, fault: int, place: int, value: int) -> int:
    if not get(status, 1):
        put(status, 1, fault)
        put(status, 2, place)
        put(status, 3, value)
    return uint64(1)


@helper
def _priority(priorities: Buffer, i: int) -> int:
    return element(decode(take(priorities, (arange(2) & 0) + i), priorities[2]), 0)


@kernel
def _update_kernel(tree: Buffer, status: Buffer, size: int, indices: Buffer, priorities: Buffer) -> int:
    for i in range(indices[1]):
        if get(indices, i) >= size:
            return _report(status, uint64(spec.BAD_INDEX), i, get(indices, i))
        if _priority(priorities, i) > uint64(spec.LARGEST_PRIORITY):
            return _report(status, uint64(spec.BAD_PRIORITY), i, _priority(priorities, i))
    last, children = size - uint64(1), tree[0]  # the minimum keeps an index that another thread changes in bounds
    for i in range(indices[1]):
        put(tree, min(get(indices, i), last), _priority(priorities, i))
    for level in range(uint64(1), _height(size)[0] + uint64(1)):
        count = _nodes(size, level - uint64(1))
        for i in range(indices[1]):
            parent, total = min(get(indices, i), last) >> (uint64(FANOUT_BITS) * level), 0.0
            for child in range(parent * uint64(FANOUT), min(count, (parent + uint64(1)) * uint64(FANOUT))):
                total += read(children + child * uint64(8), float64(0))
            write(children + (count + parent) * uint64(8), total)
        children += count * uint64(8)
    return uint64(0)


def update_priorities(
    tree: torch.Tensor, status: torch.Tensor, size: int, positions: torch.Tensor, weights: torch.Tensor
) -> None:
    """Give the leaves at `positions` those weights; the last wins. If any is bad, change none, and report it."""
    _update_kernel(buffer(tree), buffer(status), size, buffer(positions), buffer(weights))


@kernel
def _priority_draws_kernel(out: Buffer, shares: Buffer, tree: Buffer, status: Buffer, size: int, key: int) -> None:
    total, drawn, zeros = get(tree, tree[1] - uint64(1)), get(status, 0), arange(WIDTH) & 0
    for first in range(uint64(0), out[1], uint64(WIDTH)):
        node = _descend(after(tree, size), tree, size, zeros, philox(key, drawn + first + arange(WIDTH), zeros)[0])
        store(out, first, node, WIDTH)
        store(shares, first, as_bits(as_float(take(tree, node)) / as_float(total)), WIDTH)
    if total:
        put(status, 0, drawn + out[1])
    else:
        _report(status, uint64(spec.NO_PRIORITY), uint64(0), uint64(0))


def priority_draws(
    out: torch.Tensor, shares: torch.Tensor, tree: torch.Tensor, status: torch.Tensor, size: int, key: int
) -> None:
    """The next draws and their probabilities. They are counted in `status`, unless all priorities are 0."""
    _priority_draws_kernel(buffer(out), buffer(shares), buffer(tree), buffer(status), size, key)
