"""Shuffles within windows of a line of items."""

import torch
import triton.language as tl

from ..spec import Line, Span
from ._jit import blocks, column, kernel, launch, row_of, share, store, u64
from .bits import locate, search, word
from .feistel import permute

BLOCK = 128  # for one warp, as in the mixture


@kernel
def _windows_kernel(
    out_ptr: tl.tensor, positions_ptr: tl.tensor, table_ptr: tl.tensor,
    count: tl.uint64, windows: tl.uint64, chunks: tl.uint64, bits: tl.uint64, most: tl.uint64,
    lanes: tl.uint64, key: tl.uint64,
    epoch: tl.uint64, start: tl.uint64, step: tl.uint64, length: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    chunks_ptr = table_ptr + 5 * windows.to(tl.int64)
    stretches_ptr = chunks_ptr + 2 * chunks.to(tl.int64)
    first, mine = share(count, BLOCK)
    epochs, x = locate((epoch, start, step, length), positions_ptr, first, mine, BLOCK)
    if lanes != 1:
        offset = x // u64(lanes)
        lane = x - offset * u64(lanes)
        x = lane * (u64(length) // u64(lanes)) + tl.minimum(lane, u64(length) % u64(lanes)) + offset
    window_ptr = search(table_ptr, 5, windows, x)
    edge = column(window_ptr, 0)
    net = column(window_ptr, 1), key, column(window_ptr, 2), column(window_ptr, 3), column(window_ptr, 4)
    x = edge + permute(x - edge, net, word(word(u64(key), epochs), edge))
    chunk_ptr = search(row_of(chunks_ptr, column(row_of(stretches_ptr, x >> u64(bits), 1), 0), 2), 2, most, x)
    store(out_ptr, first, mine, x + column(chunk_ptr, 1), BLOCK)


def windows(
    out: torch.Tensor,
    table: torch.Tensor,
    line: Line,
    lanes: int,
    key: int,
    span: Span,
    positions: torch.Tensor | None = None,
) -> None:
    """The index at each place. Position p reads offset p // lanes of run p % lanes, shuffled within its window."""
    arguments = len(out), *line, lanes, key, *span, BLOCK
    launch(_windows_kernel, blocks(len(out), BLOCK), out, positions, table, *arguments, num_warps=1)
