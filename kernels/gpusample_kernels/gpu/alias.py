"""The integer alias table: building it in parallel, and drawing from it."""

import torch
import triton
import triton.language as tl

from .. import spec
from ..spec import Span, Summary, alignment, missing_units, scaling
from ._jit import blocks, column, kernel, lanes, launch, row_of, share, store, u32, u64
from .bits import locate, philox, search
from .weights import BLOCK, load_weights, parts_for, report, split_float

BUCKET = tl.constexpr(spec.BUCKET)


@triton.jit
def _fixed(bits: tl.tensor, left: tl.tensor, top: tl.tensor) -> tl.tensor:
    """Weights in 64-bit fixed point, the largest in [2^63, 2^64)."""
    mantissa, exponent = split_float(bits)
    right = u64(top) - exponent
    return tl.where(right < 64, (mantissa << u64(left)) >> (right & 63), tl.zeros_like(bits))


@kernel
def _total_kernel(
    parts_ptr: tl.tensor, weights_ptr: tl.tensor, count: tl.uint64, left: tl.uint64, top: tl.uint64, BLOCK: tl.constexpr
) -> None:
    first, mine = share(count, BLOCK)
    fixed = _fixed(load_weights(weights_ptr, first, mine, BLOCK), left, top)
    report(parts_ptr, 0, tl.sum(u64(u32(fixed))))
    report(parts_ptr, 1, tl.sum(fixed >> 32))


@kernel
def _quantise_kernel(
    parts_ptr: tl.tensor, surplus_ptr: tl.tensor, drawable_ptr: tl.tensor, weights_ptr: tl.tensor, count: tl.uint64,
    left: tl.uint64, top: tl.uint64, scale: tl.uint64, shift: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    units = tl.umulhi(_fixed(load_weights(weights_ptr, first, mine, BLOCK), left, top), u64(scale)) >> u64(shift)
    report(parts_ptr, 0, tl.sum(units))
    report(parts_ptr, 1, tl.sum((units != 0).to(tl.int32)))
    store(surplus_ptr, first, mine, units.to(tl.int64) - BUCKET, BLOCK)
    store(drawable_ptr, first, mine, units != 0, BLOCK)


@kernel
def _split_kernel(
    deficit_ptr: tl.tensor, excess_ptr: tl.tensor, count: tl.uint64, top_ups: tl.uint64, BLOCK: tl.constexpr
) -> None:
    """In place, from each item's surplus and its rank among the drawable items to its deficit and its excess."""
    items = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = items < count.to(tl.int64)
    surplus, rank = tl.load(deficit_ptr + items, mask=mask), tl.load(excess_ptr + items, mask=mask)
    surplus += ((surplus > -BUCKET) & (rank <= top_ups.to(tl.int64))).to(tl.int64)
    tl.store(deficit_ptr + items, tl.maximum(-surplus, 0), mask=mask)
    tl.store(excess_ptr + items, tl.maximum(surplus, 0), mask=mask)


@triton.jit
def _first_above(sums_ptr: tl.tensor, count: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The address of the first sum that exceeds `target`, or of the last."""
    return search(sums_ptr - 1, 1, count, u64(target)) + 1  # a search never reads its first row


@kernel
def _pair_kernel(
    table_ptr: tl.tensor, deficits_ptr: tl.tensor, excesses_ptr: tl.tensor, count: tl.uint64, BLOCK: tl.constexpr
) -> None:
    """What a sweep that hands the excesses to the deficits in order would give, found by searching their sums."""
    first, mine = share(count, BLOCK)
    items = (first + lanes(mine, BLOCK)).to(tl.int64)
    owed = tl.load(deficits_ptr + items - 1, mask=items > 0, other=0)
    deficit, offered = tl.load(deficits_ptr + items) - owed, tl.load(excesses_ptr + items)
    heavy = offered > tl.load(excesses_ptr + items - 1, mask=items > 0, other=0)
    overdraft = tl.load(_first_above(deficits_ptr, count, offered - 1)) - offered
    short = tl.where(heavy, overdraft, deficit)
    alias = _first_above(excesses_ptr, count, tl.where(heavy, offered, owed)).to(tl.int64)
    alias = (alias - excesses_ptr.to(tl.int64)) >> 3
    store(table_ptr, first, mine, tl.where(short > 0, (alias << 32) | (BUCKET - short), items << 32), BLOCK)


def alias_table(weights: torch.Tensor, summary: Summary) -> torch.Tensor:
    """For each bucket, alias * 2^32 + the units that its own item keeps."""
    count, aligned, parts = len(weights), alignment(summary), parts_for(weights, 2)
    programs = parts.shape[1]
    launch(_total_kernel, programs, parts, weights, count, *aligned, BLOCK)
    low, high = parts.sum(1).tolist()
    deficits, excesses, table = (torch.empty_like(weights, dtype=torch.int64) for _ in range(3))
    scale = scaling(count, low + (high << 32))
    launch(_quantise_kernel, programs, parts, deficits, excesses, weights, count, *aligned, *scale, BLOCK)
    given, drawable = parts.sum(1).tolist()
    missing = missing_units(count, given & spec.MASK64)
    if missing > drawable:
        deficits[int(deficits.argmax())] += missing - drawable
    launch(_split_kernel, programs, deficits, excesses.cumsum_(0), count, missing, BLOCK)
    launch(_pair_kernel, programs, table, deficits.cumsum_(0), excesses.cumsum_(0), count, BLOCK)
    return table


@triton.jit
def choose(table_ptr: tl.tensor, count: tl.tensor, bits: tl.tensor, coin: tl.tensor) -> tl.tensor:
    bucket = tl.umulhi(bits, u64(count))
    entry = column(row_of(table_ptr, bucket, 1), 0)
    return tl.where(u32(coin) < u32(entry), bucket, entry >> 32)


@kernel
def _draw_kernel(
    out_ptr: tl.tensor, positions_ptr: tl.tensor, table_ptr: tl.tensor,
    count: tl.uint64, buckets: tl.uint64, key: tl.uint64,
    epoch: tl.uint64, start: tl.uint64, step: tl.uint64, length: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    epochs, position = locate((epoch, start, step, length), positions_ptr, first, mine, BLOCK)
    bits, coin = philox(u64(key), position, epochs)
    store(out_ptr, first, mine, choose(table_ptr, buckets, bits, coin), BLOCK)


def alias_draws(
    out: torch.Tensor, table: torch.Tensor, key: int, span: Span, positions: torch.Tensor | None = None
) -> None:
    """One independent draw for each place of the span."""
    launch(_draw_kernel, blocks(len(out), BLOCK), out, positions, table, len(out), len(table), key, *span, BLOCK)
