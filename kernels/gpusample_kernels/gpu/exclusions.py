"""Draws from an alias table that hit their row's exclusions are drawn again."""

import torch
import triton
import triton.language as tl

from ..spec import Counter, redraws
from ._jit import blocks, column, counter_parts, kernel, launch, share_of_row, u32, u64
from .alias import BUCKET, draw
from .bits import epoch_of_row, read_counter, word
from .ragged import WARP, bounds_of
from .verdicts import Verdict, reject

BAD_EXCLUSION = tl.constexpr(
    "gpusample's AliasTable.sample got an exclusion that is no index of the table, or a row of them that is unsorted "
    "or outside its indices. Call it with a table on the CPU to learn which"
)


@triton.jit
def _is_among(items: tl.tensor, row_ptr: tl.tensor, size: tl.tensor, SORTED: tl.constexpr) -> tl.tensor:
    if SORTED:
        places, candidates = tl.zeros([WARP], tl.int64), size
        while candidates > 1:
            half = candidates >> 1
            places = tl.where(tl.load(row_ptr + places + half) <= items, places + half, places)
            candidates -= half
        found = tl.load(row_ptr + places, places < size, -1) == items
    else:
        found, done = items < 0, size * 0
        while done < size:
            found |= tl.load(row_ptr + done) == items
            done += 1
    return found


@triton.jit
def _scan(
    table_ptr: tl.tensor, buckets: tl.tensor, row_ptr: tl.tensor, size: tl.tensor, targets: tl.tensor,
    SORTED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Lay out the units of all items that are not excluded. Give the item at each target or else -1, and the total."""
    items, total, done = tl.full([WARP], -1, tl.int64), tl.zeros([], tl.uint64), size * 0
    while done < buckets.to(tl.int64):
        bucket = done + tl.arange(0, WARP)
        entry, inside = column(table_ptr + tl.minimum(bucket, buckets.to(tl.int64) - 1), 0), u64(bucket) < u64(buckets)
        alias, kept = (entry >> 32).to(tl.int64), u64(u32(entry))
        given = tl.where(inside & ~_is_among(alias, row_ptr, size, SORTED), BUCKET - kept, 0)
        kept = tl.where(inside & ~_is_among(bucket, row_ptr, size, SORTED), kept, 0)
        ends = total + tl.cumsum(kept + given, 0)
        pending = targets - total < tl.max(ends) - total
        while tl.max(pending.to(tl.int32)) > 0:  # one at a time: comparing all with all would take 200 registers
            target = tl.max(tl.where(pending, targets, 0))
            offsets = target - (ends - kept - given)
            item = tl.max(tl.where(offsets < kept, bucket, tl.where(offsets < kept + given, alias, -1)))
            items, pending = tl.where(targets == target, item, items), pending & (targets != target)
        total, done = tl.max(ends), done + WARP
    return items, total


@kernel
def _exclude_kernel(
    out_ptr: tl.tensor, word_ptr: tl.tensor, table_ptr: tl.tensor, indices_ptr: tl.tensor, starts_ptr: tl.tensor,
    sizes_ptr: tl.tensor, counter_ptr: tl.tensor, counter: tl.uint64, waits: tl.uint64, width: tl.uint64,
    buckets: tl.uint64, length: tl.uint64, most: tl.uint64, key: tl.uint64,
) -> None:  # fmt: skip
    """`length` is that of `indices`, or of each of its rows if it is a matrix."""
    SORTED: tl.constexpr = starts_ptr is not None
    row, first = share_of_row(width, WARP)
    threads = tl.arange(0, WARP)
    start, size, outside = row * length.to(tl.int64), length.to(tl.int64), row < 0
    if SORTED:
        start, size, outside = bounds_of(starts_ptr, sizes_ptr, row, length)
    row_ptr, bad, done = indices_ptr + start, threads < 0, size * 0
    while (first == 0) & (done < size):
        indices = tl.load(row_ptr + done + threads, done + threads < size, -1)
        bad |= u64(indices + 1) > u64(buckets)
        if SORTED:
            bad |= tl.load(row_ptr + done + threads + 1, done + threads + 1 < size, 2**31) < indices
        done += WARP
    reject((word_ptr, waits), outside | (tl.max(bad.to(tl.int32)) > 0), BAD_EXCLUSION)
    places, epoch = row * width.to(tl.int64) + first + threads, read_counter(counter_ptr, counter)
    positions, wanted = places, first + threads < width.to(tl.int64)
    if counter_ptr is not None:  # noqa: SIM102  the first is decided by the compiler
        if counter != 0:
            positions, epoch = first + threads, epoch_of_row(counter_ptr, counter, row)
    own, items, tries = word(word(u64(key), epoch), u64(positions)), tl.load(out_ptr + places, wanted, 0), u64(size * 0)
    hit = wanted & _is_among(items, row_ptr, size, SORTED)
    while (tl.max(hit.to(tl.int32)) > 0) & (tries < u64(most)):
        again = draw(table_ptr, buckets, word(own, 2 * tries), word(own, 2 * tries + 1))
        items, tries = tl.where(hit, again.to(tl.int64), items), tries + 1
        hit &= _is_among(items, row_ptr, size, SORTED)
    if tl.max(hit.to(tl.int32)) > 0:
        total = _scan(table_ptr, buckets, row_ptr, size, own, SORTED)[1]
        targets = tl.umulhi(word(own, 2 * tries), total + 0 * own)
        items = tl.where(hit, _scan(table_ptr, buckets, row_ptr, size, targets, SORTED)[0], items)
    tl.store(out_ptr + places, items, wanted)


def exclude(
    drawn: torch.Tensor,
    table: torch.Tensor,
    indices: torch.Tensor,
    starts: torch.Tensor | None,
    sizes: torch.Tensor | None,
    key: int,
    counter: Counter,
    waits: bool = True,
) -> tuple[torch.Tensor, bool]:
    """Mend a matrix of draws in place. `indices` is a matrix, or with `starts` and `sizes` a vector of sorted rows."""
    (rows, width), buckets, verdict = drawn.shape, table.shape[0], Verdict(drawn, waits)
    tensors = drawn, verdict.word, table, indices, starts, sizes, *counter_parts(counter)
    numbers = verdict.waits, width, buckets, indices.shape[-1], redraws(buckets), key
    launch(_exclude_kernel, rows * blocks(width, WARP.value), *tensors, *numbers, num_warps=1)
    return drawn, verdict.good()
