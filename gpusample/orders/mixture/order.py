"""Sources mixed in exact shares, which may change from stage to stage."""

import bisect
import copy
import functools
import operator
from typing import Any, NamedTuple

import numpy as np
import torch

from gpusample_kernels import spec
from gpusample_kernels.spec import STRETCH, Span

from ...basics import checks, seeds
from ...basics.tracers import refuse_reading
from ...devices.tables import Table
from ..base import Fields, KernelOrder, Kernels, Lookup, Order, Positions, digest, positions_of
from ..lanes import Lanes
from ..permutation import SliceOrder
from ..weights import source_weights
from . import trees
from .history import History
from .sources import Nested, Sources
from .stages import Stage, given_stages, in_effect, refuse_too_many, saved_stages, stage

_START = operator.attrgetter("start")


class _Tables(NamedTuple):
    """The kernel's tables for one seed, and for the stages from the `first` on."""

    seed: int
    first: int
    stages: np.ndarray
    heaps: np.ndarray
    before: np.ndarray  # each source's count at the start of each stage
    table: Table  # the stages, the sources and the heaps, end to end


class MixtureOrder(KernelOrder):
    """A balanced tree deals positions to the sources, and each source is read through its own endless order.

    With several lanes, each is a mixture of its own, and its draw d from a source is that one's d * lanes + lane.
    """

    joined = True
    reweights: list[Stage]
    _newest: _Tables | None = None
    _known: tuple[int, int, np.ndarray] | None = None  # a seed, a stage, and each source's count at its start
    takes_saved_length = False  # whether a state's num_samples holds, where another would change its past

    def __init__(
        self, sources: Sources, weights: list[Any], length: int | None, stages: Any = None, lanes: Lanes | None = None
    ) -> None:
        self.sources, self._lane_count, self._nested = sources, lanes.total if lanes else 1, sources.nested
        self.lanes = lanes
        self.bound = self.dataset_size = sources.bound
        self.length = sum(sources.lengths) if length is None else length
        self.planned = [stage("weights", 0, self.edge, weights, sources.lengths)]
        self.planned += [] if stages is None else given_stages(stages, self.edge, sources.lengths, sources.listed)
        self._kinds = {i: digest(f"{order.description} seed={seed}") for i, (order, seed) in self._nested.items()}
        if lanes:  # the kernel only deals the draws
            plain = (Nested(SliceOrder("", size, size, size)) for size in sources.sizes)
            self._nested = {i: sources.nested.get(i, shuffle) for i, shuffle in enumerate(plain)}
        self.parts = tuple(source.order for source in self._nested.values())
        self.threadsafe = all(part.threadsafe for part in self.parts)
        if self.parts and self.parts[0].numbered:  # then all are. A number is a source's draw * sources + that source
            self.numbered, self.yields, self.sequence_length = True, self.parts[0].yields, self.parts[0].sequence_length
            self.decoded_at_once = max(part.decoded_at_once for part in self.parts)
        self._rows = np.zeros((len(sources.sizes), 6), np.uint64)
        self._rows[:, 0], self._rows[:, 1:5] = sources.starts, spec.shapes(np.array(sources.sizes))
        for number, source in enumerate(self._nested):  # a size that no draw reaches spares the kernel a division
            self._rows[source] = number, *spec.shapes(np.array([checks.MAX_ITEMS]))[0], len(self._nested)
        self._take_on([])

    def _take_on(self, reweights: list[Stage], stages: list[Stage] | None = None) -> None:
        self.reweights, self.stages = reweights, stages or in_effect(self.planned + reweights)
        for name in ("_newest", "_known", "_history", "_carried", "description"):
            vars(self).pop(name, None)

    # These three grow with the reweights, so they are worked out only when a state or another rank needs them.

    @functools.cached_property
    def _history(self) -> History:
        return History(self.sources, self._kinds, self.stages, self.planned[0], self.length)

    @functools.cached_property
    def _carried(self) -> str:
        texts = ";".join(one.text for one in self.reweights)
        return self.sources.names_field + (texts and f" reweights={texts}")

    @functools.cached_property
    def description(self) -> str:  # type: ignore[override]
        return self.description_at(0, 0, 0) + self._history.plan

    def _stage_at(self, position: int) -> int:
        """The number of the earliest stage that a lane can be in at a position of the run."""
        return bisect.bisect_right(self.stages, self.stretch_start(position), key=_START) - 1

    def _in_lane(self, position: int) -> int:
        """Where the leading lane has got to at a position of the run."""
        return int(self.lanes.before(position, 0)) if self.lanes else position

    def stretch_start(self, position: int) -> int:
        """Where the stretch begins that the last lane is in. Without lanes, each epoch begins one."""
        if self.lanes:
            return self.lanes.first_with(int(self.lanes.before(position, self._lane_count - 1)) // STRETCH * STRETCH)
        return position - position % (self.length or 1) % STRETCH

    def edge(self, position: int) -> int:
        """The first start of a stretch at or after a position."""
        if self.lanes:
            return self.lanes.first_with(-(-self._in_lane(position) // STRETCH) * STRETCH)
        start = self.stretch_start(position)
        return start + min(STRETCH, self.length - start % self.length) if start < position else start

    def counts(self, seed: int, at: int, lookup: Lookup) -> np.ndarray:
        """Each source's samples before a position of the run."""
        rest = np.arange(edge := self.stretch_start(at), at)
        rest = rest[self.lanes.locate(rest)[1] >= self._in_lane(edge)] if self.lanes else rest
        found = lookup(self, seed, 0, rest).numpy()
        sources = found % len(self._rows) if self.numbered else np.searchsorted(self.sources.starts, found, "right") - 1
        return self._dealt(seed, edge) + np.bincount(sources, minlength=len(self._rows))

    def reweighted(self, position: int, weights: Any) -> "MixtureOrder":
        """A copy with those weights from the next edge on. It forgets any that were set further on."""
        lengths, start = self.sources.lengths, self.edge(position)
        refuse_too_many(len(self.stages) + 1, len(lengths))
        new = stage("weights", start, self.edge, source_weights(self.sources.listed(weights), len(lengths)), lengths)
        earlier, planned, kept = (
            bisect.bisect_left(x, start, key=_START) for x in (self.reweights, self.planned, self.stages)
        )
        changed = in_effect([*self.stages[max(kept - 1, 0) : kept], *self.planned[planned:], new])
        (twin := copy.copy(self))._take_on([*self.reweights[:earlier], new], self.stages[: max(kept - 1, 0)] + changed)
        number, tables = min(self._stage_at(position), kept - 1), self._newest
        if tables and number >= tables.first:  # so that a running loop need not deal the earlier stages again
            twin._known = tables.seed, number, tables.before[number - tables.first]
        return twin

    def restored(self, saved: Fields, drawn: int, lookup: Lookup) -> Order:
        twin, length = copy.copy(self), saved.get("num_samples", "")
        if self.takes_saved_length and length.isdecimal() and not self._history.has_same_past(int(length), drawn):
            twin.length = checks.integer("the state's num_samples", int(length), 1)
            twin.planned = [Stage(one.position, twin.edge(one.position), one.weights) for one in self.planned]
        elif not self.reweights and "reweights" not in saved:
            return self
        twin._take_on(saved_stages(saved.get("reweights", ""), twin.edge, self.sources.lengths))
        return twin

    def description_at(self, seed: int, epoch: int, position: int) -> str:
        base = f"mixture size={self.bound} num_samples={self.length} weights={self._history.weights}"
        return base + (self.lanes.description if self.lanes else "")

    def past(self, drawn: int) -> str:
        return self._history.until(drawn) + self._carried

    def reconcile(self, saved: Fields, mine: Fields, epoch: int, drawn: int) -> str | None:
        return self._history.reconcile(saved, mine, epoch, drawn)

    @property
    def needs_host(self) -> bool:
        return bool(self._nested)

    @property
    def tables(self) -> tuple[Table, ...]:
        return (self._newest.table,) if self._newest else ()

    @property
    def gpu_bytes(self) -> int:
        own = self._rows.nbytes + len(self.stages) * (64 * len(self._rows) + 32)
        return own + sum(part.gpu_bytes for part in self.parts)

    def _tables_from(self, seed: int, position: int) -> _Tables:
        """The tables for the run from that position on."""
        tables, known, needed = self._newest, self._known, self._stage_at(position) if self.stages[1:2] else 0
        if tables and tables.first <= needed and (tables.seed == seed or len(self.stages) == 1):
            return tables
        first, counted = known[1:] if known and known[0] == seed and known[1] <= needed else (0, 0)
        ahead = self.stages[first:]
        heaps = np.concatenate([one.heap for one in ahead])
        starts = np.array([self._in_lane(one.start) for one in ahead], np.uint64)
        leaves = np.array([len(one.heap) // 2 for one in ahead], np.uint64)
        tops, shifts = 2 * (leaves.cumsum() - leaves), spec.word(seeds.key(b"stage", seed), starts) >> 2
        shifts[starts == 0] = 0
        before = np.zeros((len(starts) + 1, len(self._rows)), np.uint64)
        before[0] = counted
        if len(self.stages) > 1:
            edges, key = (starts, np.append(starts[1:], starts[-1:])), seeds.key(b"tree", seed)
            at_start, at_end = (trees.deal(heaps, tops, leaves, key, edge + shifts) for edge in edges)
            owner = np.repeat(np.arange(len(starts)), leaves.astype(np.int64))
            rows = np.arange(len(owner)) + leaves.cumsum().astype(np.int64)[owner]  # of the leaves
            before[owner + 1, heaps[rows, 0]] = at_end[rows] - at_start[rows]
            np.cumsum(before, 0, out=before)
            heaps[rows, 1] = before[owner, heaps[rows, 0]] - at_start[rows]
        stages = np.stack([starts, shifts, tops, leaves], 1)
        words = np.concatenate([stages.ravel(), self._rows.ravel(), heaps.ravel()])
        heaps = words[-heaps.size :].reshape(-1, 4)
        table = Table(torch.from_numpy(words.view(np.int64)))
        self._newest = tables = _Tables(seed, first, stages, heaps, before, table)
        return tables

    def _dealt(self, seed: int, edge: int) -> np.ndarray:
        """Each source's count at the edge of a stretch, which counts from the start of the run."""
        tables = self._tables_from(seed, edge)
        number = bisect.bisect_right(self.stages, edge, key=_START) - 1 - tables.first
        _, shift, top, leaves = tables.stages[number : number + 1].T
        heap = tables.heaps[int(top[0]) :][: 2 * int(leaves[0])]
        reached = trees.deal(heap, top - top, leaves, seeds.key(b"tree", seed), shift + np.uint64(self._in_lane(edge)))
        counts, half = tables.before[number].copy(), len(heap) // 2
        counts[heap[half:, 0]] = reached[half:] + heap[half:, 1]
        return counts.astype(np.int64) * self._lane_count

    def fill(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span, positions: Positions = None) -> None:
        if self._nested:
            refuse_reading(out)
        nested = max(1, len(self._nested))
        if positions is None:
            last = span.start + (len(out) - 1) * span.step
        else:
            last = int(positions.max()) if nested > 1 else 0
        name = "a mixture's epoch * num_samples + position"
        checks.integer(name, span.epoch * self.length + last, 0, checks.MAX_ITEMS // nested)
        key, lane = seeds.key(b"window", seed), None
        tables = self._tables_from(seed, span.epoch * self.length + (span.start if positions is None else 0))
        if self.lanes:
            positions = positions_of(span, out) if positions is None else positions
            lane, place = self.lanes.locate(span.epoch * self.length + positions)
            shuffle = SliceOrder("", STRETCH, STRETCH, STRETCH)  # a pass for each stretch and lane
            inside = place % STRETCH
            shuffled = shuffle.at(kernels, (place - inside) * self._lane_count + lane * STRETCH + inside, key, 0)
            span, positions = Span(0, 0, 1, checks.MAX_ITEMS), place - inside + shuffled
        stretches = spec.network(STRETCH, key), spec.network(span.length % STRETCH or STRETCH, key)
        keys = seeds.key(b"tree", seed), seeds.key(b"source", seed)
        counts, table = (len(tables.stages), len(self._rows)), tables.table.on(out.device)
        if not self._nested:
            return kernels.mixture(out, table, *counts, span, *stretches, *keys, positions)
        found = torch.empty(len(out), dtype=torch.int64, device=out.device)
        kernels.mixture(found, table, *counts, span, *stretches, *keys, positions)
        if lane is not None:
            in_lane, source = ~found // nested, ~found % nested
            draw = in_lane * self._lane_count + lane
            found = ~(draw * nested + source)
        out.copy_(~found if self.numbered else self._read_nested(kernels, found, seed))

    def _seed_of(self, source: int, seed: int) -> int:
        own = self._nested[source].seed
        return seeds.key(b"nested", seed, self.sources.starts[source]) if own is None else own

    def decode(self, numbers: np.ndarray, seed: int, epoch: int, lookup: Lookup) -> list[Any]:
        if not self.numbered:
            return numbers.tolist()
        items: list[Any] = [None] * len(numbers)
        draws, sources = np.divmod(numbers, len(self._rows))
        for source in np.unique(sources).tolist():
            order, own, first = self._nested[source].order, self._seed_of(source, seed), self.sources.starts[source]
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
        nested = len(self._nested)
        numbers = torch.where(found < 0, ~found % nested, nested)
        places = numbers.argsort().split(numbers.bincount(minlength=nested + 1).tolist())
        for (source, (order, _)), theirs in zip(self._nested.items(), places, strict=False):
            if len(theirs):
                indices = order.at(kernels, ~found[theirs] // nested, self._seed_of(source, seed), 0)
                found[theirs] = self.sources.starts[source] + indices
        return found
