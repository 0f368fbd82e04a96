"""Exact mixtures: a position goes through its stretch's shuffle, down the tree, and through its source's shuffle."""

import torch
import triton
import triton.language as tl

from .. import spec
from ..spec import Network, Span
from ._jit import blocks, column, kernel, launch, row_of, share, store, u64
from .bits import divide, locate, search, word
from .feistel import ALL_ONES, permute

STRETCH_BITS = tl.constexpr(spec.STRETCH_BITS)

# For one warp: it needs no barrier to learn whether any element walks on, and fewer elements wait when one does.
BLOCK = 128


@triton.jit
def _shuffle_stretch(
    epoch: tl.tensor, position: tl.tensor, length: tl.tensor, whole: tl.tuple, last: tl.tuple
) -> tl.tensor:
    stretch = position >> STRETCH_BITS
    short = stretch == length >> STRETCH_BITS
    net = (
        tl.where(short, u64(last[0]), u64(whole[0])),
        whole[1],
        tl.where(short, u64(last[2]), u64(whole[2])),
        tl.where(short, u64(last[3]), u64(whole[3])),
        tl.where(short, u64(last[4]), u64(whole[4])),
    )
    start = stretch << STRETCH_BITS
    return start + permute(position - start, net, word(word(u64(whole[1]), epoch), stretch))


@triton.jit
def _descend(heap_ptr: tl.tensor, key: tl.tensor, node: tl.tensor, draw: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The child that gets a node's draw, and the number of that draw among the child's."""
    row_ptr = row_of(heap_ptr, node, 4)
    light, total = column(row_ptr, 0), column(row_ptr, 1)
    due = tl.umulhi(draw, column(row_ptr, 2))  # (due, rest) = divmod(draw * light, total), once corrected
    rest = draw * light - due * total
    due, rest = tl.where(rest >= total, due + 1, due), tl.where(rest >= total, rest - total, rest)
    mark = tl.umulhi(word(word(key, node), due), total)
    early = u64((rest >= light) & (rest > mark))
    to_light = (early == 0) & (rest + light > mark)
    child = column(row_ptr, 3)
    return tl.where(to_light, child, child ^ 1), tl.where(to_light, due, draw - due - early)


@triton.jit
def _read_source(row_ptr: tl.tensor, key: tl.tensor, draw: tl.tensor) -> tl.tensor:
    first, size, ways = column(row_ptr, 0), column(row_ptr, 1), column(row_ptr, 5)
    pass_, x = divide(draw, size)
    net = size, key, column(row_ptr, 2), column(row_ptr, 3), column(row_ptr, 4)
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
    draw = epochs * u64(length) + _shuffle_stretch(epochs, position, u64(length), whole, last)
    stage_ptr = search(table_ptr, 4, stages, draw)
    draw += column(stage_ptr, 1)
    heap_ptr, leaves = row_of(heaps_ptr, column(stage_ptr, 2), 4), column(stage_ptr, 3)
    node, leftmost = tl.zeros_like(draw) + 1, tl.full([], 1, tl.uint64)
    while leftmost < u64(sources):
        child, child_draw = _descend(heap_ptr, u64(tree_key), node, draw)
        inside = node < leaves
        node, draw = tl.where(inside, child, node), tl.where(inside, child_draw, draw)
        leftmost *= 2
    leaf_ptr = row_of(heap_ptr, node, 4)
    source_ptr, draw = row_of(sources_ptr, column(leaf_ptr, 0), 6), draw + column(leaf_ptr, 1)
    store(out_ptr, first, mine, _read_source(source_ptr, u64(source_key), draw), BLOCK)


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
    launch(_mixture_kernel, blocks(len(out), BLOCK), out, positions, table, *arguments, num_warps=1)
