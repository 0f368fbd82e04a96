"""Exact mixtures: a position goes through its stretch's shuffle, down the tree, and through its source's shuffle."""

import torch
from numba import uint64

from ..spec import MASK64, STRETCH, STRETCH_BITS, Network, Span
from ._jit import Buffer, after, buffer, field, helper, kernel, store
from ._vectors import Vector, any_of, arange, mulhi, where
from .bits import divide, locate, search, word
from .dealing import RUN, deal
from .permutation import permute

WIDTH = 16
MOST_STEP = 4  # beyond this, dealing the draws that are skipped costs more than dealing each alone


@helper
def _shuffle_stretch(epoch: Vector, position: Vector, length: int, whole: Network, last: Network) -> Vector:
    stretch = position >> STRETCH_BITS
    short = stretch == length >> uint64(STRETCH_BITS)
    shape = (
        where(short, last.size, whole.size),
        whole.key,
        where(short, last.low_bits, whole.low_bits),
        where(short, last.rows, whole.rows),
        where(short, last.pairs, whole.pairs),
    )
    start = stretch << STRETCH_BITS
    return start + permute(position - start, shape, word(word(whole.key, epoch), stretch))


@helper
def _descend(heaps: Buffer, key: int, top: Vector, node: Vector, draw: Vector) -> tuple[Vector, Vector]:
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
def _read_source(sources: Buffer, key: int, source: Vector, draw: Vector) -> Vector:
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
        draw = epoch * span.length + _shuffle_stretch(epoch, position, span.length, whole, last)
        stage = search(table, 4, draw & 0, stage_count, draw)
        draw, top, leaves = draw + field(table, stage, 4, 1), field(table, stage, 4, 2), field(table, stage, 4, 3)
        node = (draw & 0) + 1
        while any_of(node < leaves):
            child, child_draw = _descend(heaps, tree_key, top, node, draw)
            node, draw = where(node < leaves, child, node), where(node < leaves, child_draw, draw)
        source, draw = field(heaps, top + node, 4, 0), draw + field(heaps, top + node, 4, 1)
        store(out, first, _read_source(sources, source_key, source, draw), WIDTH)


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
    """The index at each place. `whole` and `last` shuffle a whole stretch and an epoch's shorter last one.

    `table` has three kinds of row, in this order:

    - A stage: (its start, what it adds to a draw's number, its heap's first row, its number of sources m).
    - A source: (first index, size, low_bits, rows, pairs, 0). If the last column is w > 0, the caller reads this source
      itself, and gets ~(w * the source's draw number + the first column) in place of an index.
    - Each stage's heap of 2m rows. Rows 1 to m - 1 are (the lighter child's weight, both children's, floor(2^64 * their
      ratio), the lighter child), and the rest are (a source, what it adds to a draw's number, 0, 0).
    """
    counts, keys = (stages, sources), (tree_key, source_key)
    if positions is None and span.step <= MOST_STEP and min(len(out), span.length, RUN) >= 4 * max(STRETCH, sources):
        deal(out, table, *counts, span, whole, last, *keys)
    else:
        _mixture_kernel(buffer(out), buffer(positions), buffer(table), *counts, span, whole, last, *keys)
