"""Exact mixtures: a position goes through its window's shuffle, down the tree, and through its source's shuffle."""

import torch
import triton
import triton.language as tl

from .. import spec
from ..spec import Network, Span
from ._jit import blocks, field, kernel, launch, share, store, u64
from .bits import divide, locate, search, word
from .permutation import ALL_ONES, permute

WINDOW_BITS = tl.constexpr(spec.WINDOW_BITS)

BLOCK = 256


@triton.jit
def _shuffle_window(
    epoch: tl.tensor, position: tl.tensor, length: tl.tensor, whole: tl.tuple, last: tl.tuple
) -> tl.tensor:
    window = position >> WINDOW_BITS
    short = window == length >> WINDOW_BITS
    net = (
        tl.where(short, u64(last[0]), u64(whole[0])),
        whole[1],
        tl.where(short, u64(last[2]), u64(whole[2])),
        tl.where(short, u64(last[3]), u64(whole[3])),
        tl.where(short, u64(last[4]), u64(whole[4])),
    )
    start = window << WINDOW_BITS
    return start + permute(position - start, net, word(word(u64(whole[1]), epoch), window))


@triton.jit
def _descend(
    heaps_ptr: tl.tensor, key: tl.tensor, top: tl.tensor, node: tl.tensor, draw: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The child that gets a node's draw, and the number of that draw among the child's."""
    row = top + node
    light, total = field(heaps_ptr, row, 4, 0), field(heaps_ptr, row, 4, 1)
    due = tl.umulhi(draw, field(heaps_ptr, row, 4, 2))  # (due, rest) = divmod(draw * light, total), once corrected
    rest = draw * light - due * total
    due, rest = tl.where(rest >= total, due + 1, due), tl.where(rest >= total, rest - total, rest)
    mark = tl.umulhi(word(word(key, node), due), total)
    early = u64((rest >= light) & (rest > mark))
    to_light = (early == 0) & (rest + light > mark)
    child = field(heaps_ptr, row, 4, 3)
    return tl.where(to_light, child, child ^ 1), tl.where(to_light, due, draw - due - early)


@triton.jit
def _read_source(sources_ptr: tl.tensor, key: tl.tensor, row: tl.tensor, draw: tl.tensor) -> tl.tensor:
    first, size, ways = field(sources_ptr, row, 6, 0), field(sources_ptr, row, 6, 1), field(sources_ptr, row, 6, 5)
    pass_, x = divide(draw, size)
    net = size, key, field(sources_ptr, row, 6, 2), field(sources_ptr, row, 6, 3), field(sources_ptr, row, 6, 4)
    index = first + permute(x, net, word(word(key, first), pass_))
    return tl.where(ways == 0, index, (draw * ways + first) ^ tl.full([], ALL_ONES, tl.uint64))


@kernel
def _mixture_kernel(
    out_ptr: tl.tensor, positions_ptr: tl.tensor, table_ptr: tl.tensor,
    count: tl.uint64, stages: tl.uint64, sources: tl.uint64,
    epoch: tl.uint64, start: tl.uint64, step: tl.uint64, length: tl.uint64,
    size: tl.uint64, key: tl.uint64, low_bits: tl.uint64, rows: tl.uint64, pairs: tl.uint64,
    last_size: tl.uint64, last_key: tl.uint64, last_low_bits: tl.uint64, last_rows: tl.uint64, last_pairs: tl.uint64,
    tree_key: tl.uint64, source_key: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    sources_ptr = table_ptr + 4 * stages.to(tl.int64)
    heaps_ptr = sources_ptr + 6 * sources.to(tl.int64)
    first, mine = share(count, BLOCK)
    epochs, position = locate((epoch, start, step, length), positions_ptr, first, mine, BLOCK)
    whole, last = (size, key, low_bits, rows, pairs), (last_size, last_key, last_low_bits, last_rows, last_pairs)
    draw = epochs * u64(length) + _shuffle_window(epochs, position, u64(length), whole, last)
    stage = search(table_ptr, 4, tl.zeros_like(draw), stages, draw)
    draw += field(table_ptr, stage, 4, 1)
    top, leaves = field(table_ptr, stage, 4, 2), field(table_ptr, stage, 4, 3)
    node, leftmost = tl.zeros_like(draw) + 1, tl.full([], 1, tl.uint64)
    while leftmost < u64(sources):
        child, child_draw = _descend(heaps_ptr, u64(tree_key), top, node, draw)
        inside = node < leaves
        node, draw = tl.where(inside, child, node), tl.where(inside, child_draw, draw)
        leftmost *= 2
    source, draw = field(heaps_ptr, top + node, 4, 0), draw + field(heaps_ptr, top + node, 4, 1)
    store(out_ptr, first, mine, _read_source(sources_ptr, u64(source_key), source, draw), BLOCK)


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
    """The index at each place. The arguments are described at the CPU twin."""
    arguments = len(out), stages, sources, *span, *whole, *last, tree_key, source_key, BLOCK
    launch(_mixture_kernel, blocks(len(out), BLOCK), out, positions, table, *arguments)
