"""Draws from ranges of equally likely items."""

import torch
import triton.language as tl

from ..spec import Span
from ._jit import blocks, column, kernel, launch, share, store, u64
from .bits import locate, philox, search

BLOCK = 512


@kernel
def _range_kernel(
    out_ptr: tl.tensor, positions_ptr: tl.tensor, table_ptr: tl.tensor,
    count: tl.uint64, ranges: tl.uint64, key: tl.uint64,
    epoch: tl.uint64, start: tl.uint64, step: tl.uint64, length: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    epochs, position = locate((epoch, start, step, length), positions_ptr, first, mine, BLOCK)
    a, b = philox(u64(key), position, epochs)
    row_ptr = search(table_ptr, 3, ranges, a >> 1)
    size = column(row_ptr, 2)
    carry = u64(b * size + tl.umulhi(a, size) < b * size)
    store(out_ptr, first, mine, column(row_ptr, 1) + tl.umulhi(b, size) + carry, BLOCK)


def range_draws(
    out: torch.Tensor, table: torch.Tensor, key: int, span: Span, positions: torch.Tensor | None = None
) -> None:
    """One draw for each place. A row of `table` is (2^63 * the share of earlier ranges, first index, size)."""
    launch(_range_kernel, blocks(len(out), BLOCK), out, positions, table, len(out), len(table), key, *span, BLOCK)
