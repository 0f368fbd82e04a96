"""Sources mixed in exact shares, which may change from stage to stage."""

import bisect
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

from gpusample_kernels import spec
from gpusample_kernels.spec import WINDOW, Span

from ...basics import checks, seeds
from ...basics.tracers import refuse_reading
from ...devices.tables import Table
from ..base import Fields, KernelOrder, Kernels, Lookup, Order, digest
from . import trees
from .history import History
from .stages import stage, stages_from


class Nested(NamedTuple):
    """A source with an order of its own. Without a seed, it gets one from the mixture's."""

    order: Order
    seed: int | None = None


class _Layout(NamedTuple):
    """The kernel's tables for one seed."""

    seed: int
    stages: np.ndarray
    heaps: np.ndarray
    before: np.ndarray  # each source's count at the start of each stage
    table: Table  # the stages, the sources and the heaps, end to end


class MixtureOrder(KernelOrder):
    """A balanced tree deals positions to the sources, and each source is read through its own endless order."""

    _layout: _Layout | None = None

    def __init__(
        self,
        sizes: list[int],
        weights: list[float] | list[int],
        length: int | None,
        stages: Any = None,
        nested: dict[int, Nested] | None = None,
    ) -> None:
        *self.starts, self.bound = itertools.accumulate(sizes, initial=0)
        self.sizes, self.dataset_size, self._nested = sizes, self.bound, nested or {}
        self.lengths = lengths_of(sizes, self._nested)
        self.length = sum(self.lengths) if length is None else length
        first = stage("weights", 0, 0, weights, self.lengths)
        self.stages = [first] if stages is None else stages_from(first, stages, self.lengths, self.length)
        self.parts = tuple(source.order for source in self._nested.values())
        self.families = ("mixture", *dict.fromkeys(family for part in self.parts for family in part.families))
        self.threadsafe = all(part.threadsafe for part in self.parts)
        if self.parts and self.parts[0].numbered:  # then all are. A number is a source's draw * sources + that source
            self.numbered, self.yields = True, self.parts[0].yields
            self.decoded_at_once = max(part.decoded_at_once for part in self.parts)

        self._heaps = [trees.tree(one.weights) for one in self.stages]
        self._sources = np.zeros((len(sizes), 6), np.uint64)
        self._sources[:, 0], self._sources[:, 1:5] = self.starts, spec.shapes(np.array(sizes))
        kinds = {i: digest(f"{order.description} seed={seed}") for i, (order, seed) in self._nested.items()}
        self._history = History(self.starts, sizes, kinds, self.stages, self._heaps, first.weights, self.length)
        for number, source in enumerate(self._nested):  # a size that no draw reaches spares the kernel a division
            self._sources[source] = number, *spec.shapes(np.array([checks.MAX_ITEMS]))[0], len(self._nested)
        self._base = f"mixture size={self.bound} num_samples={self.length} weights={self._history.weights}"
        self.description = self._base + self._history.plan

    def description_at(self, seed: int, epoch: int, position: int) -> str:
        return self._base

    def past(self, drawn: int) -> str:
        return self._history.until(drawn)

    def reconcile(self, saved: Fields, mine: Fields, epoch: int, drawn: int) -> str | None:
        return self._history.reconcile(saved, mine, epoch, drawn)

    @property
    def tables(self) -> tuple[Table, ...]:
        return (self._layout.table,) if self._layout else ()

    @property
    def gpu_bytes(self) -> int:
        own = self._sources.nbytes + sum(heap.nbytes + 32 for heap in self._heaps)
        return own + sum(part.gpu_bytes for part in self.parts)

    def _laid_out(self, seed: int) -> _Layout:
        if (layout := self._layout) and (layout.seed == seed or len(self.stages) == 1):
            return layout
        heaps, starts = np.concatenate(self._heaps), np.array([one.start for one in self.stages], np.uint64)
        leaves = np.array([len(heap) // 2 for heap in self._heaps], np.uint64)
        tops, shifts = 2 * (leaves.cumsum() - leaves), trees.word(seeds.key(b"stage", seed), starts) >> 2
        shifts[0] = 0
        before = np.zeros((len(starts) + 1, len(self.sizes)), np.uint64)
        if len(starts) > 1:
            edges, key = (starts, np.append(starts[1:], starts[-1:])), seeds.key(b"tree", seed)
            at_start, at_end = (trees.deal(heaps, tops, leaves, key, edge + shifts) for edge in edges)
            owner = np.repeat(np.arange(len(starts)), leaves.astype(np.int64))
            rows = np.arange(len(owner)) + leaves.cumsum().astype(np.int64)[owner]  # of the leaves
            before[owner + 1, heaps[rows, 0]] = at_end[rows] - at_start[rows]
            np.cumsum(before, 0, out=before)
            heaps[rows, 1] = before[owner, heaps[rows, 0]] - at_start[rows]
        stages = np.stack([starts, shifts, tops, leaves], 1)
        words = np.concatenate([stages.ravel(), self._sources.ravel(), heaps.ravel()])
        heaps = words[-heaps.size :].reshape(-1, 4)
        self._layout = layout = _Layout(seed, stages, heaps, before, Table(torch.from_numpy(words.view(np.int64))))
        return layout

    def dealt(self, seed: int, edge: int) -> np.ndarray:
        """Each source's count at the edge of a window, which counts from the start of the run."""
        layout, number = self._laid_out(seed), bisect.bisect_right(self.stages, edge, key=lambda one: one.start) - 1
        _, shift, top, leaves = layout.stages[number : number + 1].T
        heap = layout.heaps[int(top[0]) :][: 2 * int(leaves[0])]
        reached = trees.deal(heap, top - top, leaves, seeds.key(b"tree", seed), shift + np.uint64(edge))
        counts, half = layout.before[number].copy(), len(heap) // 2
        counts[heap[half:, 0]] = reached[half:] + heap[half:, 1]
        return counts.astype(np.int64)

    def fill(
        self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span, positions: torch.Tensor | None = None
    ) -> None:
        if self._nested:
            refuse_reading(out)
        ways = max(1, len(self._nested))
        last = span.start + (len(out) - 1) * span.step if positions is None else int(positions.max()) if ways > 1 else 0
        name = "a mixture's epoch * num_samples + position"
        checks.integer(name, span.epoch * self.length + last, 0, checks.MAX_ITEMS // ways)
        key = seeds.key(b"window", seed)
        windows = spec.network(WINDOW, key), spec.network(self.length % WINDOW or WINDOW, key)
        keys = seeds.key(b"tree", seed), seeds.key(b"source", seed)
        counts, table = (len(self.stages), len(self.sizes)), self._laid_out(seed).table.on(out.device)
        if not self._nested:
            return kernels.mixture(out, table, *counts, span, *windows, *keys, positions)
        found = torch.empty(len(out), dtype=torch.int64, device=out.device)
        kernels.mixture(found, table, *counts, span, *windows, *keys, positions)
        out.copy_(~found if self.numbered else self._read_nested(kernels, found, seed))

    def _seed_of(self, source: int, seed: int) -> int:
        own = self._nested[source].seed
        return seeds.key(b"nested", seed, self.starts[source]) if own is None else own

    def sources_of(self, found: np.ndarray) -> np.ndarray:
        """Of what `at` or `fill` gave."""
        return found % len(self.sizes) if self.numbered else np.searchsorted(self.starts, found, "right") - 1

    def decode(self, numbers: np.ndarray, seed: int, epoch: int, lookup: Lookup) -> list[Any]:
        if not self.numbered:
            return numbers.tolist()
        items: list[Any] = [None] * len(numbers)
        draws, sources = np.divmod(numbers, len(self.sizes))
        for source in np.unique(sources).tolist():
            order, own, first = self._nested[source].order, self._seed_of(source, seed), self.starts[source]
            places = np.flatnonzero(sources == source)
            theirs = order.decode(lookup(order, own, 0, draws[places]).cpu().numpy(), own, 0, lookup)
            for place, item in zip(places.tolist(), theirs, strict=True):
                if isinstance(item, list):
                    item = [index + first for index in item]
                else:
                    item[:, 0] += first
                items[place] = item
        return items

    def _read_nested(self, kernels: Kernels, found: torch.Tensor, seed: int) -> torch.Tensor:
        """Replace what the kernel left for the nested sources with their indices. The host waits for their counts."""
        ways = len(self._nested)
        numbers = torch.where(found < 0, ~found % ways, ways)
        places = numbers.argsort().split(numbers.bincount(minlength=ways + 1).tolist())
        for (source, (order, _)), theirs in zip(self._nested.items(), places, strict=False):
            if len(theirs):
                indices = order.at(kernels, ~found[theirs] // ways, self._seed_of(source, seed), 0)
                found[theirs] = self.starts[source] + indices
        return found


def lengths_of(sizes: list[int], nested: dict[int, Nested]) -> list[int]:
    """The samples in one pass through each source."""
    return [nested[i].order.length if i in nested else size for i, size in enumerate(sizes)] if nested else sizes
