"""One iteration of a sampler: all that loaders, integrations, drop-ins and the command line need of one."""

import itertools
import operator
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import torch

from ..basics import callers, checks
from ..compute import dispatch
from ..devices.choice import CPU, Target
from . import pieces
from .cursor import Batching, Cursor, Point
from .schedule import Schedule, schedule_of
from .shard import Shard
from .state import State
from .whole import WholeEpoch

_SINGLY = Batching()
_BATCHERS = ("BatchSampler.__iter__", "_BatchSamplerIterator.")  # torch's, and torchdata's
_BATCHED_AGAIN = (
    "this GroupedBatchSampler's batches are being batched again, so the dataset gets a list for each index. Pass it "
    "to the loader as batch_sampler=, with no batch_size"
)
_CYCLED = (
    "itertools.cycle stores the first pass of this gpusample sampler and replays it, so the order never changes, the "
    "state stops, and after a resume only the rest of one epoch is ever seen. Give the sampler endless=True instead"
)


class Step(NamedTuple):
    """One item from each rank."""

    world: int
    size: int | None  # the samples in each, if it is a batch of positions
    real: int  # the positions, of all ranks, that are no padding


class Reader:
    """Computes items ahead, and counts those that were delivered.

    `source` is a sampler, or a batch sampler of one, which may be torch's. `owner` is the loader that reads it.
    Nothing is bound until the first `sync`, since trainers call `iter` early and more than once. Until then, the
    reader's state is the sampler's.
    """

    _cursor: Cursor | None = None
    _peek = False  # whether it is already known to be one
    _failed = False  # whether the last item counted could not be loaded, and the loop has not yet gone on

    def __init__(self, source: Any, owner: object = None) -> None:
        self._batches: Any = source if isinstance(source, torch.utils.data.BatchSampler) else None
        self.sampler = source if self._batches is None else source.sampler
        self.schedule = schedule_of(self.sampler)
        owner = self._batches if owner is None else owner
        self._owner = None if owner is None else weakref.ref(owner)

    def for_a_loop(self) -> Self:
        """Call in `__iter__`."""
        if not self.schedule.endless and callers.called_by_cycle():
            self.schedule.progress.warn(_CYCLED)
        return self

    def __del__(self, exiting: Any = sys.is_finalizing) -> None:  # by then, a module's names may be gone
        if (cursor := self._cursor) and cursor.running and not exiting():
            cursor.died = self._failed
            self.schedule.progress.stop(cursor, self._peek or callers.dropped_by_a_peek())

    def _batching(self) -> Batching:
        if (batches := self._batches) is None:
            return _SINGLY
        return Batching(checks.integer("batch_size", batches.batch_size, 1), bool(batches.drop_last))

    def sync(self) -> bool:
        """Call before each item. True if `items` must be called anew: at the start, and after a load or a change."""
        cursor, batches, self._failed = self._cursor, self._batches, False
        if cursor is None or not (cursor.running or cursor.ended):
            self.schedule.refresh()
            if self.schedule.grouped and (batches is not None or callers.frame_of(*_BATCHERS)):
                self.schedule.progress.warn(_BATCHED_AGAIN)
            self._peek = callers.prefetching_for_a_peek()
            self._cursor = self.schedule.begin(self._batching(), self._owner, cursor)
            return True
        if batches is not None and (batches.batch_size, batches.drop_last) != cursor.batching and not cursor.ended:
            cursor.rebatch(self._batching())
        interrupted, cursor.interrupted = cursor.interrupted, False
        return interrupted

    def _rest(self) -> tuple[Schedule, Shard, int | None]:
        """What `pieces` needs to compute from the first item not yet delivered."""
        cursor = self._cursor
        assert cursor
        if not (samples := cursor.samples):
            return self.schedule, cursor.shard, cursor.total
        return self.schedule, cursor.shard.after(samples), cursor.total and max(0, cursor.total - samples)

    def pieces(self) -> Iterator[Iterable[Any]]:
        """The items from the first that is not yet delivered, in short runs. The iterator does not keep this alive."""
        if self._batches is None:
            return pieces.of_samples(*self._rest())
        size = self._batching().size
        output: pieces.Output = getattr(self._batches, "output", "list")
        if output == "tensor" and (landing := self.schedule.placement.landing()) != CPU:
            return ([batch] for batch in self.items(landing))
        return pieces.of_batches(*self._rest(), size, output)

    def items(self, device: torch.device | None = None, companions: Iterable[torch.Tensor] = ()) -> Iterator[Any]:
        """The same one by one, or as tensors on a device. Taking them counts nothing, so they may run ahead."""
        if device is None:
            return itertools.chain.from_iterable(self.pieces())
        return pieces.tensors(*self._rest(), self._batching().size, device, companions)

    @property
    def batched(self) -> bool:
        """Whether an item holds the samples of several positions."""
        return self._batches is not None

    def positions(self) -> tuple[int, int, Iterator[int]]:
        """The seed, the epoch, and the places in all ranks' sequence of what is not yet delivered."""
        shard = self._rest()[1] if self._cursor else self.schedule.outline(self.schedule.current())
        start, step = self.schedule.presharded
        first = start + step * (shard.position + shard.rank)
        return shard.seed, shard.epoch, itertools.count(first, step * shard.world)

    def advance(self, count: int = 1) -> None:
        """Count items as delivered."""
        assert self._cursor
        self._cursor.handed += count
        self.schedule.progress.bookmark()

    def skip_failed(self) -> None:
        """Count an item that could not be loaded, unless the loop dies of it: a resume must then try it again."""
        self.advance()
        self._failed = True

    def hand_over(self, piece: Iterable[Any]) -> Iterator[Any]:
        """Count each item of a piece as it is taken from the iterator returned."""
        cursor = self._cursor
        assert cursor
        cursor.rest = rest = iter(piece)
        self.advance(operator.length_hint(rest))
        return rest

    def end(self) -> None:
        """The loop is being told that there is no more."""
        if (cursor := self._cursor) and not cursor.ended:
            cursor.ended = True
            self.schedule.progress.stop(cursor, self._peek or (not cursor.items and callers.inside_a_peek()))
            self.schedule.look_at_ranks()

    @property
    def finished(self) -> bool:
        """Whether this rank's last item has been delivered."""
        cursor = self._cursor or self.schedule.progress.bookmark().following()
        return cursor is not None and cursor.finished

    def last_step(self) -> Step:
        """That of the item last delivered."""
        cursor = self._cursor or self.schedule.progress.bookmark().cursor
        if not cursor or not cursor.handed:  # a load has come since
            return Step(0, None, 0)
        shard, whole = cursor.shard, cursor.batching.size
        before = cursor.samples - whole
        size = whole if cursor.total is None else min(whole, cursor.total - before)
        left = size * shard.world if shard.length is None else shard.length - shard.position - before * shard.world
        return Step(shard.world, size if whole > 1 else None, min(size * shard.world, left))

    def gives_batches(self) -> bool:
        """Whether the sampler's own items are lists."""
        shard = (
            self.schedule.shard(self.schedule.current()._replace(position=0)) if self.schedule.order.numbered else None
        )
        return bool(shard and shard.count and isinstance(pieces.objects(self.schedule, shard, 0, 1)[0], list))

    def state_dict(self) -> State:
        cursor = self._cursor
        return self.schedule.state_dict(cursor if cursor and (cursor.running or cursor.ended) else None)

    def load_state_dict(self, state_dict: State) -> None:
        self.sampler.load_state_dict(state_dict)

    def whole_epoch(self) -> WholeEpoch:
        return WholeEpoch(self.schedule)

    def read(self, out: torch.Tensor, first: int, target: Target | None = None) -> torch.Tensor:
        """Write this rank's indices of the whole current epoch, from the `first` on. Nothing moves."""
        shard = self.schedule.shard(Point(self.schedule.current().epoch, 0))
        if not shard.order.numbered:
            return dispatch.fill(shard.job, out, target or self.schedule.target(shard.order), first)
        return out.copy_(pieces.as_indices(pieces.objects(self.schedule, shard, first, len(out))))
