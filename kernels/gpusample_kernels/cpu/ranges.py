"""Draws from ranges of equally likely items."""

import torch
from numba import uint64

from ..spec import Span
from ._jit import Buffer, buffer, field, kernel, store
from ._vectors import arange, mulhi, where
from .bits import locate, philox, search

WIDTH = 16


@kernel
def _range_kernel(out: Buffer, positions: Buffer, table: Buffer, key: int, span: Span) -> None:
    for first in range(uint64(0), out[1], uint64(WIDTH)):
        epoch, position = locate(span, positions, first, arange(WIDTH), WIDTH)
        a, b = philox(key, position, epoch)
        row = search(table, 3, a & 0, table[1] // uint64(3), a >> 1)
        size = field(table, row, 3, 2)
        carry = where(b * size + mulhi(a, size) < b * size, uint64(1), 0)
        store(out, first, field(table, row, 3, 1) + mulhi(b, size) + carry, WIDTH)


def range_draws(
    out: torch.Tensor, table: torch.Tensor, key: int, span: Span, positions: torch.Tensor | None = None
) -> None:
    """One draw for each place. A row of `table` is (2^63 * the share of earlier ranges, first index, size)."""
    _range_kernel(buffer(out), buffer(positions), buffer(table), key, span)
