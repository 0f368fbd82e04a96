"""Permutations of at most 1,024 items. Each half has at most 32 values, so a round is a table that fits a register."""

from numba import uint16, uint64

from ..spec import Network
from ._jit import Buffer, helper, kernel, put
from ._vectors import arange, as_uint8, as_uint16, minimum, mulhi, on_stack, pick, read, truncate, write
from .bits import round_hash, word

WIDTH = 32
SMALL = WIDTH * WIDTH
CELL_WORDS = SMALL // 2  # a uint16 for each cell, and then its two halves as bytes


@helper
def write_cells(cells: int, net: Network, tweak: int) -> None:
    """Where the network sends each cell of its rectangle. `cells` is the address of `CELL_WORDS` words."""
    lows, highs, count = cells + uint64(2 * SMALL), cells + uint64(3 * SMALL), net.rows << net.low_bits
    halves, mask = truncate(arange(WIDTH)), (uint64(1) << net.low_bits) - uint64(1)
    like = as_uint8(halves)
    for i in range(uint64(0), count, uint64(WIDTH)):
        write(lows + i, like & mask)
        write(highs + i, as_uint8(halves >> net.low_bits) + (i >> net.low_bits))
    for pair in range(net.pairs):
        keys = word(~net.key, pair) ^ tweak
        up = as_uint8(mulhi(round_hash(halves, keys), net.rows))
        across = as_uint8(round_hash(halves, keys >> uint64(32)) >> (uint64(32) - net.low_bits))
        for i in range(uint64(0), count, uint64(WIDTH)):
            low = read(lows + i, like)
            high = read(highs + i, like) + pick(up, low)
            high = minimum(high, high - net.rows)
            write(highs + i, high)
            write(lows + i, (low + pick(across, high)) & mask)
    for i in range(uint64(0), count, uint64(WIDTH)):
        write(cells + i + i, as_uint16(read(highs + i, like)) << net.low_bits | as_uint16(read(lows + i, like)))


@helper
def follow(cells: int, size: int, x: int) -> int:
    """The index at position x."""
    x = uint64(read(cells + x + x, uint16(0)))
    while x >= size:
        x = uint64(read(cells + x + x, uint16(0)))
    return x


@kernel
def write_small(out: Buffer, net: Network, pass_: int, start: int, step: int, length: int) -> None:
    """Positions `step` apart from `start`. After `length` of them the next pass begins, which needs a step of 1."""
    cells, done = on_stack(CELL_WORDS), uint64(0)
    while done < out[1]:
        write_cells(cells, net, word(net.key, pass_))
        count = min(out[1] - done, length - start)
        for i in range(count):
            put(out, done + i, follow(cells, net.size, start + i * step))
        done, pass_, start = done + count, pass_ + uint64(1), uint64(0)
