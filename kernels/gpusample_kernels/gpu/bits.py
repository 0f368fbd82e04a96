"""Random bits, their counters, where a span's places fall, and searches."""

import triton
import triton.language as tl

from .. import spec
from ._jit import column, offsets_below, u32, u64

GOLDEN = tl.constexpr(spec.GOLDEN)
MIX_A = tl.constexpr(spec.MIX_A)
MIX_B = tl.constexpr(spec.MIX_B)


@triton.jit
def word(key: tl.tensor, i: tl.tensor) -> tl.tensor:
    """Output i of SplitMix64 seeded with `key`."""
    z = key + (i + 1) * tl.full([], GOLDEN, tl.uint64)
    z = (z ^ (z >> 30)) * tl.full([], MIX_A, tl.uint64)
    z = (z ^ (z >> 27)) * tl.full([], MIX_B, tl.uint64)
    return z ^ (z >> 31)


@triton.jit
def philox(key: tl.tensor, position: tl.tensor, epoch: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Philox4x32-10, as two 64-bit words."""
    epoch += tl.zeros_like(position)
    c0, c1, c2, c3 = tl.philox(key, u32(position), u32(position >> 32), u32(epoch), u32(epoch >> 32), 10)
    return u64(c0) | (u64(c1) << 32), u64(c2) | (u64(c3) << 32)


@triton.jit
def read_counter(counter_ptr: tl.tensor, counter: tl.tensor) -> tl.tensor:
    counter = u64(counter)
    if counter_ptr is not None:
        counter = u64(tl.load(counter_ptr))
    return counter


@triton.jit
def epoch_of_row(counter_ptr: tl.tensor, counter: tl.tensor, row: tl.tensor) -> tl.tensor:
    if counter_ptr is None:
        epoch = (u64(counter) << 32) + u64(row)
    else:
        epoch = u64(tl.load(counter_ptr + row.to(tl.int64) * counter.to(tl.int64)))
        epoch = tl.where(counter != 0, epoch, (epoch << 32) + u64(row))
    return epoch


@triton.jit
def bit_length(x: tl.tensor) -> tl.tensor:
    """Of a uint64."""
    length = tl.zeros(x.shape, tl.uint64)
    for power in tl.static_range(5, -1, -1):
        length = tl.where(x >> (length + (1 << power)) != 0, length + (1 << power), length)
    return length + u64(x != 0)


@triton.jit
def divide(x: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """divmod, skipping the slow division where it changes nothing."""
    quotient = tl.zeros_like(x)
    if tl.max((x >= size).to(tl.int32)) > 0:
        quotient = x // size
    return quotient, x - quotient * size


@triton.jit
def locate(
    span: tl.tuple, positions_ptr: tl.tensor, first: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The epoch and position of `size` places from `first`. They are the span's if `positions_ptr` is None."""
    epoch, start, step, length = span
    if positions_ptr is None:
        position = (u64(start) + first * u64(step)) + offsets_below(size, BLOCK) * u64(step)
        epochs = tl.zeros_like(position)
        if u64(start) + (first + u64(size - 1)) * u64(step) >= u64(length):  # the last tells, with no reduction
            epochs = position // u64(length)
            position -= epochs * u64(length)
    else:
        places = u64(tl.load(positions_ptr + (first + offsets_below(size, BLOCK)).to(tl.int64)))
        epochs, position = divide(places, u64(length))
    return u64(epoch) + epochs, position


@triton.jit
def search(row_ptr: tl.tensor, COLUMNS: tl.constexpr, candidates: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The address of the last of some rows, from `row_ptr` on, whose first column is at most x."""
    row_ptr, candidates = row_ptr + tl.zeros(x.shape, tl.int64), candidates.to(tl.int64)
    while candidates > 1:
        half = candidates >> 1
        later_ptr = row_ptr + half * COLUMNS
        row_ptr = tl.where(column(later_ptr, 0) <= x, later_ptr, row_ptr)
        candidates -= half
    return row_ptr
