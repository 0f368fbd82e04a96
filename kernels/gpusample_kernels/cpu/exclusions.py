"""Draws from an alias table that hit their row's exclusions are drawn again.

Each exclusion stamps its row's number on one of MARKS bytes. Only a draw whose byte has that stamp is searched for.
"""

import torch
from numba import int64, uint8, uint64

from ..spec import BUCKET, MASK32, MASK64, Counter, redraws
from ._jit import Buffer, buffer, counter_parts, get, helper, kernel, put
from ._vectors import mulhi, on_stack, read, write
from .alias import choose
from .bits import word
from .ragged import row_of

MARKS = 2**14
_MARK_WORDS = MARKS // 8

Excluded = tuple[Buffer, bool, int, int]  # a row's exclusions, whether they are sorted, the marks' address, its stamp


@helper
def _is_among(item: int, excluded: Excluded) -> bool:
    row, is_sorted, marks, stamp = excluded
    if read(marks + (item & uint64(MARKS - 1)), uint8(0)) != stamp:
        return False
    place, candidates, found = uint64(0), row[1], False
    while is_sorted and candidates > 1:
        half = candidates >> uint64(1)
        place, candidates = place + half if int64(get(row, place + half)) <= int64(item) else place, candidates - half
    for i in range(place, place + candidates):
        found |= get(row, i) == item
    return found


@helper
def _scan(table: Buffer, excluded: Excluded, target: int) -> tuple[int, int]:
    """Lay out the units of all items that are not excluded. Give the item at `target`, or else -1 and the total."""
    total = uint64(0)
    for bucket in range(table[1]):
        alias, kept = get(table, bucket) >> uint64(32), get(table, bucket) & uint64(MASK32)
        for item, units in ((bucket, kept), (alias, uint64(BUCKET) - kept)):
            total += uint64(0) if _is_among(item, excluded) else units
            if total > target:
                return item, total
    return uint64(MASK64), total


@kernel
def _exclude_kernel(
    drawn: Buffer, table: Buffer, indices: Buffer, starts: Buffer, sizes: Buffer, rows: int, most: int, key: int,
    epochs: Buffer, epoch: int,
) -> int:  # fmt: skip
    marks, width, length, is_sorted = on_stack(_MARK_WORDS), drawn[1] // rows, indices[1] // rows, sizes[1] > 0
    for i in range(uint64(MARKS)):
        write(marks + i, uint8(0))
    for row in range(rows):
        start, size = (get(starts, row), get(sizes, row)) if is_sorted else (row * length, length)
        own, good = row_of(indices, start, size)
        stamp, last, total = uint8(row + uint64(1)), uint64(0), uint64(MASK64)
        for i in range(size if good else uint64(0)):
            above = get(own, i) + uint64(1)
            good &= (above <= table[1]) & (above >= last)
            write(marks + (get(own, i) & uint64(MARKS - 1)), stamp)
            last = above if is_sorted else last
        if not good:
            return uint64(0)
        excluded = own, is_sorted, marks, stamp
        for place in range(row * width, (row + uint64(1)) * width):
            if not _is_among(get(drawn, place), excluded):
                continue
            tweak = word(key, get(epochs, row) if epochs[1] else epoch)
            stream = word(tweak, place - row * width if epochs[1] else place)
            for tries in range(most if total else uint64(0)):
                bucket = mulhi(word(stream, tries + tries), table[1])
                item = choose(table, bucket, word(stream, tries + tries + uint64(1)))
                if not _is_among(item, excluded):
                    break
            else:
                total = _scan(table, excluded, total)[1] if total == uint64(MASK64) else total
                item = _scan(table, excluded, mulhi(word(stream, most + most), total))[0] if total else uint64(MASK64)
            put(drawn, place, item)
    return uint64(1)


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
    numbers = drawn.shape[0], redraws(table.shape[0]), key, *counter_parts(counter, 0)
    return drawn, bool(_exclude_kernel(*map(buffer, (drawn, table, indices, starts, sizes)), *numbers))
