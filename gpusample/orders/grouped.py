"""Batches that each come from one bucket, and are made anew each epoch."""

import numpy as np
import torch

from gpusample_kernels.spec import MASK64, Span

from ..basics import seeds
from ..devices.tables import Table
from .base import Batches, KernelOrder, Kernels, Lookup, Order, Positions, digest, ragged
from .buckets import Buckets
from .chunks import Windows
from .permutation import SliceOrder

_DECODED = 2**13  # indices that become lists at once


class BucketShuffle(KernelOrder):
    """The places of the sorted items, with each bucket shuffled."""

    def __init__(self, edges: np.ndarray) -> None:
        self.length = self.bound = int(edges[-1])
        self._windows = Windows.of(edges, edges[:1], edges[:1])
        self._table = self._windows.table

    def fill(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span, positions: Positions = None) -> None:
        self._windows.fill(kernels, out, 1, seeds.key(b"bucket", seed), span, positions)


class _Items(Order):
    """The items at those places."""

    _table: Table

    def __init__(self, shuffle: BucketShuffle, items: np.ndarray) -> None:
        self.parts, self.length = (shuffle,), shuffle.length
        self._table = Table(torch.from_numpy(items))

    def at(self, kernels: Kernels, positions: torch.Tensor, seed: int, epoch: int) -> torch.Tensor:
        places = self.parts[0].at(kernels, positions, seed, epoch)
        return self._table.on(places.device).index_select(0, places).long()


class GroupedOrder(Order):
    """A position gives the number of a batch. They are numbered bucket after bucket, and then epoch after epoch.

    With `whole`, a bucket's short last batch is left out.
    """

    numbered, bound, yields = True, 0, "batches"

    def __init__(self, buckets: Buckets, whole: bool, together: int) -> None:
        self.buckets, self.together = buckets, together
        self.shuffle = BucketShuffle(buckets.edges)
        self.parts, self.dataset_size = (_Items(self.shuffle, buckets.items),), len(buckets.items)
        self.counts = (np.diff(buckets.edges) + (0 if whole else buckets.sizes - 1)) // buckets.sizes
        self._firsts, self.length = self.counts.cumsum() - self.counts, int(self.counts.sum())
        self.decoded_at_once = max(1, _DECODED * self.length // self.dataset_size)
        items = np.array_split(buckets.items, 1 + self.dataset_size // 2**18)
        self.description = (
            f"grouped size={self.dataset_size} batches={self.length} together={together} "
            f"buckets={digest(*items, buckets.edges, buckets.sizes)}"
        )

    def at(self, kernels: Kernels, positions: torch.Tensor, seed: int, epoch: int) -> torch.Tensor:
        def shuffled(purpose: bytes, size: int, places: torch.Tensor | int) -> torch.Tensor:
            return SliceOrder("", size, size, size).at(kernels, later * size + places, seeds.key(purpose, seed), epoch)

        runs, rest = divmod(self.length, self.together)
        if not runs:
            return positions
        later, inside = positions // self.length, positions % self.length
        place = inside // self.together
        run = shuffled(b"runs", runs, place.clamp(max=runs - 1))
        if rest:  # the incomplete run lies before this one among the batches, and is read last
            gap = shuffled(b"last run", runs + 1, 0)
            run = torch.where(place == runs, gap, run)
            positions = positions + rest * ((place < runs) & (run >= gap))
        return positions + (run - place) * self.together

    def decode(self, numbers: np.ndarray, seed: int, epoch: int, lookup: Lookup) -> Batches:
        skipped = int(numbers.min()) // self.length if len(numbers) else 0
        places, ends = self.places(numbers - skipped * self.length)
        return Batches(lookup(self.parts[0], seed, epoch + skipped & MASK64, places), ends)

    def places(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of some batches' items on the line of buckets, and where each batch ends among them."""
        (later, numbers), (_, edges, sizes, _) = np.divmod(numbers, max(self.length, 1)), self.buckets
        bucket = np.searchsorted(self._firsts, numbers, "right") - 1
        starts = edges[bucket] + (numbers - self._firsts[bucket]) * sizes[bucket]
        counts = np.minimum(sizes[bucket], edges[bucket + 1] - starts)
        batch, place = ragged(counts)
        return (starts + later * edges[-1])[batch] + place, counts.cumsum()
