"""Weighted draws without replacement: every item gets a key, and the smallest keys win.

The leading bits of a key and the item's index are packed into one word, since sorting words is several times faster
than an argsort and needs no second array. Items whose leading bits tie are then ordered by their whole keys.
"""

import heapq
import math

import numpy as np
import torch
from numba import int64, uint64

from ..spec import FRACTION, INFINITY, LN2, LOG_TERMS, MASK64, ONE, SQRT_HALF, TWO_TO_52, Counter, Summary
from ._jit import Buffer, buffer, counter_parts, epoch_of_row, get, helper, kernel, put, take
from ._vectors import Vector, any_of, arange, as_bits, as_float, element, where, write
from .bits import philox
from .weights import WIDTH, decode, load_weights, split_float, summarise, widened

_ANY = 2**63 - 1  # no packed word of a positive weight is above this

# A race estimates its winning key from one item in this many. It is prime, so that periodic weights rarely fool it.
SAMPLE_STRIDE = 61
MOST_IN_HEAP = 64  # more winners than this are quicker to sort


def cutoff_rank(winners: int) -> int:
    """The rank in the sample of a key that is very likely, but not sure, to admit `winners` items."""
    expected = winners // SAMPLE_STRIDE
    return expected + 5 * math.isqrt(expected) + 16


@helper
def _uniform(items: Vector, key: int, epoch: int) -> Vector:
    bits, _ = philox(key, items, (items & 0) + epoch)
    return as_float((bits >> 12) | ONE) - (1 - 2.0**-53)


@helper
def _exponential(uniform: Vector) -> Vector:
    """-ln of a uniform draw, from the basic IEEE operations alone, which give the same bits everywhere."""
    moved = as_bits(uniform) + (ONE - SQRT_HALF)
    halvings = as_float((1023 - (moved >> 52)) | TWO_TO_52) - 2.0**52
    mantissa = as_float((moved & FRACTION) + SQRT_HALF)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    square = s * s
    series = as_float(moved & 0)
    for term in range(LOG_TERMS - 1, -1, -1):
        series = series * square + 2.0 / (2 * term + 1)
    return halvings * LN2 - s * series


@helper
def _keys(uniform: Vector, weights: Vector) -> Vector:
    """exponential / weight, as a float with one more bit of exponent, read as an integer."""
    mantissa, exponent = split_float(weights)
    divisor = as_float((mantissa & FRACTION) | TWO_TO_52) - where(mantissa >> 52 == 0, 2.0**52, 0.0)
    return (as_bits(_exponential(uniform) / divisor) >> 1) + ((2047 - exponent) << 51)


@helper
def _below_keys(uniform: Vector, weights: Vector) -> Vector:
    """A cheap lower bound: -ln u >= 1 - u, and a float's bits are its logarithm to within a tenth of an octave."""
    return (as_bits(1.0 - uniform) >> 1) - (weights >> 1) + ((1995 << 51) - (1 << 49))


@kernel
def _enter_kernel(
    packed: Buffer, weights: Buffer, key: int, epoch: int, least: int, shift: int, bits: int, stride: int, limit: int
) -> int:
    """Pack one group of items in every `stride`, keep the words up to `limit`, and count them. A bad weight gives 0."""
    kept, most = uint64(0), least + (((limit >> bits) + uint64(1)) << shift)
    for first in range(uint64(0), weights[1], stride * uint64(WIDTH)):
        items, weight = first + arange(WIDTH), load_weights(weights, first)
        if any_of(weight >= INFINITY):
            return uint64(0)
        uniform = _uniform(items, key, epoch)
        if any_of(_below_keys(uniform, weight) < most):
            if kept + uint64(WIDTH) > packed[1]:  # more are positive than were counted
                break
            words, written = (((_keys(uniform, weight) - least) >> shift) << bits) | items, kept
            write(packed[0] + written * uint64(8), where(weight == 0, uint64(MASK64), words))
            for i in range(written, written + uint64(WIDTH)):
                one = get(packed, i)
                write(packed[0] + kept * uint64(8), one)
                kept += uint64(one <= limit)
    return kept


@kernel
def _settle_kernel(packed: Buffer, weights: Buffer, key: int, epoch: int, bits: int) -> None:
    """Replace sorted words by their indices, ordering each run of ties by insertion."""
    count, mask, first = packed[1], (uint64(1) << bits) - uint64(1), uint64(0)
    keys = np.empty(16, np.uint64)
    while first < count:
        leading, size = get(packed, first) >> bits, uint64(1)
        while first + size < count and get(packed, first + size) >> bits == leading:
            size += uint64(1)
        if size == 1:
            put(packed, first, get(packed, first) & mask)
        else:
            if size > len(keys):
                keys = np.empty(size, np.uint64)
            for i in range(size):
                item = (arange(WIDTH) & 0) + (get(packed, first + i) & mask)
                whole = element(_keys(_uniform(item, key, epoch), decode(take(weights, item), weights[2])), 0)
                place = i
                while place and keys[place - uint64(1)] > whole:
                    keys[place] = keys[place - uint64(1)]
                    put(packed, first + place, get(packed, first + place - uint64(1)))
                    place -= uint64(1)
                keys[place] = whole
                put(packed, first + place, element(item, 0))
        first += size


def _key_bound(weight: int, power: int) -> int:
    """The key of a weight's leading bit for an exponential draw of 2^power."""
    leading = (weight >> 52) + 52 if weight >> 52 else weight.bit_length()  # that bit is worth 2^(leading - 1075)
    return (1023 + power + 2047 - leading) << 51


def _packing(count: int, summary: Summary) -> tuple[int, int, int]:
    """A key below all others, the trailing bits of a key that do not fit a word, and the bits of an index."""
    least, most = _key_bound(summary.largest, -55), _key_bound(summary.smallest, 6)
    bits = (count + WIDTH).bit_length()
    return least, max(0, (most - least).bit_length() + bits - 63), bits


def race(
    weights: torch.Tensor, count: int, key: int, counter: Counter, waits: bool = True, summary: Summary | None = None
) -> tuple[torch.Tensor, bool]:
    """The first `count` items of epoch `counter`, of which there is at least one. A summary at hand saves a pass."""
    weights, epoch = widened(weights), int(counter) & MASK64
    if count <= MOST_IN_HEAP:
        out = torch.empty(count, dtype=torch.int64, device="cpu")
        return out, bool(_few_kernel(buffer(out), buffer(weights), key, epoch))
    if summary is None:  # a few winners seldom tie, even in words that leave room for any weight
        summary = Summary(len(weights), 1, INFINITY - 1, 0) if 16 * count < len(weights) else summarise(weights)
    if summary.largest >= INFINITY or summary.positives < count:
        return weights, False
    least, shift, bits = _packing(len(weights), summary)
    words = np.empty(summary.positives + WIDTH, np.uint64)  # the pages that a small race never touches cost nothing
    packed = torch.from_numpy(words.view(np.int64))

    def enter(stride: int, limit: int) -> int:
        return _enter_kernel(buffer(packed), buffer(weights), key, epoch, least, shift, bits, stride, limit)

    kept, rank = 0, cutoff_rank(count)
    if rank * SAMPLE_STRIDE < summary.positives and rank < (sampled := enter(SAMPLE_STRIDE, _ANY)):
        kept = enter(1, int(np.partition(words[:sampled], rank)[rank]) | (1 << bits) - 1)
    if kept < count:
        kept = enter(1, _ANY)
    if not count <= kept <= summary.positives:
        return weights, False
    words[:kept].sort()
    _settle_kernel(buffer(packed[:kept]), buffer(weights), key, epoch, bits)
    return packed[:count] if 2 * count > len(words) else torch.from_numpy(words[:count].astype(np.int64)), True


@helper
def winners(out: Buffer, weights: Buffer, taken: int, key: int, epoch: int) -> bool:
    """Fill `out` with the winners other than `taken`, by a heap, and then with -1. False if a weight is bad."""
    best = [(int64(-_ANY), int64(1))] * int64(out[1])  # negated, so that the worst is at the top
    for first in range(uint64(0), weights[1], uint64(WIDTH)):
        weight, uniform = load_weights(weights, first), _uniform(first + arange(WIDTH), key, epoch)
        if any_of(weight >= INFINITY):
            return False
        if any_of(_below_keys(uniform, weight) < uint64(-best[0][0])):
            keys = where(weight == 0, uint64(_ANY), _keys(uniform, weight))
            for i in range(uint64(WIDTH)):
                if element(keys, i) < uint64(-best[0][0]) and first + i != taken:
                    heapq.heapreplace(best, (-int64(element(keys, i)), -int64(first + i)))
    for done in range(uint64(1), out[1] + uint64(1)):
        put(out, out[1] - done, -heapq.heappop(best)[1])
    return True


@helper
def _best(out: Buffer, weights: Buffer, taken: int, key: int, epoch: int) -> bool:
    """False also if too few weights are positive."""
    return winners(out, weights, taken, key, epoch) and get(out, out[1] - uint64(1)) < weights[1]


@kernel
def _few_kernel(out: Buffer, weights: Buffer, key: int, epoch: int) -> int:
    return uint64(_best(out, weights, weights[1], key, epoch))


@kernel
def _race_rows_kernel(
    out: Buffer, totals: Buffer, firsts: Buffer, weights: Buffer, size: int, count: int, key: int,
    epochs: Buffer, epoch: int
) -> None:  # fmt: skip
    for row in range(firsts[1]):
        own, taken = (weights[0] + row * size * weights[2], size, weights[2]), get(firsts, row)
        put(out, row * count, taken)
        rest = out[0] + (row * count + uint64(1)) * out[2], count - uint64(1), out[2]
        if not _best(rest, own, taken, key, epoch_of_row(epochs, epoch, row)):
            put(totals, row, 0)


def race_rows(
    weights: torch.Tensor, firsts: torch.Tensor, totals: torch.Tensor, count: int, key: int, counter: Counter
) -> torch.Tensor:
    """For each row, its item in `firsts` and then the winners among the others. One with too few gets a total of 0."""
    out = torch.empty(len(weights), count, dtype=torch.int64, device="cpu")
    buffers = map(buffer, (out, totals, firsts, weights))
    _race_rows_kernel(*buffers, weights.shape[1], count, key, *counter_parts(counter))
    return out
