"""A few draws from an alias table that is never built. The GPU's alias.py explains how a bucket is found."""

import numpy as np
import torch
from numba import int64, uint64

from ..spec import BUCKET, MASK32, MASK64, Counter, Scaling
from ._jit import Buffer, after, buffer, get, helper, kernel, put, store
from ._vectors import Vector, arange, element, minimum, prefetch, total, where
from .alias import bucket_of
from .bits import philox, search
from .units import scaling_of, units_at, units_of
from .weights import WIDTH, least, widened

GROUP = 2 * WIDTH  # items between running sums. A group's first report is its deficit, and above that two counts
DRAWABLE, FULL = 40, 48

Gifts = tuple[int, int, int]  # each drawable item before the first gets a unit more, and the second gets the third
Known = tuple[Buffer, Scaling, Gifts]


@helper
def _parts(known: Known, first: int) -> tuple[Vector, Vector]:
    """The deficits and the excesses of WIDTH items."""
    (weights, scaled, (cut, lucky, bonus)), items = known, first + arange(WIDTH)
    units = units_at(weights, first, scaled)
    units = units + where(items < cut, minimum(units, 1), 0) + where(items == lucky, bonus, 0)
    kept = minimum(units, BUCKET)
    return where(items < weights[1], BUCKET - kept, 0), units - kept


@helper
def _sums_before(known: Known, first: int, end: int) -> tuple[int, int]:
    """The deficit and the excess of the items from `first` up to `end`."""
    deficit = excess = arange(WIDTH) & 0
    for start in range(first, end, uint64(WIDTH)):
        (less, more), earlier = _parts(known, start), start + arange(WIDTH) < end
        deficit, excess = deficit + where(earlier, less, 0), excess + where(earlier, more, 0)
    return total(deficit), total(excess)


@helper
def _report_groups(deficits: Buffer, excesses: Buffer, weights: Buffer, scaled: Scaling) -> tuple[int, int]:
    """Before any gift. It gives the missing units and the drawable items."""
    missing = drawable = uint64(0)
    for first in range(uint64(0), weights[1], uint64(GROUP)):
        packed = given = arange(WIDTH) & 0
        for start in range(GROUP // WIDTH):
            units = units_at(weights, first + uint64(start * WIDTH), scaled)
            counted = where(units < BUCKET, units, BUCKET + (1 << FULL)) + where(units == 0, uint64(0), 1 << DRAWABLE)
            packed, given = packed + counted, given + units
        report, room = total(packed), minimum(weights[1] - first, uint64(GROUP)) << uint64(32)
        kept = report & uint64((1 << DRAWABLE) - 1)
        put(deficits, first // uint64(GROUP) + uint64(1), report - kept + (room - kept))
        put(excesses, first // uint64(GROUP) + uint64(1), total(given) - kept)
        missing, drawable = missing + room - total(given), drawable + (report >> uint64(DRAWABLE) & uint64(255))
    return missing, drawable


@helper
def _first_largest(weights: Buffer, scaled: Scaling) -> int:
    most = units_of((arange(WIDTH) & 0) + scaled.largest, weights[2], scaled)
    for first in range(uint64(0), weights[1], uint64(WIDTH)):
        found = where(units_at(weights, first, scaled) == most, first + arange(WIDTH), weights[1])
        if total(weights[1] - found):
            return least(found)
    return uint64(0)


@helper
def _run_sums(deficits: Buffer, excesses: Buffer, weights: Buffer, scaled: Scaling, left: int, bonus: int) -> Gifts:
    """Turn the reports into the sums before each group. A gift lessens a deficit, or adds to a full item's excess."""
    cut, lucky = uint64(0), _first_largest(weights, scaled) if bonus else weights[1]
    for group in range(uint64(1), deficits[1]):
        first, report = (group - uint64(1)) * uint64(GROUP), get(deficits, group)
        deficit, excess = report & uint64((1 << DRAWABLE) - 1), get(excesses, group)
        takers, full = report >> uint64(DRAWABLE) & uint64(255), report >> uint64(FULL)
        irregular = lucky - first < GROUP
        if left > takers:
            deficit, excess, left, cut = deficit - takers + full, excess + full, left - takers, first + uint64(GROUP)
        elif left:
            cut, irregular = first, True
            while left and cut < weights[1]:
                left, cut = left - uint64(element(units_at(weights, cut, scaled), 0) > 0), cut + uint64(1)
        if irregular:
            deficit, excess = _sums_before((weights, scaled, (cut, lucky, bonus)), first, first + uint64(GROUP))
        put(deficits, group, get(deficits, group - uint64(1)) + deficit)
        put(excesses, group, get(excesses, group - uint64(1)) + excess)
    return cut, lucky, bonus


@helper
def _first_above(sums: Buffer, group: int, of_excess: bool, target: int, known: Known) -> tuple[int, int]:
    """The first item of a group whose running deficit or excess is above `target`, and that sum."""
    running, item = get(sums, group), group * uint64(GROUP)
    for start in range(GROUP // WIDTH):
        less, more = _parts(known, group * uint64(GROUP) + uint64(start * WIDTH))
        parts = more if of_excess else less
        for i in range(WIDTH):
            running += element(parts, i) if running <= target else uint64(0)
            item += uint64(running <= target)
    return minimum(item, known[0][1] - uint64(1)), running


@kernel
def _few_kernel(out: Buffer, sums: Buffer, weights: Buffer, scaled: Scaling, key: int, epoch: int) -> int:
    groups, zeros = sums[1] // uint64(2) - uint64(1), arange(WIDTH) & 0
    deficits, excesses = (sums[0], groups + uint64(1), sums[2]), after(sums, groups + uint64(1))
    put(deficits, 0, 0)
    put(excesses, 0, 0)
    missing, drawable = _report_groups(deficits, excesses, weights, scaled)
    gifts = minimum(missing, drawable)
    known = weights, scaled, _run_sums(deficits, excesses, weights, scaled, gifts, missing - gifts)
    for first in range(uint64(0), out[1], uint64(WIDTH)):  # so many at a time, so that their cache misses overlap
        bits, coins = philox(key, first + arange(WIDTH), zeros + epoch)
        buckets, places, shorts = bucket_of(bits, weights[1]), zeros, zeros
        prefetch(weights[0] + buckets * weights[2])
        for i in range(WIDTH):
            item, own = element(buckets, i), arange(WIDTH) == i
            group, (less, more) = item // uint64(GROUP), _parts(known, item)
            deficit, excess = _sums_before(known, group * uint64(GROUP), item)
            spare = element(more, 0)
            place = get(excesses, group) + excess + spare if spare else get(deficits, group) + deficit
            short = uint64(MASK64) if spare else element(less, 0)
            places, shorts = where(own, place, places), where(own, short, shorts)
        debtors, donors = search(deficits, 1, zeros, groups, places - 1), search(excesses, 1, zeros, groups, places)
        for i in range(WIDTH):
            place, short = element(places, i), element(shorts, i)
            if short == uint64(MASK64):  # a heavy item, which is short by what its last gift overdrew
                short = _first_above(deficits, element(debtors, i), False, place - uint64(1), known)[1] - place
            if (element(coins, i) & uint64(MASK32)) + short >= uint64(BUCKET):
                alias = _first_above(excesses, element(donors, i), True, place, known)[0]
                buckets = where(arange(WIDTH) == i, alias, buckets)
        store(out, first, buckets, WIDTH)
    return uint64(int64(missing) >= 0)


def few_draws(
    weights: torch.Tensor, count: int, key: int, counter: Counter, waits: bool = True
) -> tuple[torch.Tensor, bool]:
    """The first `count` draws of epoch `counter` that the weights' table would give."""
    weights, out = widened(weights), torch.empty(count, dtype=torch.int64, device="cpu")
    if not (scaled := scaling_of(weights)):
        return out, False
    sums = torch.from_numpy(np.empty(2 * (-(-weights.shape[0] // GROUP) + 1), np.int64))
    return out, bool(_few_kernel(buffer(out), buffer(sums), buffer(weights), scaled, key, int(counter) & MASK64))
