"""The integer alias table: building it and drawing from it."""

import numpy as np
import torch
from numba import int64, uint32, uint64

from ..spec import BUCKET, MASK32, MASK64, Counter, Scaling, Span
from ._jit import Buffer, buffer, counter_parts, field, get, helper, kernel, store, take
from ._vectors import Vector, arange, minimum, mulhi, narrow, prefetch, read, total, where, widen, write
from .bits import locate, philox
from .units import scaling_of, units_at
from .weights import WIDTH, widened

DRAW_WIDTH = 16  # table reads in flight. From 10^7 buckets on a Zen 3, a draw took 16 ns at 8, 10 at 16 and 14 at 32


@kernel
def _quantise_kernel(surplus: Buffer, weights: Buffer, scaled: Scaling) -> tuple[int, int]:
    given = drawable = arange(WIDTH) & 0
    for first in range(uint64(0), weights[1], uint64(WIDTH)):
        units = units_at(weights, first, scaled)
        given, drawable = given + units, drawable + where(units == 0, uint64(0), 1)
        store(surplus, first, units - BUCKET, WIDTH)
    return total(given), total(drawable)


@helper
def _set(table: Buffer, i: int, value: int) -> None:
    write(table[0] + uint64(i) * uint64(8), int64(value))


@kernel
def _pair_kernel(table: Buffer, queue: Buffer, top_ups: int) -> None:
    """Turn each item's surplus into its bucket. Neither loop branches on the data, which would be unpredictable."""
    front, back = int64(queue[0]), int64(queue[0]) + 4 * (int64(queue[1]) - 1)
    lights, heavies, left = front, back, int64(top_ups)  # the queues grow toward each other
    for i in range(int64(table[1])):
        surplus = int64(get(table, i))
        extra = int64((left > 0) & (surplus > -BUCKET))
        surplus, left = surplus + extra, left - extra
        _set(table, i, where(surplus == 0, i << 32, surplus))
        write(lights, uint32(i))
        write(heavies, uint32(i))
        lights, heavies = lights + 4 * int64(surplus < 0), heavies - 4 * int64(surplus > 0)
    if heavies == back:
        return
    # The donor fills light buckets while it has units to spare. Then it is light itself, and the next heavy fills it.
    donor = int64(read(back, uint32(0)))
    spare, back = int64(get(table, donor)), back - 4
    for _ in range((lights - front + back - heavies) // 4):
        gives = ((spare > 0) & (front < lights)) | (back == heavies)  # the bounds matter only if the sums are wrong
        item = int64(read(where(gives, front, back), uint32(0)))
        front, back = front + 4 * int64(gives), back - 4 * int64(not gives)
        surplus = int64(get(table, item))
        alias = where(spare >= 0, donor, item)
        _set(table, where(gives, item, donor), (alias << 32) | (where(gives, surplus, spare) & MASK32))
        donor, spare = where(gives, donor, item), spare + surplus
    _set(table, donor, donor << 32)


def alias_table(weights: torch.Tensor, waits: bool = True) -> tuple[torch.Tensor, bool]:
    """For each bucket, alias * 2^32 + the units that its own item keeps."""
    weights, count = widened(weights), weights.shape[0]
    surplus = np.empty(count, np.int64)  # NumPy asks for huge pages, which make random reads much cheaper
    table = torch.from_numpy(surplus)
    if not (scaled := scaling_of(weights)):
        return table, False
    given, drawable = _quantise_kernel(buffer(table), buffer(weights), scaled)
    if (missing := count * BUCKET - given) < 0:
        return table, False
    if missing > drawable:
        surplus[surplus.argmax()] += missing - drawable
    queue = torch.from_numpy(np.empty(count + 2, np.int32))
    _pair_kernel(buffer(table), buffer(queue), missing)
    return table, True


@helper
def choose(table: Buffer, bucket: Vector, coin: Vector) -> Vector:
    entry = field(table, bucket, 1, 0)
    return where(coin & MASK32 < entry & MASK32, bucket, entry >> 32)


@helper
def bucket_of(bits: Vector, count: int) -> Vector:
    """mulhi(bits, count) for a count below 2^32, in the multiplications that vector units have."""
    high, carried = narrow(bits >> 32), mulhi(narrow(bits), count)
    return widen(mulhi(high, count) + where(high * count + carried < carried, uint32(1), 0))


@kernel
def _draw_kernel(out: Buffer, positions: Buffer, table: Buffer, key: int, span: Span, epochs: Buffer) -> None:
    count, width = out[1], uint64(DRAW_WIDTH)
    bucket = coin = arange(DRAW_WIDTH)
    for first in range(uint64(0), count + width, width):  # a turn's buckets load while the next turn's are computed
        last_bucket, last_coin = bucket, coin
        if first < count:
            epoch, position = locate(span, positions, first, arange(DRAW_WIDTH), DRAW_WIDTH)
            if epochs[1]:
                epoch = take(epochs, minimum(epoch, epochs[1] - uint64(1)))
            bits, coin = philox(key, position, epoch)
            bucket = bucket_of(bits, table[1])
            prefetch(table[0] + (bucket << 3))
        if first:
            store(out, first - width, choose(table, last_bucket, last_coin), DRAW_WIDTH)


def alias_draws(
    out: torch.Tensor,
    table: torch.Tensor,
    key: int,
    span: Span,
    positions: torch.Tensor | None = None,
    counter: Counter = 0,
) -> None:
    """One independent draw for each place of the span, `counter` epochs later. A vector replaces epoch i by its own."""
    epochs, later = counter_parts(counter, 0)
    span = Span(span.epoch + later & MASK64, *span[1:])
    _draw_kernel(buffer(out), buffer(positions), buffer(table), key, span, epochs)
