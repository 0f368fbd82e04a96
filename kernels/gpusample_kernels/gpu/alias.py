"""The integer alias table: building it in parallel, drawing from it, and drawing a few without it. Nothing waits.

An item's surplus is its units less a bucket's. A negative one is a deficit and a positive one an excess. The format's
sweep hands the excesses to the deficits in order, so any bucket can be found by searching their running sums. The table
needs those sums at every item. A few draws keep them at every `GROUP`-th, and work out the items in between.
"""

import torch
import triton
import triton.language as tl

from .. import spec
from ..spec import Counter, Span, Verdict
from ._jit import (
    bit_length,
    blocks,
    column,
    counter_parts,
    kernel,
    lanes,
    launch,
    read_counter,
    row_of,
    share,
    store,
    u32,
    u64,
)
from .bits import locate, philox, search
from .weights import is_bad, load_bits, report, split_float

BUCKET = tl.constexpr(spec.BUCKET)

# Each pass over the weights gives a stretch of them to each of at most PROGRAMS programs, which go a TILE at a time.
PROGRAMS = tl.constexpr(1024)
TILE = tl.constexpr(512)
LEAST_STRETCH = 4096
GROUP = 16

# What a program reports to the next pass, and what is then known of all the weights.
PART_LARGEST, PART_LOW, PART_HIGH, PART_GIVEN, PART_DRAWABLE, PART_LUCKY = map(tl.constexpr, range(6))
LEFT, TOP, SCALE, SHIFT, CUT, LUCKY, BONUS = (tl.constexpr(6 * PROGRAMS.value + i) for i in range(7))


@triton.jit
def _stretch(count: tl.tensor, stretch: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = tl.program_id(0).to(tl.int64) * stretch.to(tl.int64)
    return first, tl.minimum(first + stretch.to(tl.int64), count.to(tl.int64))


@triton.jit
def _tile(weights_ptr: tl.tensor, first: tl.tensor, end: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """With no mask, a thread loads 16 bytes at once, and has less to pass on in a group's sum."""
    if first + TILE <= end:
        bits = load_bits(weights_ptr + first // TILE * TILE + offsets, True)
    else:
        bits = load_bits(weights_ptr + first + offsets, offsets < (end - first).to(tl.int32))
    return bits


@triton.jit
def _parts(state_ptr: tl.tensor, row: tl.constexpr, programs: tl.tensor) -> tl.tensor:
    """The reports of the first so many programs, and zeros."""
    numbers = tl.arange(0, PROGRAMS)
    return u64(tl.load(state_ptr + row * tl.num_programs(0) + numbers, numbers < programs, 0))


@triton.jit
def _largest(state_ptr: tl.tensor, weights_ptr: tl.tensor) -> tl.tensor:
    largest = tl.max(_parts(state_ptr, PART_LARGEST, tl.num_programs(0)))
    return largest.to(tl.uint64 if weights_ptr.dtype.element_ty == tl.float64 else tl.uint32)


@triton.jit
def _alignment(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`left` and `top`, as in `spec.Scaling`."""
    mantissa, exponent = split_float(largest)
    return u32(64 - bit_length(u64(mantissa))) & 63, u32(exponent)


@triton.jit
def _fixed(bits: tl.tensor, left: tl.tensor, top: tl.tensor) -> tl.tensor:
    """Weights in 64-bit fixed point, the largest in [2^63, 2^64)."""
    mantissa, exponent = split_float(bits)
    right = top - u32(exponent)
    return tl.where(right < 64, (u64(mantissa) << u64(left)) >> u64(right & 63), 0)


@triton.jit
def _scaling(count: tl.tensor, high: tl.tensor, low: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As `spec.scaling` for a total of high * 2^64 + low, by long division."""
    too_large, scale = (high == 0) & (count << 32 >= low), count * 0
    zeros = (32 + bit_length(high)).to(tl.int32) - bit_length(count).to(tl.int32) - 1
    steps = tl.minimum(tl.maximum(zeros, 0), 31)  # so many give zeros, and are skipped
    rest_high, rest_low = count >> u64(32 - steps), count << u64(32 + steps)
    while scale >> 63 == 0:
        rest_high, rest_low = (rest_high << 1) | (rest_low >> 63), rest_low << 1
        less = rest_high - high - u64(rest_low < low)
        fits = less.to(tl.int64) >= 0
        rest_high, rest_low = tl.where(fits, less, rest_high), tl.where(fits, rest_low - low, rest_low)
        scale, steps = scale + scale + u64(fits), steps + 1
    return tl.where(too_large, ~(count * 0), scale), tl.where(too_large, 0, u64(steps - 64))


@triton.jit
def _units(bits: tl.tensor, scaling: tl.tuple) -> tl.tensor:
    left, top, scale, shift = scaling
    return (tl.umulhi(_fixed(bits, left, top), scale) >> shift).to(tl.int64)


@triton.jit
def _stored_scaling(state_ptr: tl.tensor) -> tl.tuple:
    return u32(column(state_ptr, LEFT)), u32(column(state_ptr, TOP)), column(state_ptr, SCALE), column(state_ptr, SHIFT)


@triton.jit
def _surplus(bits: tl.tensor, items: tl.tensor, count: tl.tensor, scaling: tl.tuple, gifts: tl.tuple) -> tl.tensor:
    """Of the units that rounding left over, each drawable item before `cut` gets one, and `lucky` gets the rest."""
    cut, lucky, bonus = gifts
    units = _units(bits, scaling)
    units += ((units > 0) & (items < u32(cut))).to(tl.int64) + tl.where(items == u32(lucky), bonus, 0)
    return tl.where(items < u32(count), units - BUCKET, 0)


@kernel
def _largest_kernel(state_ptr: tl.tensor, weights_ptr: tl.tensor, count: tl.uint64, stretch: tl.uint64) -> None:
    first, end = _stretch(count, stretch)
    largest = _tile(weights_ptr, first, end, tl.arange(0, TILE))
    while first + TILE < end:
        first += TILE
        largest = tl.maximum(largest, _tile(weights_ptr, first, end, tl.arange(0, TILE)))
    report(state_ptr, PART_LARGEST, tl.max(largest))


@kernel
def _total_kernel(state_ptr: tl.tensor, weights_ptr: tl.tensor, count: tl.uint64, stretch: tl.uint64) -> None:
    first, end = _stretch(count, stretch)
    left, top = _alignment(_largest(state_ptr, weights_ptr))
    low, high = tl.zeros([TILE], tl.uint64), tl.zeros([TILE], tl.uint64)
    while first < end:
        fixed = _fixed(_tile(weights_ptr, first, end, tl.arange(0, TILE)), left, top)
        low, high, first = low + fixed, high + (fixed >> 32), first + TILE
    report(state_ptr, PART_LOW, tl.sum(low))  # modulo 2^64
    report(state_ptr, PART_HIGH, tl.sum(high))


@kernel
def _units_kernel(state_ptr: tl.tensor, weights_ptr: tl.tensor, count: tl.uint64, stretch: tl.uint64) -> None:
    first, end = _stretch(count, stretch)
    largest = _largest(state_ptr, weights_ptr)
    programs = tl.num_programs(0)
    low, high = tl.sum(_parts(state_ptr, PART_LOW, programs)), tl.sum(_parts(state_ptr, PART_HIGH, programs))
    left, top = _alignment(largest)
    scale, shift = _scaling(u64(count), (high + ((low - (high << 32)) >> 32)) >> 32, low)
    scaling = left, top, scale, shift
    if tl.program_id(0) == 0:
        for i in tl.static_range(4):
            tl.store(state_ptr + LEFT + i, u64(scaling[i]))
        tl.store(state_ptr + CUT, 0)
    most, given = _units(largest, scaling), tl.zeros([TILE], tl.int64)
    drawable, lucky = tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.uint32)
    while first < end:
        units = _units(_tile(weights_ptr, first, end, tl.arange(0, TILE)), scaling)
        given, drawable = given + units, drawable + (units > 0).to(tl.int32)
        lucky = tl.maximum(lucky, tl.where(units == most, u32(count) - u32(first), 0))
        first += TILE
    report(state_ptr, PART_GIVEN, tl.sum(given))
    report(state_ptr, PART_DRAWABLE, tl.sum(drawable))
    report(state_ptr, PART_LUCKY, tl.max(tl.where(lucky > 0, lucky - u32(tl.arange(0, TILE)), 0)))  # from the end


@kernel
def _sums_kernel(
    state_ptr: tl.tensor, weights_ptr: tl.tensor, sums_ptr: tl.tensor, verdict_ptr: tl.tensor,
    count: tl.uint64, stretch: tl.uint64, groups: tl.uint64, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Write a zero, then each group's deficit, then each group's excess."""
    first, end = _stretch(count, stretch)
    scaling = _stored_scaling(state_ptr)
    programs = tl.num_programs(0)
    missing = ((u64(count) << 32) - tl.sum(_parts(state_ptr, PART_GIVEN, programs))).to(tl.int64)
    drawable = u32(_parts(state_ptr, PART_DRAWABLE, programs))
    bonus = tl.maximum(missing - tl.sum(drawable).to(tl.int64), 0)
    lucky = u32(count) - tl.max(u32(_parts(state_ptr, PART_LUCKY, programs)))
    left = missing - bonus - tl.sum(tl.where(tl.arange(0, PROGRAMS) < tl.program_id(0), drawable, 0)).to(tl.int64)
    cut = tl.where(left > 0, end, first)
    if (left > 0) & (left <= tl.load(state_ptr + PART_DRAWABLE * programs + tl.program_id(0))):  # the gifts end here
        cut = first
        while (left > 0) & (cut < end):
            taking = (_units(_tile(weights_ptr, cut, end, tl.arange(0, TILE)), scaling) > 0).to(tl.int32)
            cut += tl.sum((tl.cumsum(taking) - taking < left).to(tl.int32))
            left -= tl.sum(taking)
        tl.store(state_ptr + CUT, cut)
    if tl.program_id(0) == 0:
        largest = _largest(state_ptr, weights_ptr)
        tl.store(verdict_ptr, (largest != 0) & ~is_bad(largest) & (missing >= 0))
        tl.store(state_ptr + LUCKY, lucky)
        tl.store(state_ptr + BONUS, bonus)
        tl.store(sums_ptr, 0)
    numbers = tl.arange(0, TILE // GROUP)
    while first < end:
        offsets = numbers[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        bits = _tile(weights_ptr, first, end, offsets)
        surplus = _surplus(bits, u32(first) + u32(offsets), count, scaling, (cut, lucky, bonus))
        excess, deficits_ptr = tl.sum(tl.maximum(surplus, 0), 1), sums_ptr + 1 + first // GROUP + numbers
        tl.store(deficits_ptr, excess - tl.sum(surplus, 1), first + numbers * GROUP < end)
        tl.store(deficits_ptr + groups.to(tl.int64), excess, first + numbers * GROUP < end)
        first += TILE


def _running_sums(weights: torch.Tensor, group: int) -> tuple[tuple[torch.Tensor, ...], int, Verdict]:
    """The tensors that `_bucket` reads, and the number of groups. The excesses' sums carry on from the deficits'."""
    count = weights.shape[0]
    stretch, groups = max(LEAST_STRETCH, blocks(count, PROGRAMS.value * TILE.value) * TILE.value), -(-count // group)
    state = weights.new_empty(BONUS.value + 1, dtype=torch.int64)
    sums = state.new_empty(2 * groups + 1)
    verdict, programs = weights.new_empty((), dtype=torch.bool), -(-count // stretch)
    for function in (_largest_kernel, _total_kernel, _units_kernel):
        launch(function, programs, state, weights, count, stretch, num_warps=2)
    launch(_sums_kernel, programs, state, weights, sums, verdict, count, stretch, groups, group, num_warps=2)
    return (state, weights, sums.cumsum_(0)), groups, verdict


@triton.jit
def _surplus_of(items: tl.tensor, end: tl.tensor, known: tl.tuple) -> tl.tensor:
    """It is 0 from `end` on."""
    weights_ptr, scaling, gifts = known
    return _surplus(load_bits(weights_ptr + items.to(tl.int64), items < u32(end)), items, end, scaling, gifts)


@triton.jit
def _first_above(
    sums_ptr: tl.tensor, SIGN: tl.constexpr, target: tl.tensor, count: tl.tensor, groups: tl.tensor, known: tl.tuple,
    GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The first item whose running excess, or with a SIGN of -1 deficit, exceeds `target`; and that sum."""
    group_ptr = search(sums_ptr, 1, groups, target)
    running, first = column(group_ptr, 0), u32((group_ptr.to(tl.int64) - sums_ptr.to(tl.int64)) >> 3) * GROUP
    item = first
    for i in range(GROUP):
        running += tl.where(running <= target, u64(tl.maximum(SIGN * _surplus_of(first + i, count, known), 0)), 0)
        item += u32(running <= target)
    return tl.minimum(item, u32(count) - 1), running


@triton.jit
def _bucket(
    items: tl.tensor, state_ptr: tl.tensor, weights_ptr: tl.tensor, sums_ptr: tl.tensor, count: tl.tensor,
    groups: tl.tensor, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The table's entries for these items."""
    gifts = column(state_ptr, CUT), column(state_ptr, LUCKY), tl.load(state_ptr + BONUS)
    known = weights_ptr, _stored_scaling(state_ptr), gifts
    excesses_ptr, surplus = row_of(sums_ptr, groups, 1), _surplus_of(items, count, known)
    heavy, total = surplus > 0, column(excesses_ptr, 0)
    # A light item is filled from where the deficits before it end. A heavy one is, from where its own excess ends.
    place = column(row_of(sums_ptr, u64(items // GROUP) + tl.where(heavy, u64(groups), 0), 1), 0)
    place += tl.where(heavy, u64(surplus) - total, 0)
    for i in range(GROUP - 1):
        earlier = _surplus_of(items // GROUP * GROUP + i, items, known)
        place += u64(tl.maximum(tl.where(heavy, earlier, -earlier), 0))
    overdraft = _first_above(sums_ptr, -1, place - 1, count, groups, known, GROUP)[1] - place
    short = tl.where(heavy, overdraft, u64(-surplus))
    alias = _first_above(excesses_ptr, 1, total + place, count, groups, known, GROUP)[0]
    return tl.where(short > 0, (u64(alias) << 32) | u64(u32(0 - short)), u64(items) << 32)


@kernel
def _table_kernel(
    table_ptr: tl.tensor, state_ptr: tl.tensor, weights_ptr: tl.tensor, sums_ptr: tl.tensor, count: tl.uint64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    entries = _bucket(u32(first + lanes(mine, BLOCK)), state_ptr, weights_ptr, sums_ptr, count, count, 1)
    store(table_ptr, first, mine, entries, BLOCK)


def alias_table(weights: torch.Tensor) -> tuple[torch.Tensor, Verdict]:
    """For each bucket, alias * 2^32 + the units that its own item keeps."""
    (known, count, verdict), table = _running_sums(weights, 1), torch.empty_like(weights, dtype=torch.int64)
    launch(_table_kernel, blocks(count, 512), table, *known, count, 512)
    return table, verdict


@triton.jit
def choose(bucket: tl.tensor, entry: tl.tensor, coin: tl.tensor) -> tl.tensor:
    return tl.where(u32(coin) < u32(entry), bucket, entry >> 32)


@kernel
def _few_kernel(
    out_ptr: tl.tensor, state_ptr: tl.tensor, weights_ptr: tl.tensor, sums_ptr: tl.tensor, counter_ptr: tl.tensor,
    counter: tl.uint64, count: tl.uint64, buckets: tl.uint64, groups: tl.uint64, key: tl.uint64,
    GROUP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    bits, coin = philox(u64(key), first + lanes(mine, BLOCK), read_counter(counter_ptr, counter))
    bucket = tl.umulhi(bits, u64(buckets))
    entry = _bucket(u32(bucket), state_ptr, weights_ptr, sums_ptr, buckets, groups, GROUP)
    store(out_ptr, first, mine, choose(bucket, entry, coin), BLOCK)


def few_draws(weights: torch.Tensor, count: int, key: int, counter: Counter) -> tuple[torch.Tensor, Verdict]:
    """The first `count` draws of epoch `counter` that the weights' table would give."""
    (known, groups, verdict), out = _running_sums(weights, GROUP), weights.new_empty(count, dtype=torch.int64)
    arguments = *counter_parts(counter), count, weights.shape[0], groups, key, GROUP, 32
    launch(_few_kernel, blocks(count, 32), out, *known, *arguments, num_warps=1)
    return out, verdict


@kernel
def _draw_kernel(
    out_ptr: tl.tensor, positions_ptr: tl.tensor, table_ptr: tl.tensor, counter_ptr: tl.tensor,
    counter: tl.uint64, count: tl.uint64, buckets: tl.uint64, key: tl.uint64,
    epoch: tl.uint64, start: tl.uint64, step: tl.uint64, length: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    epochs, position = locate((epoch, start, step, length), positions_ptr, first, mine, BLOCK)
    bits, coin = philox(u64(key), position, epochs + read_counter(counter_ptr, counter))
    bucket = tl.umulhi(bits, u64(buckets))
    store(out_ptr, first, mine, choose(bucket, column(row_of(table_ptr, bucket, 1), 0), coin), BLOCK)


def alias_draws(
    out: torch.Tensor,
    table: torch.Tensor,
    key: int,
    span: Span,
    positions: torch.Tensor | None = None,
    counter: Counter = 0,
) -> None:
    """One independent draw for each place of the span, `counter` epochs later."""
    count, parts = out.shape[0], counter_parts(counter)
    launch(_draw_kernel, -(-count // 1024), out, positions, table, *parts, count, table.shape[0], key, *span, 1024)
