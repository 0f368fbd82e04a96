"""Exact mixtures: a position goes through its window's shuffle, down the tree, and through its source's shuffle."""

from typing import Any

import torch
from numba import uint64

from ..spec import MASK64, WINDOW, WINDOW_BITS, Network, Span
from ._jit import Buffer, after, buffer, field, get, helper, kernel, put, store
from ._lanes import Lanes, any_of, arange, lane, mulhi, where
from .bits import divide, locate, search, word
from .permutation import permute, write_block

WIDTH = 16
RUN = 2**15  # consecutive draws that go down a tree together


@helper
def _shuffle_window(epoch: Lanes, position: Lanes, length: int, whole: Network, last: Network) -> Lanes:
    window = position >> WINDOW_BITS
    short = window == length >> uint64(WINDOW_BITS)
    shape = (
        where(short, last.size, whole.size),
        whole.key,
        where(short, last.low_bits, whole.low_bits),
        where(short, last.rows, whole.rows),
        where(short, last.pairs, whole.pairs),
    )
    start = window << WINDOW_BITS
    return start + permute(position - start, shape, word(word(whole.key, epoch), window))


@helper
def _descend(heaps: Buffer, key: int, top: Lanes, node: Lanes, draw: Lanes) -> tuple[Lanes, Lanes]:
    """The child that gets a node's draw, and the number of that draw among the child's."""
    row = top + node
    light, total = field(heaps, row, 4, 0), field(heaps, row, 4, 1)
    due = mulhi(draw, field(heaps, row, 4, 2))  # (due, rest) = divmod(draw * light, total), after one correction
    rest = draw * light - due * total
    due, rest = where(rest >= total, due + 1, due), where(rest >= total, rest - total, rest)
    mark = mulhi(word(word(key, node), due), total)
    early = where((rest >= light) & (rest > mark), uint64(1), 0)
    to_light = (early == 0) & (rest + light > mark)
    child = field(heaps, row, 4, 3)
    return where(to_light, child, child ^ 1), where(to_light, due, draw - due - early)


@helper
def _read_source(sources: Buffer, key: int, source: Lanes, draw: Lanes) -> Lanes:
    first, size, ways = field(sources, source, 6, 0), field(sources, source, 6, 1), field(sources, source, 6, 5)
    pass_, x = divide(draw, size)
    shape = size, key, field(sources, source, 6, 2), field(sources, source, 6, 3), field(sources, source, 6, 4)
    index = first + permute(x, shape, word(word(key, first), pass_))
    return where(ways == 0, index, (draw * ways + first) ^ uint64(MASK64))


@kernel
def _mixture_kernel(
    out: Buffer, positions: Buffer, table: Buffer, stage_count: int, source_count: int,
    span: Span, whole: Network, last: Network, tree_key: int, source_key: int,
) -> None:  # fmt: skip
    sources = after(table, uint64(4) * stage_count)
    heaps = after(sources, uint64(6) * source_count)
    for first in range(uint64(0), out[1], uint64(WIDTH)):
        epoch, position = locate(span, positions, first, arange(WIDTH), WIDTH)
        draw = epoch * span.length + _shuffle_window(epoch, position, span.length, whole, last)
        stage = search(table, 4, draw & 0, stage_count, draw)
        draw, top, leaves = draw + field(table, stage, 4, 1), field(table, stage, 4, 2), field(table, stage, 4, 3)
        node = (draw & 0) + 1
        while any_of(node < leaves):
            child, child_draw = _descend(heaps, tree_key, top, node, draw)
            node, draw = where(node < leaves, child, node), where(node < leaves, child_draw, draw)
        source, draw = field(heaps, top + node, 4, 0), draw + field(heaps, top + node, 4, 1)
        store(out, first, _read_source(sources, source_key, source, draw), WIDTH)


@helper
def _count(heap: Buffer, key: int, node: int, draws: int) -> int:
    """How many of a node's first draws go to its lighter child."""
    light, total, due = field(heap, node, 4, 0), field(heap, node, 4, 1), mulhi(draws, field(heap, node, 4, 2))
    due += uint64(draws * light - due * total >= total)
    rest = draws * light - due * total
    return due + uint64(rest >= light and rest > mulhi(word(key, due), total))


@helper
def _divide_run(
    heap: Buffer, key: int, node: int, draw: int, run: Buffer, halves: Buffer, marks: Buffer
) -> tuple[int, int]:
    """Copy a node's run to `halves`, the lighter child's part first. Returns that child's first draw, and its count."""
    light, total, key = field(heap, node, 4, 0), field(heap, node, 4, 1), word(key, node)
    due = _count(heap, key, node, draw)
    count = _count(heap, key, node, draw + run[1]) - due
    for i in range(count + uint64(2)):  # the child gets its next draw when light * draws reaches that
        put(marks, i, (due + i) * total + max(light, mulhi(word(key, due + i), total) + uint64(1)))
    reached, taken, mark = draw * light, uint64(0), get(marks, 0)
    for i in range(run[1]):  # without branches, which would be guessed wrongly, and with the next mark loaded early
        hit = uint64(0) - uint64(mark - reached <= light)
        put(halves, count + i - taken + (hit & (taken + taken - count - i)), get(run, i))
        mark += hit & (get(marks, taken + uint64(1)) - mark)
        reached, taken = reached + light, taken - hit
    return due, count


@helper
def _note(nodes: Buffer, node: int, start: int, count: int, draw: int) -> None:
    for column, value in enumerate((start, count, draw)):
        put(nodes, uint64(3) * node + uint64(column), value)


@helper
def _deal(heap: Buffer, sources: Buffer, leaves: int, draw: int, count: int, keys: Any, scratch: Buffer) -> None:
    """Write the index of each of some consecutive draws to the start of `scratch`.

    After that come room for marks, two copies of the draws' places that alternate from level to level, and for each
    node (where its places are, how many, its first draw).
    """
    scratch = scratch[0], scratch[1], uint64(8)  # type: ignore[assignment]  # a constant spares `put` its branch
    marks, places, nodes = after(scratch, RUN), after(scratch, 2 * RUN + 2), after(scratch, 4 * RUN + 2)
    for i in range(count):
        put(places, i, i)
    _note(nodes, uint64(1), uint64(0), count, draw)
    for node in range(uint64(1), leaves + leaves):
        start, count, draw = field(nodes, node, 3, 0), field(nodes, node, 3, 1), field(nodes, node, 3, 2)
        run, other = (after(places, start)[0], count, uint64(8)), start ^ uint64(RUN)
        if node < leaves:
            due, taken = _divide_run(heap, keys[0], node, draw, run, after(places, other), marks)
            _note(nodes, field(heap, node, 4, 3), other, taken, due)
            _note(nodes, field(heap, node, 4, 3) ^ uint64(1), other + taken, count - taken, draw - due)
        for i in range(uint64(0), count if node >= leaves else uint64(0), uint64(WIDTH)):
            draws = draw + field(heap, node, 4, 1) + i + arange(WIDTH)
            indices = _read_source(sources, keys[1], field(heap, node, 4, 0), draws)
            for j in range(WIDTH):
                if i + uint64(j) < count:
                    put(scratch, get(run, i + uint64(j)), lane(indices, j))


@kernel
def _runs_kernel(
    out: Buffer, scratch: Buffer, table: Buffer, stage_count: int, source_count: int,
    span: Span, whole: Network, last: Network, tree_key: int, source_key: int,
) -> None:  # fmt: skip
    """Consecutive places of one epoch. A node's draws are then consecutive too, and need no multiplication each."""
    sources, tile = after(table, uint64(4) * stage_count), after(scratch, RUN)
    heaps, origin = after(sources, uint64(6) * source_count), span.epoch * span.length
    position, end, size = span.start, span.start + out[1], uint64(WINDOW)
    while position < end:
        start = position - position % size
        stage = search(table, 4, uint64(0), stage_count, origin + start)
        stop = min(start + uint64(RUN), span.length, (end + size - uint64(1)) // size * size)
        if stage + uint64(1) < stage_count:
            stop = min(stop, field(table, stage + uint64(1), 4, 0) - origin)
        heap, draw = after(heaps, uint64(4) * field(table, stage, 4, 2)), origin + start + field(table, stage, 4, 1)
        _deal(heap, sources, field(table, stage, 4, 3), draw, stop - start, (tree_key, source_key), scratch)
        while position < min(stop, end):
            window, x = divmod(position, size)
            net, count = last if window == span.length // size else whole, min(size - x, end - position)
            write_block((tile[0], count, uint64(8)), net, word(word(whole.key, span.epoch), window), x, uint64(1))
            for i in range(count):
                put(out, position - span.start + i, get(scratch, position - x - start + get(tile, i)))
            position += count


def mixture(
    out: torch.Tensor,
    table: torch.Tensor,
    stages: int,
    sources: int,
    span: Span,
    whole: Network,
    last: Network,
    tree_key: int,
    source_key: int,
    positions: torch.Tensor | None = None,
) -> None:
    """The index at each place. `whole` and `last` shuffle a whole window and an epoch's shorter last one.

    `table` has three kinds of row, in this order:

    - A stage: (its start, what it adds to a draw's number, its heap's first row, its number of sources m).
    - A source: (first index, size, low_bits, rows, pairs, 0). If the last column is w > 0, the caller reads this source
      itself, and gets ~(w * the source's draw number + the first column) in place of an index.
    - Each stage's heap of 2m rows. Rows 1 to m - 1 are (the lighter child's weight, both children's, floor(2^64 * their
      ratio), the lighter child), and the rest are (a source, what it adds to a draw's number, 0, 0).
    """
    counts, keys = (stages, sources), (tree_key, source_key)
    if positions is None and span.step == 1 and min(len(out), span.length, RUN) >= 4 * max(WINDOW, sources):
        scratch = torch.empty(4 * RUN + 2 + 6 * sources, dtype=torch.int64, device="cpu")
        for part, inside in span.by_epoch(len(out)):
            _runs_kernel(buffer(out[part]), buffer(scratch), buffer(table), *counts, inside, whole, last, *keys)
    else:
        _mixture_kernel(buffer(out), buffer(positions), buffer(table), *counts, span, whole, last, *keys)
