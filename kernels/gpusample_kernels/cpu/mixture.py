"""Exact mixtures: a position goes through its window's shuffle, down the tree, and through its source's shuffle."""

import torch
from numba import uint64

from ..spec import WINDOW_BITS, Network, Span
from ._jit import Buffer, buffer, field, helper, kernel, store
from ._lanes import Lanes, any_of, arange, mulhi, where
from .bits import divide, locate, word
from .permutation import permute

WIDTH = 16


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
def _descend(tree: Buffer, key: int, node: Lanes, draw: Lanes) -> tuple[Lanes, Lanes]:
    """The child that gets a node's draw, and the number of that draw among the child's."""
    light, total = field(tree, node, 5, 0), field(tree, node, 5, 1)
    due = mulhi(draw, field(tree, node, 5, 2))  # (due, rest) = divmod(draw * light, total), after one correction
    rest = draw * light - due * total
    due, rest = where(rest >= total, due + 1, due), where(rest >= total, rest - total, rest)
    mark = mulhi(word(word(key, node), due), total)
    early = where((rest >= light) & (rest > mark), uint64(1), 0)
    to_light = (early == 0) & (rest + light > mark)
    child = field(tree, node, 5, 3)
    return where(to_light, child, child ^ 1), where(to_light, due, draw - due - early)


@kernel
def _mixture_kernel(
    out: Buffer,
    positions: Buffer,
    tree: Buffer,
    span: Span,
    whole: Network,
    last: Network,
    tree_key: int,
    source_key: int,
) -> None:
    sources = tree[1] // uint64(10)
    for first in range(uint64(0), out[1], uint64(WIDTH)):
        epoch, position = locate(span, positions, first, arange(WIDTH), WIDTH)
        draw = epoch * span.length + _shuffle_window(epoch, position, span.length, whole, last)
        node = (draw & 0) + 1
        while any_of(node < sources):
            child, child_draw = _descend(tree, tree_key, node, draw)
            node, draw = where(node < sources, child, node), where(node < sources, child_draw, draw)
        offset, size = field(tree, node, 5, 0), field(tree, node, 5, 1)
        pass_, x = divide(draw, size)
        shape = size, source_key, field(tree, node, 5, 2), field(tree, node, 5, 3), field(tree, node, 5, 4)
        store(out, first, offset + permute(x, shape, word(word(source_key, offset), pass_)), WIDTH)


def mixture(
    out: torch.Tensor,
    tree: torch.Tensor,
    span: Span,
    whole: Network,
    last: Network,
    tree_key: int,
    source_key: int,
    positions: torch.Tensor | None = None,
) -> None:
    """The index at each place. `whole` and `last` shuffle a whole window and an epoch's shorter last one.

    `tree` is a heap of 2m rows for m sources. Rows 1 to m - 1 are (the lighter child's weight, both children's,
    floor(2^64 * their ratio), the lighter child, 0), and the rest are (first index, size, low_bits, rows, pairs).
    """
    _mixture_kernel(buffer(out), buffer(positions), buffer(tree), span, whole, last, tree_key, source_key)
