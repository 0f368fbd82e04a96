"""Shuffles of a matrix's rows. Both matrices hold integers, and each row is contiguous."""

import torch
from numba import uint64

from ..spec import Network
from ._jit import Buffer, buffer, get, helper, kernel
from ._lanes import copy_bytes, prefetch
from .permutation import block, lookup

AHEAD = 24  # rows whose loads are begun before they are copied
TILE = 2**14  # the places that are held at once, so that they stay in the cache


@helper
def _copy(target: int, source: int, places: Buffer, stride: int, size: int, scatter: int) -> None:
    for i in range(places[1]):
        ahead = min(i + uint64(AHEAD), places[1] - uint64(1))
        if scatter:
            prefetch(target + get(places, ahead) * size)
            prefetch(source + ahead * stride)
            copy_bytes(target + get(places, i) * size, source + i * stride, size)
        else:
            prefetch(source + get(places, ahead) * stride)
            copy_bytes(target + i * size, source + get(places, i) * stride, size)


@kernel
def _copy_kernel(target: int, source: int, places: Buffer, stride: int, size: int, scatter: int) -> None:
    if size == 8:  # a copy of a constant size is a single move
        _copy(target, source, places, stride, uint64(8), scatter)
    elif size == 4:
        _copy(target, source, places, stride, uint64(4), scatter)
    else:
        _copy(target, source, places, stride, size, scatter)


def _bytes(rows: torch.Tensor) -> tuple[int, int]:
    return rows.stride(0) * rows.element_size(), rows.shape[1] * rows.element_size()


def shuffle_rows(out: torch.Tensor, rows: torch.Tensor, net: Network, start: int) -> None:
    """out[i] = rows[the index at position start + i]."""
    tile, (stride, size) = torch.empty(min(len(out), TILE), dtype=torch.int64, device="cpu"), _bytes(rows)
    for first in range(0, len(out), TILE):
        indices = tile[: len(out) - first]
        block(indices, net, 0, start + first, 1)
        _copy_kernel(out.data_ptr() + first * size, buffer(rows)[0], buffer(indices), stride, size, False)


def scatter_rows(out: torch.Tensor, rows: torch.Tensor, net: Network, start: int) -> None:
    """out[the position of index start + i] = rows[i]. It has no twin: a GPU wants its writes in order.

    The cache misses then fall in `out`, which is dense and has huge pages. `rows` may have neither, or be a file.
    """
    tile, (stride, size) = torch.empty(min(len(rows), TILE), dtype=torch.int64, device="cpu"), _bytes(rows)
    for first in range(0, len(rows), TILE):
        positions = tile[: len(rows) - first]
        lookup(positions, torch.arange(start + first, start + first + len(positions), out=positions), net, 0, True)
        _copy_kernel(buffer(out)[0], rows.data_ptr() + first * stride, buffer(positions), stride, size, True)
