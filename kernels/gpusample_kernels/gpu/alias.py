"""The integer alias table: building it in parallel, drawing from it, and drawing a few without it.

An item's surplus is its units less a bucket's. A negative one is a deficit and a positive one an excess. The format's
sweep hands the excesses to the deficits in order, so any bucket can be found by searching their running sums. The table
needs those sums at every item. A few draws keep them at every `GROUP`-th, and work out the items in between.

The running sums are kept in two parts, so that no pass must add up the whole: the sum before each stretch of the
weights, and the sum from a stretch's start to each group. All that the passes find lies in one tensor, their `state`.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from .. import spec
from ..spec import FEW_DRAWS, FEW_WEIGHTS, Counter, Span
from ._jit import blocks, column, counter_parts, kernel, launch, offsets_below, row_of, share, store, u32, u64
from .bits import bit_length, locate, philox, read_counter, search
from .verdicts import Verdict, reject
from .weights import BAD_WEIGHTS, is_bad, load_bits, report, split_float

BUCKET = tl.constexpr(spec.BUCKET)

# Each pass over the weights gives a stretch of them to each of at most PROGRAMS programs, which go a TILE at a time.
PROGRAMS = tl.constexpr(1024)
TILE = tl.constexpr(512)
LEAST_STRETCH = 4096
GROUP = 16

# The state has a row for each thing that programs report, then what is known of all the weights, then the groups' sums.
PART_LARGEST, PART_LOW, PART_HIGH, PART_GIVEN, PART_DRAWABLE, PART_LUCKY, PART_SUMS = map(tl.constexpr, range(7))
LEFT, TOP, SCALE, SHIFT, CUT, LUCKY, BONUS, FINISHED, SUMS = (tl.constexpr(8 * PROGRAMS.value + i) for i in range(9))
DEFICITS, EXCESSES = tl.constexpr(0), tl.constexpr(1)  # the two kinds of running sums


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
def _parts(state_ptr: tl.tensor, row: tl.constexpr) -> tl.tensor:
    """A row of reports, and zeros. Programs of this same launch may have written them."""
    numbers, programs = tl.arange(0, PROGRAMS), tl.num_programs(0)
    return u64(tl.load(state_ptr + row * programs + numbers, numbers < programs, 0, volatile=True))


@triton.jit
def _finishes_last(state_ptr: tl.tensor) -> tl.tensor:
    """True in one program, once all have made their reports."""
    tl.debug_barrier()
    return (tl.atomic_add(state_ptr + FINISHED, 1) + 1) % tl.num_programs(0) == 0


@triton.jit
def _largest(state_ptr: tl.tensor, weights_ptr: tl.tensor) -> tl.tensor:
    largest = tl.max(_parts(state_ptr, PART_LARGEST))
    return largest.to(tl.uint64 if weights_ptr.dtype.element_ty == tl.float64 else tl.uint32)


@triton.jit
def alignment_of(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`left` and `top`, as in `spec.Scaling`."""
    mantissa, exponent = split_float(largest)
    return u32(64 - bit_length(u64(mantissa))) & 63, u32(exponent)


@triton.jit
def fixed_point(bits: tl.tensor, left: tl.tensor, top: tl.tensor) -> tl.tensor:
    """Weights in 64-bit fixed point, the largest in [2^63, 2^64)."""
    mantissa, exponent = split_float(bits)
    right = top - u32(exponent)
    return tl.where(right < 64, (u64(mantissa) << u64(left)) >> u64(right & 63), 0)


@triton.jit
def _scaling(count: tl.tensor, low: tl.tensor, halves: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As `spec.scaling`, by long division. `low` is the total modulo 2^64, and `halves` that of the upper 32 bits."""
    high = (halves + ((low - (halves << 32)) >> 32)) >> 32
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
    return (tl.umulhi(fixed_point(bits, left, top), scale) >> shift).to(tl.int64)


@triton.jit
def _store_scaling(state_ptr: tl.tensor, scaling: tl.tuple) -> None:
    for i in tl.static_range(4):
        tl.store(state_ptr + LEFT + i, u64(scaling[i]))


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
    if tl.program_id(0) == 0:
        tl.store(state_ptr + FINISHED, 0)
        tl.store(state_ptr + CUT, 0)


@kernel
def _total_kernel(state_ptr: tl.tensor, weights_ptr: tl.tensor, count: tl.uint64, stretch: tl.uint64) -> None:
    first, end = _stretch(count, stretch)
    left, top = alignment_of(_largest(state_ptr, weights_ptr))
    low, high = tl.zeros([TILE], tl.uint64), tl.zeros([TILE], tl.uint64)
    while first < end:
        fixed = fixed_point(_tile(weights_ptr, first, end, tl.arange(0, TILE)), left, top)
        low, high, first = low + fixed, high + (fixed >> 32), first + TILE
    report(state_ptr, PART_LOW, tl.sum(low))  # modulo 2^64
    report(state_ptr, PART_HIGH, tl.sum(high))
    if _finishes_last(state_ptr):
        scale, shift = _scaling(u64(count), tl.sum(_parts(state_ptr, PART_LOW)), tl.sum(_parts(state_ptr, PART_HIGH)))
        _store_scaling(state_ptr, (left, top, scale, shift))


@kernel
def _units_kernel(state_ptr: tl.tensor, weights_ptr: tl.tensor, count: tl.uint64, stretch: tl.uint64) -> None:
    first, end = _stretch(count, stretch)
    scaling = _stored_scaling(state_ptr)
    most, given = _units(_largest(state_ptr, weights_ptr), scaling), tl.zeros([TILE], tl.int64)
    drawable, lucky = tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.uint32)
    while first < end:
        units = _units(_tile(weights_ptr, first, end, tl.arange(0, TILE)), scaling)
        given, drawable = given + units, drawable + (units > 0).to(tl.int32)
        lucky = tl.maximum(lucky, tl.where(units == most, u32(count) - u32(first), 0))
        first += TILE
    report(state_ptr, PART_GIVEN, tl.sum(given))
    report(state_ptr, PART_DRAWABLE, tl.sum(drawable))
    report(state_ptr, PART_LUCKY, tl.max(tl.where(lucky > 0, lucky - u32(tl.arange(0, TILE)), 0)))  # from the end


@triton.jit
def _store_sums(sums_ptr: tl.tensor, before: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Write the running sum at the start of each value, and give the one after them all."""
    tl.store(sums_ptr + tl.arange(0, values.shape[0]), before + tl.cumsum(values) - values)
    return before + tl.sum(values)


@kernel
def _sums_kernel(
    state_ptr: tl.tensor, weights_ptr: tl.tensor, word_ptr: tl.tensor, waits: tl.uint64, count: tl.uint64,
    stretch: tl.uint64, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    first, end = _stretch(count, stretch)
    scaling, programs = _stored_scaling(state_ptr), tl.num_programs(0)
    missing = ((u64(count) << 32) - tl.sum(_parts(state_ptr, PART_GIVEN))).to(tl.int64)
    drawable = u32(_parts(state_ptr, PART_DRAWABLE))
    bonus = tl.maximum(missing - tl.sum(drawable).to(tl.int64), 0)
    lucky = u32(count) - tl.max(u32(_parts(state_ptr, PART_LUCKY)))
    left = missing - bonus - tl.sum(tl.where(tl.arange(0, PROGRAMS) < tl.program_id(0), drawable, 0)).to(tl.int64)
    cut = tl.where(left > 0, end, first)
    if (left > 0) & (left <= tl.load(state_ptr + PART_DRAWABLE * programs + tl.program_id(0))):  # the gifts end here
        cut = first
        while (left > 0) & (cut < end):
            taking = (_units(_tile(weights_ptr, cut, end, tl.arange(0, TILE)), scaling) > 0).to(tl.int32)
            cut += tl.sum((tl.cumsum(taking) - taking < left).to(tl.int32))
            left -= tl.sum(taking)
        tl.store(state_ptr + CUT, cut)
    deficit, excess = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    excesses_ptr = state_ptr + SUMS + programs * (stretch.to(tl.int64) // GROUP)
    offsets = tl.arange(0, TILE // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    while first < (tl.program_id(0) + 1) * stretch.to(tl.int64):  # past `end` too, so that all stretches are alike
        bits = _tile(weights_ptr, first, end, offsets)
        surplus = _surplus(bits, u32(first) + u32(offsets), count, scaling, (cut, lucky, bonus))
        excesses = tl.sum(tl.maximum(surplus, 0), 1)
        deficit = _store_sums(state_ptr + SUMS + first // GROUP, deficit, excesses - tl.sum(surplus, 1))
        excess = _store_sums(excesses_ptr + first // GROUP, excess, excesses)
        first += TILE
    report(state_ptr, PART_SUMS + DEFICITS, deficit)
    report(state_ptr, PART_SUMS + EXCESSES, excess)
    if _finishes_last(state_ptr):
        numbers, largest = tl.arange(0, PROGRAMS), _largest(state_ptr, weights_ptr)
        for row in tl.static_range(PART_SUMS, PART_SUMS + 2):
            totals = _parts(state_ptr, row).to(tl.int64)
            tl.store(state_ptr + row * programs + numbers, tl.cumsum(totals) - totals, numbers < programs)
        tl.store(state_ptr + LUCKY, lucky)
        tl.store(state_ptr + BONUS, bonus)
        reject((word_ptr, waits), (largest == 0) | is_bad(largest) | (missing < 0), BAD_WEIGHTS)


def _running_sums(weights: torch.Tensor, group: int, verdict: Verdict) -> tuple[Any, ...]:
    """What `_bucket` reads: the state, the weights, their number, the stretches, and the groups in each."""
    count = weights.shape[0]
    stretch = max(LEAST_STRETCH, blocks(count, PROGRAMS.value * TILE.value) * TILE.value)
    programs, groups = blocks(count, stretch), stretch // group
    state = weights.new_empty(SUMS.value + 2 * programs * groups, dtype=torch.int64)
    for function in (_largest_kernel, _total_kernel, _units_kernel):
        launch(function, programs, state, weights, count, stretch, num_warps=2)
    warps = 4 if weights.itemsize == 8 and group > 1 else 2  # with any other, float64 spills in Triton 3.6
    launch(_sums_kernel, programs, state, weights, verdict.word, verdict.waits, count, stretch, group, num_warps=warps)
    return state, weights, count, programs, groups


@triton.jit
def _surplus_of(items: tl.tensor, end: tl.tensor, known: tl.tuple) -> tl.tensor:
    """It is 0 from `end` on."""
    weights_ptr, scaling, gifts = known
    return _surplus(load_bits(weights_ptr + items.to(tl.int64), items < u32(end)), items, end, scaling, gifts)


@triton.jit
def _sums_of(state_ptr: tl.tensor, shape: tl.tuple, kind: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where one kind's running sums are: those before each stretch, and those within them."""
    stretches, groups = shape[1].to(tl.int64), shape[2].to(tl.int64)
    return state_ptr + (PART_SUMS + kind) * stretches, state_ptr + SUMS + kind * stretches * groups


@triton.jit
def _row_number(row_ptr: tl.tensor, table_ptr: tl.tensor) -> tl.tensor:
    return u32((row_ptr.to(tl.int64) - table_ptr.to(tl.int64)) >> 3)


@triton.jit
def _first_above(
    state_ptr: tl.tensor, shape: tl.tuple, KIND: tl.constexpr, target: tl.tensor, known: tl.tuple, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first item whose running deficit, or excess, exceeds `target`; and that sum."""
    count, stretches, groups = shape
    outer_ptr, inner_ptr = _sums_of(state_ptr, shape, KIND)
    stretch_ptr = search(outer_ptr, 1, stretches, target)
    running, start = column(stretch_ptr, 0), _row_number(stretch_ptr, outer_ptr) * u32(groups)
    group_ptr = search(row_of(inner_ptr, start, 1), 1, groups, target - running)
    running, first = running + column(group_ptr, 0), _row_number(group_ptr, inner_ptr) * GROUP
    item = first
    for i in range(GROUP):
        surplus = _surplus_of(first + i, count, known)
        running += tl.where(running <= target, u64(tl.maximum(surplus if KIND == EXCESSES else -surplus, 0)), 0)
        item += u32(running <= target)
    return tl.minimum(item, u32(count) - 1), running


@triton.jit
def _bucket(
    items: tl.tensor, state_ptr: tl.tensor, weights_ptr: tl.tensor, shape: tl.tuple, GROUP: tl.constexpr
) -> tl.tensor:
    """The table's entries for these items. `shape` is the number of items, of stretches, and of groups in each."""
    gifts = column(state_ptr, CUT), column(state_ptr, LUCKY), tl.load(state_ptr + BONUS)
    known = weights_ptr, _stored_scaling(state_ptr), gifts
    surplus, group = _surplus_of(items, shape[0], known), items // GROUP
    heavy = surplus > 0
    # A light item is filled from where the deficits before it end. A heavy one is, from where its own excess ends.
    outer_ptr, inner_ptr = _sums_of(state_ptr, shape, tl.where(heavy, EXCESSES, DEFICITS))
    place = column(row_of(outer_ptr, group // u32(shape[2]), 1), 0) + column(row_of(inner_ptr, group, 1), 0)
    place += u64(tl.maximum(surplus, 0))
    for i in range(GROUP - 1):
        earlier = _surplus_of(group * GROUP + i, items, known)
        place += u64(tl.maximum(tl.where(heavy, earlier, -earlier), 0))
    overdraft = _first_above(state_ptr, shape, DEFICITS, place - 1, known, GROUP)[1] - place
    short = tl.where(heavy, overdraft, u64(-surplus))
    alias = _first_above(state_ptr, shape, EXCESSES, place, known, GROUP)[0]
    return tl.where(short > 0, (u64(alias) << 32) | u64(u32(0 - short)), u64(items) << 32)


@kernel
def _table_kernel(
    table_ptr: tl.tensor, state_ptr: tl.tensor, weights_ptr: tl.tensor, count: tl.uint64, stretches: tl.uint64,
    groups: tl.uint64, GROUP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    items = u32(first + offsets_below(mine, BLOCK))
    entries = _bucket(items, state_ptr, weights_ptr, (count, stretches, groups), GROUP)
    store(table_ptr, first, mine, entries, BLOCK)


def alias_table(weights: torch.Tensor, waits: bool = True) -> tuple[torch.Tensor, bool]:
    """For each bucket, alias * 2^32 + the units that its own item keeps."""
    verdict = Verdict(table := torch.empty_like(weights, dtype=torch.int64), waits)
    launch(_table_kernel, blocks(weights.shape[0], 512), table, *_running_sums(weights, 1, verdict), 1, 512)
    return table, verdict.good()


@triton.jit
def choose(bucket: tl.tensor, entry: tl.tensor, coin: tl.tensor) -> tl.tensor:
    return tl.where(u32(coin) < u32(entry), bucket, entry >> 32)


@kernel
def _few_kernel(
    out_ptr: tl.tensor, counter_ptr: tl.tensor, state_ptr: tl.tensor, weights_ptr: tl.tensor,
    size: tl.uint64, stretches: tl.uint64, groups: tl.uint64, counter: tl.uint64, count: tl.uint64, key: tl.uint64,
    GROUP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    bits, coin = philox(u64(key), first + offsets_below(mine, BLOCK), read_counter(counter_ptr, counter))
    bucket = tl.umulhi(bits, u64(size))
    entry = _bucket(u32(bucket), state_ptr, weights_ptr, (size, stretches, groups), GROUP)
    store(out_ptr, first, mine, choose(bucket, entry, coin), BLOCK)


@kernel
def _short_kernel(
    out_ptr: tl.tensor, word_ptr: tl.tensor, state_ptr: tl.tensor, weights_ptr: tl.tensor, counter_ptr: tl.tensor,
    counter: tl.uint64, waits: tl.uint64, size: tl.uint64, count: tl.uint64, key: tl.uint64,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Every pass and then the draws, for one stretch that fits in registers. All programs write the same state."""
    items, one = tl.arange(0, SIZE), tl.minimum(u64(size), 1)  # Triton 3.6 crashes on a loop that it knows never runs
    bits = load_bits(weights_ptr + items, items < size.to(tl.int32))
    largest = tl.max(bits)
    reject((word_ptr, waits), (largest == 0) | is_bad(largest), BAD_WEIGHTS)
    left, top = alignment_of(largest)
    fixed = fixed_point(bits, left, top)
    scale, shift = _scaling(u64(size), tl.sum(fixed), tl.sum(fixed >> 32))
    scaling = left, top, scale, shift
    units = _units(bits, scaling)
    missing, taking = (size.to(tl.int64) << 32) - tl.sum(units), (units > 0).to(tl.int32)
    gifts = (
        tl.sum((tl.cumsum(taking) - taking < missing).to(tl.int32)),
        tl.min(tl.where(units == _units(largest, scaling), items, SIZE)),
        tl.maximum(missing - tl.sum(taking), 0),
    )
    surplus = _surplus(bits, u32(items), size, scaling, gifts)
    _store_scaling(state_ptr, scaling)
    for i in tl.static_range(3):
        tl.store(state_ptr + CUT + i, gifts[i])
    tl.store(state_ptr + PART_SUMS + tl.arange(0, 2), 0)
    _store_sums(state_ptr + SUMS, 0, tl.maximum(-surplus, 0))
    _store_sums(state_ptr + SUMS + SIZE, 0, tl.maximum(surplus, 0))
    tl.debug_barrier()
    _few_kernel(out_ptr, counter_ptr, state_ptr, weights_ptr, size, one, one * SIZE, counter, count, key, 1, BLOCK)


def few_draws(
    weights: torch.Tensor, count: int, key: int, counter: Counter, waits: bool = True
) -> tuple[torch.Tensor, bool]:
    """The first `count` draws of epoch `counter` that the weights' table would give."""
    verdict = Verdict(out := weights.new_empty(count, dtype=torch.int64), waits)
    size, (counter_ptr, counter) = weights.shape[0], counter_parts(counter)
    if size <= FEW_WEIGHTS and count <= FEW_DRAWS:
        room = 1024 if size <= 1024 else FEW_WEIGHTS
        tensors = out, verdict.word, out.new_empty(SUMS.value + 2 * room), weights, counter_ptr
        numbers = counter, verdict.waits, size, count, key
        launch(_short_kernel, -(-count // 256), *tensors, *numbers, room, 256, num_warps=8)
    else:
        known = _running_sums(weights, GROUP, verdict)
        launch(_few_kernel, blocks(count, 32), out, counter_ptr, *known, counter, count, key, GROUP, 32, num_warps=1)
    return out, verdict.good()


@triton.jit
def draw(table_ptr: tl.tensor, buckets: tl.tensor, bits: tl.tensor, coin: tl.tensor) -> tl.tensor:
    bucket = tl.umulhi(bits, u64(buckets))
    return choose(bucket, column(row_of(table_ptr, bucket, 1), 0), coin)


@kernel
def _draw_kernel(
    out_ptr: tl.tensor, positions_ptr: tl.tensor, table_ptr: tl.tensor, counter_ptr: tl.tensor,
    counter: tl.uint64, count: tl.uint64, buckets: tl.uint64, key: tl.uint64,
    epoch: tl.uint64, start: tl.uint64, step: tl.uint64, length: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    epochs, position = locate((epoch, start, step, length), positions_ptr, first, mine, BLOCK)
    if counter_ptr is None:
        epochs += u64(counter)
    elif counter == 0:
        epochs += u64(tl.load(counter_ptr))
    else:
        epochs = u64(tl.load(counter_ptr + epochs.to(tl.int64)))
    bits, coin = philox(u64(key), position, epochs)
    store(out_ptr, first, mine, draw(table_ptr, buckets, bits, coin), BLOCK)


def alias_draws(
    out: torch.Tensor,
    table: torch.Tensor,
    key: int,
    span: Span,
    positions: torch.Tensor | None = None,
    counter: Counter = 0,
) -> None:
    """One independent draw for each place of the span, `counter` epochs later. A vector replaces epoch i by its own."""
    count, parts = out.shape[0], counter_parts(counter)
    launch(_draw_kernel, -(-count // 1024), out, positions, table, *parts, count, table.shape[0], key, *span, 1024)
