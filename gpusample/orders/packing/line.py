"""Sequences cut from a line of shuffled documents. Only the running total at every 64th document is kept."""

from typing import Any

import numpy as np
import torch

from gpusample_kernels.spec import Span

from ...basics import seeds
from ..base import KernelOrder, Kernels, Lookup, Order, Positions, positions_of, ragged
from ..permutation import SliceOrder, network
from .base import BLOCK, Lengths, Sequences, Tally, refuse_changed

MOST_DOCUMENTS = 2**40
_GROUP_BITS = 6
_GROUP = 2**_GROUP_BITS
_KEPT = 2  # epochs whose totals are kept, since a run of sequences may straddle two


class _Slots(KernelOrder):
    """Each document's place on the line. With it `lengths` is read in order, which suits a cache and a memory map."""

    def __init__(self, count: int) -> None:
        self.length = count

    def fill(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span, positions: Positions = None) -> None:
        positions = positions_of(span, out) if positions is None else positions
        kernels.lookup(out, positions, network(self.length, seed), span.epoch, True)


class CutLine(Sequences):
    """Sequence j is the `size` tokens from j * (size - overlap) on. Only an unshuffled line keeps its short end."""

    def __init__(self, lengths: Lengths, size: int, overlap: int, shuffle: bool) -> None:
        if shuffle and lengths.total < size:
            raise ValueError(
                f"lengths has {lengths.total} tokens in all, which is fewer than sequence_length={size}: make the "
                "sequences shorter, or give the PackingSampler whole=True to pad one"
            )
        self._stride, self._shuffle = size - overlap, SliceOrder("", lengths.count, lengths.count, lengths.count)
        full, rest = divmod(lengths.total - overlap, self._stride)
        super().__init__(lengths, size, full if shuffle else max(1, full + (rest > 0)), f"overlap={overlap}", shuffle)
        self._kept: dict[tuple[int, int], np.ndarray] = {}

    def of(self, lengths: Lengths) -> Sequences:
        return CutLine(lengths, self.size, self.size - self._stride, self.random)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_kept": {}}

    def _looked_up(self, order: Order, key: int, epoch: int, places: Any, lookup: Lookup) -> np.ndarray:
        """Without a shuffle, each document's place on the line is its number."""
        return lookup(order, key, epoch, places).cpu().numpy() if self.random else np.asarray(places)

    def _totals(self, key: int, epoch: int, lookup: Lookup) -> np.ndarray:
        """The tokens before each group of the line's documents, and after the last."""
        if (totals := self._kept.get((key, epoch))) is None:
            documents, slots_of = range(self.lengths.count), _Slots(self.lengths.count)
            totals = np.zeros(-(-len(documents) // _GROUP) + 1, np.int64)
            for first, lengths in zip(documents[::BLOCK], self.lengths.blocks(), strict=True):
                slots = self._looked_up(slots_of, key, epoch, documents[first : first + BLOCK], lookup)
                np.add.at(totals[1:], slots >> _GROUP_BITS, lengths)
            refuse_changed(totals.cumsum(out=totals)[-1] == self.lengths.total)
            self._kept = dict([*self._kept.items(), ((key, epoch), totals)][-_KEPT:])  # threads may be reading it
        return totals

    def spans(self, numbers: np.ndarray, seed: int, epoch: int, lookup: Lookup) -> tuple[np.ndarray, np.ndarray]:
        key, starts, count = seeds.key(b"documents", seed), numbers * self._stride, self.lengths.count
        totals = self._totals(key, epoch if self.random else 0, lookup)
        first = np.searchsorted(totals, starts, "right") - 1
        owners, further = ragged(np.searchsorted(totals[:-1], starts + self.size) - first)
        groups = first[owners] + further
        slots = (groups[:, None] * _GROUP + np.arange(_GROUP)).ravel()
        documents = self._looked_up(self._shuffle, key, epoch, np.minimum(slots, count - 1), lookup)
        lengths = np.where(slots < count, self.lengths[documents], 0).reshape(-1, _GROUP)
        ends = lengths.cumsum(1)
        refuse_changed((totals[groups] + ends[:, -1] == totals[groups + 1]).all())
        ends += (totals[groups] - starts[owners])[:, None]  # from the start of the sequence
        kept = np.flatnonzero((lengths > 0) & (ends > 0) & (ends - lengths < self.size))
        length, offset = lengths.ravel()[kept], (lengths - ends).ravel()[kept]
        spans = np.column_stack([documents[kept], np.maximum(offset, 0), np.minimum(offset + self.size, length)])
        return spans, owners[kept // _GROUP]

    def tally(self, seed: int, lookup: Lookup) -> Tally:
        key, slots, reached, cut = seeds.key(b"documents", seed), range(self.lengths.count), 0, 0
        room = (self.length - 1) * self._stride + self.size
        for first in slots[::BLOCK]:
            lengths = self.lengths[self._looked_up(self._shuffle, key, 0, slots[first : first + BLOCK], lookup)]
            starts = (ends := reached + lengths.cumsum()) - lengths
            latest = np.minimum(starts // self._stride, self.length - 1) * self._stride  # where a sequence starts
            reached, cut = ends[-1], cut + int(np.sum((starts < room) & (ends > latest + self.size)))
        return Tally(min(room, self.lengths.total), max(0, room - self.lengths.total), cut)
