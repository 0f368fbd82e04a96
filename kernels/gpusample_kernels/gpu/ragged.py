"""Draws from rows of any length, which lie in one vector of weights.

The host does not know the sizes, so it launches a program for each row and some spare ones. With the rows laid end to
end, row i has the programs from i + (the items before it) // piece on, and each takes one piece of it. A piece is just
large enough for the programs to suffice. So a very long row is spread over the whole GPU.
"""

import torch
import triton
import triton.language as tl

from ..spec import Counter
from ._jit import counter_parts, kernel, launch, u32, u64
from .alias import alignment_of, fixed_point
from .bits import bit_length, epoch_of_row, philox
from .race import BAD, NEVER, race_keys
from .verdicts import Verdict, reject
from .weights import is_bad, load_bits, widened

BAD_ROW = tl.constexpr(
    "gpusample.multinomial got a row outside its weights, or a weight that is negative, infinite or NaN. Call it "
    "outside any CUDA graph and without non_blocking=True to learn which"
)

WARP = tl.constexpr(32)  # a program has one, and looks at that many items, winners or draws at a time
LEAST_PIECE_BITS = tl.constexpr(10)
MOST_SPARE = 4096  # programs


@triton.jit
def bounds_of(starts_ptr: tl.tensor, sizes_ptr: tl.tensor, row: tl.tensor, length: tl.tensor) -> tl.tuple:
    """A row's start and size, and whether it lies outside a vector of that length. Such a row counts as empty."""
    start, size = u64(tl.load(starts_ptr + row)), u64(tl.load(sizes_ptr + row))
    outside = (start > u64(length)) | (size > u64(length) - start)
    return tl.where(outside, 0, start.to(tl.int64)), tl.where(outside, 0, size.to(tl.int64)), outside


@triton.jit
def _first_program(ends_ptr: tl.tensor, row: tl.tensor, bits: tl.tensor) -> tl.tensor:
    return row + (u64(tl.load(ends_ptr + row - 1, row > 0, 0)) >> u64(bits)).to(tl.int64)


@triton.jit
def _locate(bounds: tl.tuple, verdict: tl.tuple, BY_ROW: tl.constexpr) -> tl.tuple:
    """This program's row; that row's start, size, first program and number of pieces; and a piece's size.

    Bad sizes spoil the sums in `ends`, so each program also checks the row of its own number, and all is clamped.
    """
    starts_ptr, sizes_ptr, ends_ptr, length, rows, spare = bounds
    own, rows, spare = tl.program_id(0).to(tl.int64), rows.to(tl.int64), spare.to(tl.int64)
    reject(verdict, bounds_of(starts_ptr, sizes_ptr, tl.minimum(own, rows - 1), length)[2], BAD_ROW)
    bits = bit_length(u64(tl.load(ends_ptr + rows - 1)) // u64(spare)).to(tl.int64)
    bits, row = tl.minimum(tl.maximum(bits, LEAST_PIECE_BITS), 62), own
    if not BY_ROW:
        row = tl.minimum(tl.maximum(own - spare, 0), rows - 1)
        candidates = tl.minimum(own + 1, rows) - row
        while candidates > 1:
            half = candidates >> 1
            row = tl.where(_first_program(ends_ptr, row + half, bits) <= own, row + half, row)
            candidates -= half
    start, size, _ = bounds_of(starts_ptr, sizes_ptr, row, length)
    first = tl.minimum(_first_program(ends_ptr, row, bits), rows + spare - 1)
    pieces = tl.minimum((tl.maximum(size - 1, 0) >> bits) + 1, rows + spare - first)
    return row, start, size, first, pieces, tl.full([], 1, tl.int64) << bits


@triton.jit
def _candidates(source: tl.tuple, places: tl.tensor, end: tl.tensor, MERGE: tl.constexpr) -> tl.tensor:
    source_ptr, key, epoch = source
    if MERGE:
        keys = tl.load(source_ptr + places, places < end, NEVER)
    else:
        keys = race_keys(source_ptr, u32(places), end, key, epoch, tl.full([], 2**32 - 1, tl.uint32))
    return keys


@triton.jit
def _next_winners(source: tl.tuple, begin: tl.tensor, end: tl.tensor, last: tl.tuple, MERGE: tl.constexpr) -> tl.tuple:
    """The WARP least pairs of a key and its place that come after the `last` pair, in no order."""
    threads, last_key, last_place, first = tl.arange(0, WARP), last[0], last[1], begin
    best, places = tl.full([WARP], NEVER, tl.int64), begin + threads
    while first < end:
        keys = _candidates(source, first + threads, end, MERGE)
        keys = tl.where((keys > last_key) | ((keys == last_key) & (first + threads > last_place)), keys, NEVER)
        if first == begin:
            best = keys
        else:
            least, worst = tl.min(keys), tl.max(best)
            while least < worst:  # an earlier place wins a tie
                thread = tl.min(tl.where(keys == least, threads, WARP))
                loses = places == tl.max(tl.where(best == worst, places, -1))
                best, places = tl.where(loses, least, best), tl.where(loses, first + thread, places)
                keys = tl.where(threads == thread, NEVER, keys)
                least, worst = tl.min(keys), tl.max(best)
        first += WARP
    return best, places


@kernel
def _race_kernel(
    out_ptr: tl.tensor, word_ptr: tl.tensor, found_ptr: tl.tensor, weights_ptr: tl.tensor,
    starts_ptr: tl.tensor, sizes_ptr: tl.tensor, ends_ptr: tl.tensor, counter_ptr: tl.tensor,
    counter: tl.uint64, waits: tl.uint64, length: tl.uint64, rows: tl.uint64, spare: tl.uint64, count: tl.uint64,
    key: tl.uint64, MERGE: tl.constexpr,
) -> None:  # fmt: skip
    """Each piece writes its winners' keys and items to `found`. To MERGE, each row then finds the winners of those."""
    bounds, verdict = (starts_ptr, sizes_ptr, ends_ptr, length, rows, spare), (word_ptr, waits)
    row, start, size, first, pieces, piece = _locate(bounds, verdict, MERGE)
    own, wanted = tl.program_id(0).to(tl.int64), count.to(tl.int64)
    items_ptr, epoch = found_ptr + (rows + spare).to(tl.int64) * wanted, epoch_of_row(counter_ptr, counter, row)
    if MERGE:
        source, begin, end = (found_ptr + first * wanted, key, epoch), own * 0, pieces * wanted
    else:
        begin = (own - first) * piece
        source, end = (weights_ptr + start, key, epoch), tl.minimum(begin + piece, size)
    done, last_key, last_place = own * 0, own * 0 + (BAD - 1), own * 0
    while (done < wanted) & ((u64(own - first) < u64(pieces)) | MERGE):
        until = tl.where(last_key == NEVER, begin, end)
        keys, places = _next_winners(source, begin, until, (last_key, last_place), MERGE)
        wins_tie = (keys[None, :] == keys[:, None]) & (places[None, :] < places[:, None])
        beaten = (keys[None, :] < keys[:, None]) | wins_tie
        ranks = done + tl.sum(beaten.to(tl.int32), 1)
        if MERGE:
            reject(verdict, tl.min(keys) == BAD, BAD_ROW)
            items = tl.load(items_ptr + first * wanted + places, keys < NEVER, -1)
            tl.store(out_ptr + row * wanted + ranks, items, ranks < wanted)
        else:
            tl.store(found_ptr + own * wanted + ranks, keys, ranks < wanted)
            tl.store(items_ptr + own * wanted + ranks, places, ranks < wanted)
        done, last_key = done + WARP, tl.max(keys)
        last_place = tl.max(tl.where(keys == last_key, places, -1))


@triton.jit
def _over_pieces(found_ptr: tl.tensor, pieces: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest and the sum of what so many pieces have found."""
    largest, total, done = tl.zeros([WARP], tl.int64), tl.zeros([WARP], tl.int64), pieces * 0
    while done < pieces:
        values = tl.load(found_ptr + done + tl.arange(0, WARP), done + tl.arange(0, WARP) < pieces, 0)
        largest, total, done = tl.maximum(largest, values), total + values, done + WARP
    return tl.max(largest), tl.sum(total)


@triton.jit
def _units(weights_ptr: tl.tensor, first: tl.tensor, end: tl.tensor, scaled: tl.tuple) -> tl.tensor:
    left, top, shift = scaled
    items = first + tl.arange(0, WARP)
    return (fixed_point(widened(load_bits(weights_ptr + items, items < end)), left, top) >> shift).to(tl.int64)


@kernel
def _sums_kernel(
    out_ptr: tl.tensor, word_ptr: tl.tensor, found_ptr: tl.tensor, weights_ptr: tl.tensor,
    starts_ptr: tl.tensor, sizes_ptr: tl.tensor, ends_ptr: tl.tensor, counter_ptr: tl.tensor,
    counter: tl.uint64, waits: tl.uint64, length: tl.uint64, rows: tl.uint64, spare: tl.uint64, count: tl.uint64,
    key: tl.uint64, PASS: tl.constexpr,
) -> None:  # fmt: skip
    """In pass 0 each piece finds its largest weight, in pass 1 its units, and in pass 2 the draws that fall in it."""
    bounds, verdict = (starts_ptr, sizes_ptr, ends_ptr, length, rows, spare), (word_ptr, waits)
    row, start, size, first, pieces, piece = _locate(bounds, verdict, False)
    own, threads, sums_ptr = tl.program_id(0).to(tl.int64), tl.arange(0, WARP), found_ptr + (rows + spare).to(tl.int64)
    if u64(own - first) < u64(pieces):
        weights_ptr, begin = weights_ptr + start, (own - first) * piece
        end, found = tl.minimum(begin + piece, size), tl.zeros([WARP], tl.uint64)
        if PASS == 0:
            while begin < end:
                found = tl.maximum(found, widened(load_bits(weights_ptr + begin + threads, begin + threads < end)))
                begin += WARP
            reject(verdict, is_bad(tl.max(found)), BAD_ROW)
            tl.store(found_ptr + own, tl.max(found).to(tl.int64))
        else:
            left, top = alignment_of(u64(_over_pieces(found_ptr + first, pieces)[0]))
            scaled = left, top, bit_length(u64(size)) + 1
        if PASS == 1:
            while begin < end:
                found += u64(_units(weights_ptr, begin, end, scaled))
                begin += WARP
            tl.store(sums_ptr + own, tl.sum(found).to(tl.int64))
        if PASS == 2:
            total, before = _over_pieces(sums_ptr + first, pieces)[1], _over_pieces(sums_ptr + first, own - first)[1]
            units, epoch, done = tl.load(sums_ptr + own), epoch_of_row(counter_ptr, counter, row), own * 0
            while done < count.to(tl.int64):
                wanted, bits = done + threads < count.to(tl.int64), philox(u64(key), u64(done + threads), epoch)[0]
                targets = tl.umulhi(bits, u64(total) + found).to(tl.int64) - before
                mine = wanted & (u64(targets) < u64(units))
                items, item, reached, most = begin + 0 * threads, begin, own * 0, tl.max(tl.where(mine, targets, -1))
                while (reached <= most) & (item < end):
                    sums = reached + tl.cumsum(_units(weights_ptr, item, end, scaled), 0)
                    items += tl.sum((sums[None, :] <= targets[:, None]).to(tl.int32), 1)
                    item, reached = item + WARP, tl.max(sums)
                empty = wanted & (total + (own - first) + 0 * threads == 0)
                tl.store(out_ptr + row * count.to(tl.int64) + done + threads, tl.where(empty, -1, items), mine | empty)
                done += WARP


def ragged_draws(
    weights: torch.Tensor,
    starts: torch.Tensor,
    sizes: torch.Tensor,
    count: int,
    replacement: bool,
    key: int,
    counter: Counter,
    waits: bool = True,
) -> tuple[torch.Tensor, bool]:
    """`count` draws from each row, and -1 where it has no more. A row outside the weights is bad."""
    rows, width = sizes.shape[0], 1 if replacement else count
    needed = rows * weights.shape[0] >> LEAST_PIECE_BITS.value  # if every row were all the weights
    spare = 1 + min(MOST_SPARE, needed, 2**22 // width)  # the last bounds the memory for their winners
    verdict, found = Verdict(out := sizes.new_empty(rows, count), waits), sizes.new_empty(2, rows + spare, width)
    tensors = out, verdict.word, found, weights, starts, sizes, sizes.cumsum(0), *counter_parts(counter)
    arguments = *tensors, verdict.waits, weights.shape[0], rows, spare, count, key
    for stage in (0, 1, 2) if replacement else (False, True):
        programs = rows if stage is True else rows + spare
        launch(_sums_kernel if replacement else _race_kernel, programs, *arguments, stage, num_warps=1)
    return out, verdict.good()
