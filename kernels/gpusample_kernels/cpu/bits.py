"""Random bits, where a span's places fall, and searches."""

from numba import uint64

from ..spec import GOLDEN, MIX_A, MIX_B, PHILOX_A, PHILOX_B, PHILOX_STEP_A, PHILOX_STEP_B, ROUND_A, ROUND_B, Span
from ._jit import Buffer, field, helper, load
from ._vectors import Vector, any_of, mulhi, narrow, where, widen


@helper
def word(key: Vector, i: Vector) -> Vector:
    """Output i of SplitMix64 seeded with `key`."""
    z = key + (i + uint64(1)) * uint64(GOLDEN)
    z = (z ^ (z >> uint64(30))) * uint64(MIX_A)
    z = (z ^ (z >> uint64(27))) * uint64(MIX_B)
    return z ^ (z >> uint64(31))


@helper
def round_hash(x: Vector, key: Vector) -> Vector:
    """That of a Feistel round, on uint32."""
    h = x * ROUND_A + key
    return (h ^ (h >> 15)) * ROUND_B


@helper
def philox(key: int, position: Vector, epoch: Vector) -> tuple[Vector, Vector]:
    """Philox4x32-10, as two 64-bit words."""
    c0, c1, c2, c3 = narrow(position), narrow(position >> 32), narrow(epoch), narrow(epoch >> 32)
    k0, k1 = key, key >> uint64(32)
    for _ in range(10):
        c0, c1, c2, c3 = mulhi(c2, PHILOX_B) ^ c1 ^ k0, c2 * PHILOX_B, mulhi(c0, PHILOX_A) ^ c3 ^ k1, c0 * PHILOX_A
        k0, k1 = k0 + uint64(PHILOX_STEP_A), k1 + uint64(PHILOX_STEP_B)
    return widen(c0) | (widen(c1) << 32), widen(c2) | (widen(c3) << 32)


@helper
def divide(x: Vector, size: Vector) -> tuple[Vector, Vector]:
    """divmod, skipping the slow division where it changes nothing."""
    quotient = x & 0
    if any_of(x >= size):
        quotient = x // size
        x = x - quotient * size
    return quotient, x


@helper
def locate(span: Span, positions: Buffer, first: int, offsets: Vector, width: int) -> tuple[Vector, Vector]:
    """The epoch and position of places first + offsets. They are the span's unless `positions` has any."""
    place = span.start + first * span.step
    epoch, places = span.epoch + place // span.length, place % span.length + offsets * span.step
    if positions[1]:
        epoch, places = span.epoch, load(positions, first, offsets, width)
    epochs, position = divide(places, span.length)
    return epoch + epochs, position


@helper
def search(table: Buffer, columns: int, row: Vector, candidates: int, x: Vector) -> Vector:
    """The last of some rows, from `row` on, whose first column is at most x."""
    while candidates > 1:
        half = candidates >> uint64(1)
        row = where(field(table, row + half, columns, 0) <= x, row + half, row)
        candidates -= half
    return row
