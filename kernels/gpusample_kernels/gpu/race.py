"""Weighted draws without replacement: every item gets a key, and the smallest keys win.

In a short row, an item's place is the number of keys that beat it. For many winners, the keys are sorted.

For k winners among many, a row is dealt into groups of `DEPTH` items, and most items get only a cheap lower bound:

1. Each group gives the least bound of its items, and the true key of the item that has it.
2. The k-th least of those keys is a limit that at least k items meet.
3. A group whose bound is within the limit gets all its true keys, and those within the limit survive.
4. A survivor's place is the number of survivors that beat it.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from .. import spec
from ..spec import FEW_WEIGHTS, Counter, Summary
from ._jit import blocks, counter_parts, kernel, launch, offsets_below, share, share_of_row, store, u32, u64
from .bits import divide, epoch_of_row, philox, read_counter
from .verdicts import Verdict, reject
from .weights import BAD_WEIGHTS, is_bad, load_bits, split_float, widened

FRACTION = tl.constexpr(spec.FRACTION)
ONE = tl.constexpr(spec.ONE)
SQRT_HALF = tl.constexpr(spec.SQRT_HALF)
LN2 = tl.constexpr(spec.LN2)
LOG_TERMS = tl.constexpr(spec.LOG_TERMS)

# The keys of a bad weight, of a row's first draw, which the sum tree has made, and of a zero weight.
BAD, TAKEN, NEVER = map(tl.constexpr, (-1, 0, 2**63 - 1))

# A score is a logarithm in units of 2^-20 octaves, and a key in units of 2^-51. This makes a bound of a score. Reading
# a float's bits as its logarithm errs by up to 0.0861 octaves, and 3/16 is more than twice that.
SCORE_TO_BOUND = tl.constexpr(((1995 + 1023 - 127 - 32) << 51) - (3 << 47))

BLOCK = 512
DEPTH = tl.constexpr(32)
PLACED = tl.constexpr(128)  # the items of a short row that are placed at once
MOST_COMPARISONS = 2**26  # in all the short rows of a call. Beyond that they cost more than other launches would
MOST_KEYS = 2**26  # of a matrix that there is room for at once


@triton.jit
def _exponential(bits: tl.tensor) -> tl.tensor:
    """-ln of a uniform draw, from the basic IEEE operations alone, which give the same bits everywhere."""
    uniform = ((bits >> 11) | 1).to(tl.float64) * tl.full([], 2.0**-53, tl.float64)
    moved = uniform.to(tl.int64, bitcast=True) + (ONE - SQRT_HALF)
    halvings = (1023 - (moved >> 52)).to(tl.float64)
    mantissa = ((moved & FRACTION) + SQRT_HALF).to(tl.float64, bitcast=True)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    square = s * s
    series = tl.zeros_like(s)
    for term in tl.static_range(LOG_TERMS - 1, -1, -1):
        series = series * square + tl.full([], 2.0 / (2 * term + 1), tl.float64)
    return halvings * tl.full([], LN2, tl.float64) - s * series


@triton.jit
def race_keys(
    weights_ptr: tl.tensor, items: tl.tensor, size: tl.tensor, key: tl.tensor, epoch: tl.tensor, taken: tl.tensor
) -> tl.tensor:
    """exponential / weight, as a float with one more bit of exponent, read as an integer."""
    weights = widened(load_bits(weights_ptr + items.to(tl.int64), items < u32(size)))
    mantissa, exponent = split_float(weights)
    divisor = tl.maximum(mantissa.to(tl.int64), 1).to(tl.float64)
    quotient = _exponential(philox(u64(key), u64(items), epoch)[0]) / divisor
    keys = (quotient.to(tl.int64, bitcast=True) >> 1) + ((2047 - exponent.to(tl.int64)) << 51)
    return tl.where(is_bad(weights), BAD, tl.where(weights == 0, NEVER, tl.where(items == taken, TAKEN, keys)))


@triton.jit
def _score(weights: tl.tensor, items: tl.tensor, key: tl.tensor, epoch: tl.tensor) -> tl.tensor:
    """The logarithm of (1 - u) / weight, roughly, with no float64. It bounds the key because -ln u >= 1 - u."""
    rest = ~u32(philox(u64(key), u64(items), epoch)[0] >> 32)
    level = u32(weights >> 32) if weights.dtype == tl.uint64 else (weights >> 3) + ((1023 - 127) << 20)
    return ((rest.to(tl.float32).to(tl.uint32, bitcast=True) >> 3) - level).to(tl.int32)


@triton.jit
def _row(
    row: tl.tensor, firsts_ptr: tl.tensor, counter_ptr: tl.tensor, counter: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The epoch of a row's race, and the item that it has already drawn. A vector has none."""
    if firsts_ptr is None:
        epoch, taken = read_counter(counter_ptr, counter), tl.full([], 2**32 - 1, tl.uint32)
    else:
        epoch, taken = epoch_of_row(counter_ptr, counter, row), u32(tl.load(firsts_ptr + row.to(tl.int64)))
    return epoch, taken


@triton.jit
def write_keys(
    keys_ptr: tl.tensor, weights_ptr: tl.tensor, size: tl.tensor, key: tl.tensor, epoch: tl.tensor, taken: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """All those of a short row, up to a multiple of PLACED. The whole program may then read them."""
    first = 0
    while first < tl.cdiv(size.to(tl.int32), PLACED) * PLACED:
        items = first + tl.arange(0, BLOCK)
        tl.store(keys_ptr + items, race_keys(weights_ptr, u32(items), size, key, epoch, taken))
        first += BLOCK
    tl.debug_barrier()


@triton.jit
def place_by_counting(
    out_ptr: tl.tensor, verdict: tl.tuple, keys_ptr: tl.tensor, first: tl.tensor, size: tl.tensor, count: tl.tensor
) -> None:
    """Write the winners among PLACED items of a short row. A bad weight always wins, and so is noticed."""
    items = first + tl.arange(0, PLACED)
    keys, places, done = tl.load(keys_ptr + items), tl.zeros([PLACED], tl.int32), 0
    above = tl.minimum(keys, NEVER - 1) + 1  # an earlier item also wins a tie
    while done < size.to(tl.int32):
        others_ptr, earlier = keys_ptr + done, items - done
        for other in tl.static_range(8):
            places += (tl.load(others_ptr + other) < tl.where(other < earlier, above, keys)).to(tl.int32)
        done += 8
    wins = (places < count.to(tl.int32)) & (items < size.to(tl.int32))
    tl.store(out_ptr + places, items, wins)
    reject(verdict, tl.max((wins & ((keys == BAD) | (keys == NEVER))).to(tl.int32)) > 0, BAD_WEIGHTS)


@kernel
def _counting_kernel(
    out_ptr: tl.tensor, word_ptr: tl.tensor, keys_ptr: tl.tensor,
    weights_ptr: tl.tensor, firsts_ptr: tl.tensor, counter_ptr: tl.tensor,
    counter: tl.uint64, top: tl.uint64, size: tl.uint64, key: tl.uint64, count: tl.uint64, waits: tl.uint64,
) -> None:  # fmt: skip
    """The programs of one row all write the same keys, so none has to wait for another."""
    row, first = share_of_row(size, PLACED)
    epoch, taken = _row(row + top.to(tl.int64), firsts_ptr, counter_ptr, counter)
    keys_ptr += row * tl.cdiv(size.to(tl.int64), PLACED) * PLACED
    write_keys(keys_ptr, weights_ptr + (row + top.to(tl.int64)) * size.to(tl.int64), size, key, epoch, taken, PLACED)
    place_by_counting(out_ptr + row * count.to(tl.int64), (word_ptr, waits), keys_ptr, first.to(tl.int32), size, count)


def _by_counting(out: torch.Tensor, verdict: Verdict, rows: int, size: int, source: tuple[Any, ...]) -> None:
    programs = rows * -(-size // PLACED.value)
    keys = out.new_empty(programs * PLACED.value)
    launch(_counting_kernel, programs, out, verdict.word, keys, *source, out.shape[-1], verdict.waits)


@kernel
def _groups_kernel(
    leaders_ptr: tl.tensor, bounds_ptr: tl.tensor, found_ptr: tl.tensor,
    weights_ptr: tl.tensor, firsts_ptr: tl.tensor, counter_ptr: tl.tensor,
    counter: tl.uint64, top: tl.uint64, size: tl.uint64, key: tl.uint64, groups: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Item i is in group i mod `groups`, so a thread has a group to itself and neighbours load neighbours.

    A group's leader is the upper half of its key, which is enough for a limit and halves the work of finding one.
    """
    row, first = share_of_row(groups, BLOCK)
    epoch, taken = _row(row + top.to(tl.int64), firsts_ptr, counter_ptr, counter)
    weights_ptr += (row + top.to(tl.int64)) * size.to(tl.int64)
    group = u32(first) + u32(tl.arange(0, BLOCK))
    least, largest = tl.full([BLOCK], 2**31 - 1, tl.int32), load_bits(weights_ptr + group.to(tl.int64), False)
    for layer in tl.range(DEPTH, loop_unroll_factor=4):
        items = group + layer * u32(groups)
        weights = load_bits(weights_ptr + items.to(tl.int64), items < u32(size))
        least = tl.minimum(least, (_score(weights, items, key, epoch) & -DEPTH) | layer)
        largest = tl.maximum(largest, weights)
    keys = race_keys(weights_ptr, group + u32(least & (DEPTH - 1)) * u32(groups), size, key, epoch, taken)
    bounds = tl.where(largest == 0, NEVER, (least.to(tl.int64) << 31) + SCORE_TO_BOUND)
    if firsts_ptr is not None:
        holds_it = group == taken % u32(groups)
        keys, bounds = tl.where(holds_it, TAKEN, keys), tl.where(holds_it, TAKEN, bounds)
    places = row * groups.to(tl.int64) + group.to(tl.int64)
    tl.store(leaders_ptr + places, tl.where(is_bad(largest), BAD, keys) >> 32, group < u32(groups))
    tl.store(bounds_ptr + places, bounds, group < u32(groups))
    tl.store(found_ptr + row, 0, first == 0)


@kernel
def _survivors_kernel(
    keys_ptr: tl.tensor, items_ptr: tl.tensor, found_ptr: tl.tensor, best_ptr: tl.tensor, bounds_ptr: tl.tensor,
    weights_ptr: tl.tensor, firsts_ptr: tl.tensor, counter_ptr: tl.tensor,
    counter: tl.uint64, top: tl.uint64, size: tl.uint64, key: tl.uint64, groups: tl.uint64, count: tl.uint64,
) -> None:  # fmt: skip
    """One warp looks at `DEPTH` groups, and takes those that may hold a winner in turn. A bad row has no survivor."""
    row, first = share_of_row(groups, DEPTH)
    epoch, taken = _row(row + top.to(tl.int64), firsts_ptr, counter_ptr, counter)
    weights_ptr += (row + top.to(tl.int64)) * size.to(tl.int64)
    best_ptr, numbers = best_ptr + row * count.to(tl.int64), tl.arange(0, DEPTH)
    limit = tl.minimum((tl.load(best_ptr + count.to(tl.int64) - 1).to(tl.int64) << 32) + (2**32 - 1), NEVER - 1)
    bounds_ptr += row * groups.to(tl.int64) + first
    bounds = tl.load(bounds_ptr + numbers, first + numbers < groups.to(tl.int64), NEVER)
    waiting = tl.where((bounds <= limit) & (tl.load(best_ptr) != BAD), numbers, DEPTH)
    number = tl.min(waiting)
    while number < DEPTH:
        items = u32(first + number) + u32(numbers) * u32(groups)
        keys = race_keys(weights_ptr, items, size, key, epoch, taken)
        places = row * size.to(tl.int64) + tl.atomic_add(found_ptr + row + 0 * numbers, 1, keys <= limit, sem="relaxed")
        tl.store(keys_ptr + places, keys, keys <= limit)
        tl.store(items_ptr + places, items, keys <= limit)
        number = tl.min(tl.where(waiting > number, waiting, DEPTH))


@kernel
def _places_kernel(
    out_ptr: tl.tensor, word_ptr: tl.tensor, keys_ptr: tl.tensor, items_ptr: tl.tensor, found_ptr: tl.tensor,
    waits: tl.uint64, size: tl.uint64, count: tl.uint64, spread: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, first = share_of_row(spread, BLOCK)
    keys_ptr, items_ptr = keys_ptr + row * size.to(tl.int64), items_ptr + row * size.to(tl.int64)
    found = tl.load(found_ptr + row)
    reject((word_ptr, waits), found < count.to(tl.int64), BAD_WEIGHTS)
    while first < found:
        own = tl.minimum(first + tl.arange(0, BLOCK), found - 1)
        keys, items = tl.load(keys_ptr + own), tl.load(items_ptr + own)
        done, beaten = tl.zeros([], tl.int64), tl.zeros([BLOCK, 32], tl.int32)
        while done < found:
            others = done + tl.arange(0, 32)[None, :]
            earlier = tl.load(items_ptr + others, others < found, 0) < items[:, None]
            beaten += (tl.load(keys_ptr + others, others < found, NEVER) < keys[:, None] + earlier).to(tl.int32)
            done += 32
        places = tl.sum(beaten, 1)
        tl.store(out_ptr + row * count.to(tl.int64) + places, items, places < count.to(tl.int64))
        first += spread.to(tl.int64)


def _by_bounds(out: torch.Tensor, verdict: Verdict, rows: int, size: int, source: tuple[Any, ...]) -> None:
    count, new = out.shape[-1], out.new_empty
    groups = -(-size // DEPTH.value) | 1  # odd, so that periodic weights spread over them
    leaders, bounds, found = new(rows, groups, dtype=torch.int32), new(rows, groups), new(rows)
    launch(_groups_kernel, rows * blocks(groups, 128), leaders, bounds, found, *source, groups, 128)
    best = leaders.topk(count, largest=False).values
    survivors = new(rows, size), new(rows, size, dtype=torch.int32), found  # room for all: few are used
    programs = rows * blocks(groups, DEPTH.value)
    launch(_survivors_kernel, programs, *survivors, best, bounds, *source, groups, count, num_warps=1)
    programs = count // 7 + 1
    numbers = verdict.waits, size, count, 8 * programs, 8
    launch(_places_kernel, rows * programs, out, verdict.word, *survivors, *numbers, num_warps=1)


@kernel
def _keys_kernel(
    keys_ptr: tl.tensor, weights_ptr: tl.tensor, firsts_ptr: tl.tensor, counter_ptr: tl.tensor,
    counter: tl.uint64, top: tl.uint64, size: tl.uint64, key: tl.uint64, count: tl.uint64, width: tl.uint64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    rows, items = divide(first + offsets_below(mine, BLOCK), u64(width))
    epochs, taken = _row(rows + u64(top), firsts_ptr, counter_ptr, counter)
    weights_ptr += ((rows + u64(top)) * u64(size)).to(tl.int64)
    store(keys_ptr, first, mine, race_keys(weights_ptr, u32(items), size, key, epochs, taken), BLOCK)


@kernel
def _settle_kernel(
    out_ptr: tl.tensor, word_ptr: tl.tensor, keys_ptr: tl.tensor, sorted_ptr: tl.tensor, order_ptr: tl.tensor,
    items_ptr: tl.tensor, waits: tl.uint64, width: tl.uint64, count: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The keys were sorted by their leading bits. Each moves past those of its neighbours that tie there and are not
    in order with it. The keys are random, so such ties are few whatever the weights are."""
    row, first = share_of_row(width, BLOCK)
    start, end, wanted = row * width.to(tl.int64), width.to(tl.int64), count.to(tl.int64)
    keys_ptr, sorted_ptr, order_ptr = keys_ptr + start, sorted_ptr + start, order_ptr + start
    own = tl.minimum(first + tl.arange(0, BLOCK), end - 1)
    leading = tl.load(sorted_ptr + own)
    may_win = leading <= tl.load(sorted_ptr + wanted - 1)
    items = tl.load(order_ptr + own, may_win, 0)
    keys, places = tl.load(keys_ptr + items, may_win, 0), own
    drawable = (keys != BAD) & (keys != NEVER)
    reject((word_ptr, waits), tl.max(((own < wanted) & ~drawable).to(tl.int32)) > 0, BAD_WEIGHTS)
    for step in tl.static_range(-1, 2, 2):
        others, tied = own, may_win & drawable
        while tl.max(tied.to(tl.int32)) > 0:
            others += step
            tied &= u64(others) < u64(width)
            tied &= tl.load(sorted_ptr + others, tied, 0) == leading
            theirs = tl.load(keys_ptr + tl.load(order_ptr + others, tied, 0), tied, 0)
            places += tl.where(tied & (theirs < keys if step > 0 else theirs > keys), step, 0)
    if items_ptr is not None:
        items = tl.load(items_ptr + start + items)
    tl.store(out_ptr + row * wanted + places, items, may_win & (places < wanted))


def _by_sorting(out: torch.Tensor, verdict: Verdict, rows: int, size: int, source: tuple[Any, ...]) -> None:
    """Every item gets its key. The winners lie in the `count` runs of items that have the least, which are sorted."""
    count, items = out.shape[-1], None
    run = math.isqrt(size // count) if size >= 2**16 and size >= 16 * count else 1
    keys = out.new_empty(rows, blocks(size, run) * run)
    launch(_keys_kernel, blocks(keys.numel(), BLOCK), keys, *source, keys.numel(), keys.shape[1], BLOCK)
    if run > 1:
        runs = keys.view(rows, -1, run).amin(2).argsort(stable=True)[:, :count].sort().values
        items = (run * runs[:, :, None] + torch.arange(run, device=keys.device)).flatten(1)
        keys = keys.gather(1, items)
    # A radix sort of 32 bits takes half the passes. Of 2^26 keys, up to about 50 tie in them, and more would be slow.
    leading = keys.view(torch.int32)[:, 1::2].contiguous() if size <= MOST_KEYS else keys
    arguments = keys, *leading.sort(stable=True), items, verdict.waits, keys.shape[1], count, 128
    launch(_settle_kernel, rows * blocks(keys.shape[1], 128), out, verdict.word, *arguments, num_warps=1)


def race_rows(
    out: torch.Tensor, verdict: Verdict, weights: torch.Tensor, firsts: torch.Tensor | None, key: int, counter: Counter
) -> None:
    """For a vector, the winners. For each row of a matrix, its item in `firsts` and then the winners among the rest."""
    size, count = weights.shape[-1], out.shape[-1]
    rows, shared = weights.numel() // size, (weights, firsts, *counter_parts(counter))
    if size <= FEW_WEIGHTS and rows * size * max(size, PLACED.value) <= MOST_COMPARISONS:
        return _by_counting(out, verdict, rows, size, (*shared, 0, size, key))
    # Bounds pay while they spare most groups, and placing survivors takes time that grows as their square.
    method = _by_bounds if 4 * count * DEPTH.value <= size and count * count <= 32 * size else _by_sorting
    for top in range(0, rows, step := max(1, MOST_KEYS // size)):
        part = out[top : top + step] if step < rows else out
        method(part, verdict, min(step, rows - top), size, (*shared, top, size, key))


def race(
    weights: torch.Tensor, count: int, key: int, counter: Counter, waits: bool = True, summary: Summary | None = None
) -> tuple[torch.Tensor, bool]:
    """The first `count` items of epoch `counter`, of which there is at least one. Only the CPU gains by a summary."""
    verdict = Verdict(out := weights.new_empty(count, dtype=torch.int64), waits)
    race_rows(out, verdict, weights, None, key, counter)
    return out, verdict.good()
