"""Whole documents, packed once by their lengths. Each epoch shuffles the documents of a length among its slots.

A document is some full sequences and a rest, which is shorter than one. A pattern is the rests' lengths in a sequence.
"""

import bisect
import collections
import functools
import sys

import numpy as np

from ..base import Lookup, ragged
from ..buckets import sorted_by_rank
from ..grouped import BucketShuffle
from .base import BLOCK, Lengths, Sequences, Tally, refuse_changed

MOST_TOKENS = 2**24  # in a sequence

Pattern = tuple[tuple[int, int], ...]  # each length, from the longest down, and how often it comes


def best_fit(histogram: list[tuple[int, int]], size: int) -> list[tuple[Pattern, int]]:
    """Best-fit decreasing, which moves all the sequences of a pattern at once. Each pattern, and their number."""
    stacks: dict[int, list[tuple[Pattern, int]]] = collections.defaultdict(list, {size: [((), sys.maxsize)]})
    rooms = [size]  # those whose stack is not empty, in order
    for length, left in histogram:
        while left:
            room = rooms[place := bisect.bisect_left(rooms, length)]
            pattern, count = stacks[room].pop()
            each = min(room // length, left)
            taken = min(count, left // each)
            if taken < count:
                stacks[room].append((pattern, count - taken))
            elif not stacks[room]:
                del rooms[place]
            if not stacks[rest := room - each * length]:
                bisect.insort(rooms, rest)
            stacks[rest].append(((*pattern, (length, each)), taken))
            left -= taken * each
    return sorted((entry for stack in stacks.values() for entry in stack if entry[0]), reverse=True)


class BestFit(Sequences):
    """The full sequences come first, and then those of each pattern."""

    def __init__(self, lengths: Lengths, size: int, shuffle: bool, truncate: bool) -> None:
        self._truncate, lengths = truncate, lengths.truncated(size) if truncate else lengths
        histogram, self._full = np.zeros(size, np.int64), 0
        for block in lengths.blocks():
            full = block // size
            np.add.at(histogram, block - full * size, 1)
            self._full += int(full.sum())
        rests = np.flatnonzero(histogram[1:])[::-1] + 1
        patterns = best_fit(list(zip(rests.tolist(), histogram[rests].tolist(), strict=True)), size)
        counts = np.array([count for _, count in patterns], np.int64)
        self._widths = np.array([len(pattern) for pattern, _ in patterns], np.int64)
        self._firsts, self._tops = counts.cumsum() - counts, self._widths.cumsum() - self._widths
        # A row for each length of each pattern. Its slots follow those of the earlier rows of that length.
        rows = np.array([row for pattern, _ in patterns for row in pattern], np.int64).reshape(-1, 2)
        self._rests, self._repeats, order = rows[:, 0], rows[:, 1], np.argsort(-rows[:, 0], kind="stable")
        slots, self._slots = (self._repeats * np.repeat(counts, self._widths))[order], np.empty_like(order)
        self._slots[order] = slots.cumsum() - slots
        self.parts = (BucketShuffle(np.append(0, histogram[rests].cumsum())),) if patterns else ()
        self._tokens = self._full * size + int(rests @ histogram[rests])
        packing = "whole=True truncate=True" if truncate else "whole=True"
        super().__init__(lengths, size, self._full + int(counts.sum()), packing, shuffle)

    def of(self, lengths: Lengths) -> Sequences:
        return BestFit(lengths, self.size, self.random, self._truncate)

    def tally(self, seed: int, lookup: Lookup) -> Tally:
        cut = int(np.count_nonzero(self.lengths.given > np.int64(self.size)))
        return Tally(self._tokens, self.length * self.size - self._tokens, cut)

    @functools.cached_property
    def _by_rest(self) -> np.ndarray:
        """The documents, from the longest rest down."""
        keys = sorted_by_rank(self.lengths.count, lambda part: self.size - self.lengths[part] % self.size)
        return keys[:, 0].astype(np.int32)

    @functools.cached_property
    def _long(self) -> tuple[np.ndarray, np.ndarray]:
        """The documents that have full sequences, and how many come before each."""
        found = [i * BLOCK + np.flatnonzero(block >= self.size) for i, block in enumerate(self.lengths.blocks())]
        counts = self.lengths[documents := np.concatenate(found)] // self.size
        refuse_changed(counts.sum() == self._full)
        return documents, counts.cumsum() - counts

    def _full_spans(self, numbers: np.ndarray) -> np.ndarray:
        documents, before = self._long
        places = np.searchsorted(before, numbers, "right") - 1
        starts = (numbers - before[places]) * self.size
        return np.column_stack([documents[places], starts, starts + self.size])

    def spans(self, numbers: np.ndarray, seed: int, epoch: int, lookup: Lookup) -> tuple[np.ndarray, np.ndarray]:
        full, packed = np.flatnonzero(numbers < self._full), np.flatnonzero(numbers >= self._full)
        spans = self._full_spans(numbers[full])
        if not len(packed):
            return spans, full
        patterns = np.searchsorted(self._firsts, numbers[packed] - self._full, "right") - 1
        copies = numbers[packed] - self._full - self._firsts[patterns]
        owners, further = ragged(self._widths[patterns])
        rows = self._tops[patterns][owners] + further
        entries, repeat = ragged(self._repeats[rows])
        rows, owners = rows[entries], owners[entries]
        slots = self._slots[rows] + copies[owners] * self._repeats[rows] + repeat
        documents = self._by_rest[lookup(self.parts[0], seed, epoch, slots).cpu().numpy() if self.random else slots]
        stops = self.lengths[documents]
        refuse_changed((stops % self.size == self._rests[rows]).all())
        owners = np.concatenate([full, packed[owners]])
        order = owners.argsort(kind="stable")
        return np.vstack([spans, np.column_stack([documents, stops - self._rests[rows], stops])])[order], owners[order]
