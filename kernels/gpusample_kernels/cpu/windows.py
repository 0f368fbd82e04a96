"""Shuffles within windows of a line of items."""

import math

import torch
from numba import uint64

from ..spec import Line, Network, Span
from ._jit import Buffer, after, buffer, field, get, helper, kernel, load, put, store
from ._vectors import Vector, any_of, arange, minimum
from .bits import locate, search, word
from .permutation import permute, write_block

WIDTH = 32
TILE = 1024  # places of one run that are shuffled at once


@helper
def _place(position: Vector, length: int, lanes: int) -> Vector:
    """Where a position reads the line."""
    if lanes == 1:
        return position
    offset = position // lanes
    lane = position - offset * lanes
    return lane * (length // lanes) + minimum(lane, length % lanes) + offset


@helper
def _index(table: Buffer, line: Line, x: Vector) -> Vector:
    """That of the item at a place on the line."""
    chunks = after(table, uint64(5) * line.windows)
    chunk = field(after(chunks, uint64(2) * line.chunks), x >> line.bits, 1, 0)
    return x + field(chunks, search(chunks, 2, chunk, line.most, x), 2, 1)


@kernel
def _windows_kernel(
    out: Buffer, positions: Buffer, table: Buffer, line: Line, lanes: int, key: int, span: Span
) -> None:
    start = size = low_bits = rows = pairs = tweak = known = arange(WIDTH) & 0
    for first in range(uint64(0), out[1], uint64(WIDTH)):
        epoch, position = locate(span, positions, first, arange(WIDTH), WIDTH)
        x = _place(position, span.length, lanes)
        if any_of((x - start >= size) | (epoch ^ known > 0)):  # most often each is still in its last window
            row = search(table, 5, x & 0, line.windows, x)
            start, size, low_bits = field(table, row, 5, 0), field(table, row, 5, 1), field(table, row, 5, 2)
            rows, pairs = field(table, row, 5, 3), field(table, row, 5, 4)
            tweak, known = word(word(key, epoch), start), epoch
        x = start + permute(x - start, (size, key, low_bits, rows, pairs), tweak)
        store(out, first, _index(table, line, x), WIDTH)


@kernel
def _runs_kernel(
    out: Buffer, tile: Buffer, table: Buffer, line: Line, lanes: int, period: int, step: int, key: int, span: Span
) -> None:
    """Every `period`-th place of one epoch goes along one run, `step` at a time: a plain block in each window."""
    for first in range(uint64(0), out[1], period * tile[1]):
        end = min(out[1], first + period * tile[1])
        for i in range(first, min(end, first + period)):
            while i < end:
                x = _place(span.start + i * span.step, span.length, lanes)
                row = uint64(5) * search(table, 5, uint64(0), line.windows, x)
                start, window = get(table, row), after(table, row)
                net = Network(get(window, 1), key, get(window, 2), get(window, 3), get(window, 4))
                count = uint64(1) + min((end - i - uint64(1)) // period, (start + net.size - x - uint64(1)) // step)
                part = tile[0], count, tile[2]
                write_block(part, net, word(word(key, span.epoch), start), x - start, step)
                for j in range(uint64(0), count, uint64(8)):  # a scalar search would be compiled to branches
                    store(part, j, _index(table, line, start + load(part, j, arange(8), 8)), 8)
                for j in range(count):
                    put(out, i + j * period, get(tile, j))
                i += count * period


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
    period, step = (number // math.gcd(lanes, span.step) for number in (lanes, span.step))
    long_runs = len(out) >= WIDTH * period and span.length >= WIDTH * step * line.windows
    if positions is None and long_runs and span.stays_below(span.length, len(out)):
        tile = torch.empty(TILE, dtype=torch.int64, device="cpu")
        _runs_kernel(buffer(out), buffer(tile), buffer(table), line, lanes, period, step, key, span)
    else:
        _windows_kernel(buffer(out), buffer(positions), buffer(table), line, lanes, key, span)
