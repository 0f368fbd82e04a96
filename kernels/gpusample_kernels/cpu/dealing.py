"""A mixture's close positions, dealt together. A run of consecutive draws gives each node a run of its own.

Only the draws of a node's lighter child are then computed. The heavier gets the gaps between them.
"""

from typing import Any

import torch
from numba import int64, uint16, uint32, uint64

from ..spec import MASK32, MASK64, ONE, STRETCH, TWO_TO_52, Network, Span
from ._jit import Buffer, after, buffer, field, get, helper, kernel, put
from ._vectors import any_of, arange, as_bits, as_float, copy_bytes, mulhi, on_stack, read, where, write
from .bits import divide, search, word
from .permutation import permute
from .small import CELL_WORDS, follow, write_cells

WIDTH = 32
POINT = 2.0**20  # added to a smaller float, it leaves 32 bits after the binary point
TILE = 256  # marks that are hashed at once
RUN = 2**16  # consecutive draws that go down a tree together. A place among them is a uint16
STACK_WORDS = 4 * 32  # a tree has at most 21 levels


@helper
def _count(heap: Buffer, key: int, node: int, draws: int) -> int:
    """How many of a node's first draws go to its lighter child."""
    light, total, due = field(heap, node, 4, 0), field(heap, node, 4, 1), mulhi(draws, field(heap, node, 4, 2))
    due += uint64(draws * light - due * total >= total)
    rest = draws * light - due * total
    return due + uint64(rest >= light and rest > mulhi(word(key, due), total))


@helper
def _find_hits(hits: int, skipped: int, count: int, light: int, total: int, key: int, due: int, draw: int) -> None:
    """Which of a node's draws, counted from `draw`, are its lighter child's from `due` on. Each is a word's upper half.

    The child's draw j is the node's (j * total + max(light - 1, mark j)) // light. Floats give that quotient to within
    2^-30, which settles its whole part unless it is nearly whole. Then integers do.
    """
    start, sparse = due * total - draw * light, total >> uint64(16) >= light  # a sparse child's floats are too coarse
    gap, least = float(total) / float(light), 1 + (float(light) - 0.5) / float(total)
    origin = float(int64(start)) / float(light) - gap + (POINT + 2.0**-28)
    steps = as_float(skipped + arange(8) | TWO_TO_52) - 2.0**52
    for first in range(skipped, skipped + count, uint64(8)):
        hashed, tile = word(key, due + first + arange(8)), hits + (first - skipped << uint64(3))
        fraction = as_float(hashed >> 12 | ONE)  # plus 1
        fixed = as_bits((where(fraction < least, least, fraction) + steps) * gap + origin) - as_bits(POINT)
        write(tile, fixed)
        steps = steps + 8.0
        if sparse or any_of(fixed & MASK32 < 32):
            for i in range(uint64(8)):
                hit = read(tile + (i << uint64(3)), uint64(0)) >> uint64(32)
                reach = start + (first + i) * total + max(light - uint64(1), mulhi(word(key, due + first + i), total))
                hit = reach // light if sparse else hit - (reach - hit * light >> uint64(63))
                write(tile + (i << uint64(3)), hit << uint64(32))


@helper
def _divide_run(heap: Buffer, key: int, node: int, draw: int, run: int, count: int) -> tuple[int, int]:
    """Copy the places at `run` to just after them, the lighter child's first. Returns its first draw, and its count."""
    light, total, key = field(heap, node, 4, 0), field(heap, node, 4, 1), word(key, node)
    due = _count(heap, key, node, draw)
    taken = _count(heap, key, node, draw + count) - due
    lighter, source, hits = run + count + count, run, on_stack(TILE)
    heavier = lighter + taken + taken
    for first in range(uint64(0), taken, uint64(TILE)):
        some = min(taken - first, uint64(TILE))
        _find_hits(hits, first, some, light, total, key, due, draw)
        for j in range(some):
            hit = run + (uint64(read(hits + (j << uint64(3)) + uint64(4), uint32(0))) << uint64(1))
            write(lighter, read(hit, uint16(0)))
            write(heavier, read(source, arange(2)))  # most gaps fit these 16 bytes, and what lies beyond is free
            if hit - source > 16:
                copy_bytes(heavier, source, hit - source)
            lighter, heavier, source = lighter + uint64(2), heavier + hit - source, hit + uint64(2)
    copy_bytes(heavier, source, run + count + count - source)
    return due, taken


@helper
def _read_run(out: Buffer, row: Buffer, key: int, draw: int, run: int, count: int) -> None:
    """Write the indices of a source's consecutive draws to their places."""
    first, size, ways, offsets = get(row, 0), get(row, 1), get(row, 5), arange(WIDTH)
    net, first_key = Network(size, key, get(row, 2), get(row, 3), get(row, 4)), word(key, first)
    (pass_, x), tile = divmod(draw, size), on_stack(WIDTH)
    for done in range(uint64(0), count, uint64(WIDTH)):
        if ways:
            write(tile, ((draw + done + offsets) * ways + first) ^ uint64(MASK64))
        else:
            positions, tweak = x + offsets, (offsets & 0) + word(first_key, pass_)
            x += uint64(WIDTH)
            if x >= size:
                passes, positions = divide(positions, size)
                tweak, pass_, x = word(first_key, pass_ + passes), pass_ + x // size, x % size
            write(tile, first + permute(positions, net, tweak))
        for i in range(min(count - done, uint64(WIDTH))):
            place = read(run + (done + i << uint64(1)), uint16(0))
            write(out[0] + (uint64(place) << uint64(3)), read(tile + (i << uint64(3)), uint64(0)))


@helper
def _push(stack: Buffer, height: int, entry: tuple[int, int, int, int]) -> int:
    """Returns the new height. A run without draws is left out."""
    for column, value in enumerate(entry):
        put(stack, uint64(4) * height + uint64(column), value)
    return height + uint64(entry[3] > 0)


@helper
def _deal(heap: Buffer, sources: Buffer, leaves: int, draw: int, count: int, keys: Any, scratch: Buffer) -> None:
    """Write the index of each of some consecutive draws to the start of `scratch`. The rest of it holds their places.

    The tree is walked depth first, with a stack of (node, its first draw, the address of its places, how many).
    """
    stack, run = (on_stack(STACK_WORDS), uint64(STACK_WORDS), uint64(8)), after(scratch, RUN)[0]
    for i in range(count):
        write(run + i + i, uint16(i))
    height = _push(stack, uint64(0), (uint64(1), draw, run, count))
    while height:
        height -= uint64(1)
        node, draw = field(stack, height, 4, 0), field(stack, height, 4, 1)
        run, count = field(stack, height, 4, 2), field(stack, height, 4, 3)
        if node < leaves:
            due, taken = _divide_run(heap, keys[0], node, draw, run, count)
            child, run = field(heap, node, 4, 3), run + count + count
            height = _push(stack, height, (child, due, run, taken))
            height = _push(stack, height, (child ^ uint64(1), draw - due, run + taken + taken, count - taken))
        else:
            row = after(sources, uint64(6) * field(heap, node, 4, 0))
            _read_run(scratch, row, keys[1], draw + field(heap, node, 4, 1), run, count)


@kernel
def _runs_kernel(
    out: Buffer, scratch: Buffer, table: Buffer, stage_count: int, source_count: int,
    span: Span, whole: Network, last: Network, tree_key: int, source_key: int,
) -> None:  # fmt: skip
    """Places of one epoch. Their stretches are dealt whole, and then read through each one's shuffle."""
    sources, cells = after(table, uint64(4) * stage_count), on_stack(CELL_WORDS)
    heaps, origin = after(sources, uint64(6) * source_count), span.epoch * span.length
    position, end = span.start, span.start + (out[1] - uint64(1)) * span.step + uint64(1)
    done, size = uint64(0), uint64(STRETCH)
    while position < end:
        start = position - position % size
        stage = search(table, 4, uint64(0), stage_count, origin + start)
        stop = min(start + uint64(RUN), span.length, (end + size - uint64(1)) // size * size)
        if stage + uint64(1) < stage_count:
            stop = min(stop, field(table, stage + uint64(1), 4, 0) - origin)
        heap, draw = after(heaps, uint64(4) * field(table, stage, 4, 2)), origin + start + field(table, stage, 4, 1)
        _deal(heap, sources, field(table, stage, 4, 3), draw, stop - start, (tree_key, source_key), scratch)
        for edge in range(start, stop, size):
            net = last if edge + size > span.length else whole
            write_cells(cells, net, word(word(whole.key, span.epoch), edge // size))
            while position < min(edge + net.size, end):
                put(out, done, get(scratch, edge - start + follow(cells, net.size, position - edge)))
                done, position = done + uint64(1), position + span.step


def deal(out: torch.Tensor, table: torch.Tensor, stages: int, sources: int, span: Span, *rest: Any) -> None:
    """The arguments are those of `mixture`."""
    places = (sources.bit_length() + 1) * RUN // 4 + 2  # words: a run for each level, and the overhang of a copy
    scratch = torch.empty(RUN + places, dtype=torch.int64, device="cpu")
    for part, inside in span.by_epoch(len(out)):
        _runs_kernel(buffer(out[part]), buffer(scratch), buffer(table), stages, sources, inside, *rest)
