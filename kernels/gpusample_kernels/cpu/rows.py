"""Matrices: a shuffle of their rows, and a permutation in each row."""

import torch
from numba import int64, uint64

from ..spec import IDENTITY, Counter, Network, Slice, Span, shape
from ._jit import Buffer, buffer, counter_parts, epoch_of_row, get, helper, kernel, put, store
from ._vectors import arange, copy_bytes, minimum, on_stack, prefetch
from .bits import divide, word
from .permutation import WIDTH, block, lookup, permute, strided
from .small import CELL_WORDS, follow, write_cells

AHEAD = 24  # rows whose loads are begun before they are copied
TILE = 2**14  # the places that are held at once, so that they stay in the cache


@helper
def _scatter(target: int, source: int, places: Buffer, stride: int, size: int) -> None:
    for i in range(places[1]):
        ahead = min(i + uint64(AHEAD), places[1] - uint64(1))
        prefetch(target + get(places, ahead) * size)
        prefetch(source + ahead * stride)
        copy_bytes(target + get(places, i) * size, source + i * stride, size)


@kernel
def _scatter_kernel(target: int, source: int, places: Buffer, stride: int, size: int) -> None:
    if size == 8:  # a copy of a constant size is a single move
        _scatter(target, source, places, stride, uint64(8))
    elif size == 4:
        _scatter(target, source, places, stride, uint64(4))
    else:
        _scatter(target, source, places, stride, size)


def shuffle_rows(out: torch.Tensor, rows: torch.Tensor, net: Network, start: int) -> None:
    """out[i] = rows[the index at position start + i]. It serves only where a GPU's twin cannot run."""
    block(indices := torch.empty(len(out), dtype=torch.int64, device="cpu"), net, 0, start, 1)
    torch.index_select(rows, 0, indices, out=out)


def scatter_rows(out: torch.Tensor, rows: torch.Tensor, net: Network, start: int) -> None:
    """out[the position of index start + i] = rows[i]. It has no twin: a GPU wants its writes in order.

    The cache misses then fall in `out`, which is dense and has huge pages. `rows` may have neither, or be a file.
    """
    tile = torch.empty(min(len(rows), TILE), dtype=torch.int64, device="cpu")
    stride, size = rows.stride(0) * rows.itemsize, rows.shape[1] * rows.itemsize
    for first in range(0, len(rows), TILE):
        positions = tile[: len(rows) - first]
        lookup(positions, torch.arange(start + first, start + first + len(positions), out=positions), net, 0, True)
        _scatter_kernel(buffer(out)[0], rows.data_ptr() + first * stride, buffer(positions), stride, size)


@kernel
def _counted_kernel(out: Buffer, epochs: Buffer, net: Network, start: int, width: int) -> None:
    for first in range(uint64(0), out[1], uint64(WIDTH)):
        rows, columns = divide(start + minimum(first + arange(WIDTH), out[1] - uint64(1)), width)
        store(out, first, permute(columns, net, word(net.key, epoch_of_row(epochs, uint64(0), rows))), WIDTH)


def row_permutations(out: torch.Tensor, net: Network, counter: Counter, start: int, width: int) -> None:
    """A matrix's elements from `start` on. Row i is the first `width` indices of its epoch's pass."""
    epochs, first = counter_parts(counter)
    if epochs[1]:
        return _counted_kernel(buffer(out), epochs, net, start, width)
    strided(out, Span(first, start, 1, width), Slice(net.size, 1, 0, 1, 0), IDENTITY, net)


_shape = helper(shape)


@helper
def _network(size: int, key: int) -> Network:
    bits = 0
    while int64(size) - 1 >> bits:
        bits += 1
    low_bits, rows, pairs = _shape(int64(size), bits, max)
    return Network(size, key, uint64(low_bits), uint64(rows), uint64(pairs))


@kernel
def _sized_kernel(out: Buffer, sizes: Buffer, width: int, most: int, key: int, epochs: Buffer, epoch: int) -> int:
    cells = on_stack(CELL_WORDS)
    for row in range(sizes[1]):
        size = get(sizes, row)
        if size > most:
            return uint64(0)
        own = out[0] + row * width * out[2], min(size, width), out[2]
        tweak = word(word(key, epoch_of_row(epochs, epoch, row)), size)
        if size > 128:
            for first in range(uint64(0), own[1], uint64(WIDTH)):
                x = minimum(first + arange(WIDTH), own[1] - uint64(1))
                store(own, first, permute(x, _network(size, key), tweak), WIDTH)
        elif size:  # it would walk often, and a table of its cells is small
            write_cells(cells, _network(size, key), tweak)
            for i in range(own[1]):
                put(own, i, follow(cells, size, i))
        for i in range(own[1], width):
            put(own, i, -1)
    return uint64(1)


def sized_permutations(
    sizes: torch.Tensor, width: int, most: int, key: int, counter: Counter, waits: bool = True
) -> tuple[torch.Tensor, bool]:
    """For each size, the first `width` indices of a permutation, and then -1. A size above `most` is bad."""
    out = torch.empty(sizes.shape[0], width, dtype=torch.int64, device="cpu")
    return out, bool(_sized_kernel(buffer(out), buffer(sizes), width, most, key, *counter_parts(counter)))
