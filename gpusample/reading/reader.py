"""One iteration of a sampler: all that loaders, integrations and drop-ins need of one."""

import functools
import itertools
import operator
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..basics import callers
from ..devices.choice import CPU
from . import peeks, pieces
from .cursor import Cursor, batching_of
from .schedule import Schedule
from .shard import Shard
from .state import State


class Reader:
    """Computes items ahead, and counts those that were delivered.

    `source` is a sampler, or a batch sampler of one, which may be torch's. `owner` is the loader that reads it.
    Nothing is bound until the first `sync`, since trainers call `iter` early and more than once. Until then, the
    reader's state is the sampler's.
    """

    _cursor: Cursor | None = None
    _failed = False  # whether the last item counted could not be loaded, and the loop has not yet gone on
    _watched = False  # whether the observer is yet to hear that the loop has gone on
    finished = False  # whether this rank's last item had been delivered by a loader at the last `sync`
    iterator: Any = None  # a weak reference to the iterator that reads this

    def __init__(self, source: Any, owner: object = None) -> None:
        self.batched = isinstance(source, torch.utils.data.BatchSampler)  # whether an item has several positions
        self._batches: Any = source if self.batched else None
        self.sampler = source.sampler if self.batched else source
        self.schedule: Schedule = self.sampler._schedule
        owner = self._batches if owner is None else owner
        self._owner, self._made_at = None if owner is None else weakref.ref(owner), peeks.place()

    def __del__(self, exiting: Any = sys.is_finalizing) -> None:  # by then, a module's names may be gone
        if not (cursor := self._cursor) or cursor.status == "redirected" or exiting():
            return
        if cursor.fetched is not None:  # `Fetches` ends it, unless a sampler of the user's drops it in mid-epoch
            if cursor.handed == cursor.last or not callers.frame_of("torch", "_BaseDataLoaderIter._next_index"):
                return
            cursor.fetched, cursor.ahead = None, False
        if cursor.status == "running":
            peek = bool(cursor.calls) and peeks.place() in cursor.calls
            self.schedule.progress.stop(cursor, "failed" if self._failed else "dropped", peek)
        elif not cursor.handed and peeks.place() in {*cursor.calls} - {self._made_at}:
            self.schedule.progress.undo(cursor)  # a peek at an empty epoch, unlike list(loader), which makes it too

    def _begin(self, redirected: Cursor | None) -> Cursor:
        schedule = self.schedule
        if schedule.refreshers:
            schedule.refresh()
        cursor, self._watched = schedule.begin(batching_of(self._batches), self._owner, self._made_at, redirected)
        cursor.iterator = self.iterator
        if (iterator := peeks.note_callers(cursor)) is not None:
            cursor.buffered = cursor.ahead = bool(callers.frame_of("accelerate", "DataLoaderShard.", "DataLoaderDisp"))
            going_on = functools.partial(schedule.progress.observer.going_on, cursor)
            peeks.Fetches.follow(iterator, schedule.progress, cursor, going_on if self._watched else None)
            self._watched = False
        if redirected:
            cursor.calls = ()
        return cursor

    def sync(self) -> bool:
        """Call before each item. True if `items` must be called anew: at the start, and after a load or a change."""
        cursor, batches, self._failed = self._cursor, self._batches, False
        if cursor is None or cursor.status == "redirected":
            self._cursor = cursor = self._begin(cursor)
            cursor.interrupted = True
        elif cursor.status == "running":
            if batches is not None and (batches.batch_size, batches.drop_last) != cursor.batching:
                cursor.rebatch(batching_of(batches))
            if self._watched and cursor.batches:
                self._watched = False
                self.schedule.progress.observer.going_on(cursor)
        interrupted, cursor.interrupted, self.finished = cursor.interrupted, False, cursor.handed == cursor.last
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
            assert self._cursor
            return pieces.of_samples(*self._rest(), self._cursor.unit if self._watched else None)
        output: pieces.Output = getattr(self._batches, "output", "list")
        if output == "tensor" and (landing := self.schedule.placement.landing()) != CPU:
            return ([block[first : first + count]] for block, first, count in self.parts(landing))
        return pieces.of_batches(*self._rest(), self._batches.batch_size, output)

    def items(self) -> Iterator[Any]:
        """The same one by one. Taking them counts nothing, so they may run ahead."""
        return itertools.chain.from_iterable(self.pieces())

    def parts(self, device: torch.device) -> Iterator[tuple[torch.Tensor, int, int]]:
        """The same batches on a device, as `pieces.parts` gives them."""
        return pieces.parts(*self._rest(), self._batches.batch_size, device)

    def positions(self) -> tuple[int, int, Iterator[int]]:
        """The seed, the epoch, and the places in all ranks' sequence of what is not yet delivered."""
        shard = self._rest()[1] if self._cursor else self.schedule.outline(self.schedule.current())
        start, step = self.schedule.presharded
        first = start + step * (shard.position + shard.rank)
        return shard.seed, shard.epoch, itertools.count(first, step * shard.world)

    def advance(self, count: int = 1, failed: bool = False) -> None:
        """Count items as delivered. If the loop dies of one that `failed` to load, a resume tries that again."""
        cursor = self._cursor
        assert cursor
        cursor.handed += count
        self._failed, progress = failed, self.schedule.progress
        if progress.track.cursor is not cursor and cursor.fetched is None:
            progress.follow(cursor)

    def hand_over(self, pieces: Iterator[Iterable[Any]]) -> Iterator[Any] | None:
        """The next piece, whose items are counted as they are taken from the iterator returned."""
        assert self._cursor
        if (piece := next(pieces, None)) is None:
            return None
        self._cursor.rest = rest = iter(piece)
        self.advance(operator.length_hint(rest))
        return rest

    def end(self) -> None:
        """There is no more. If torch's loader reads this, its loop is told that later."""
        if (cursor := self._cursor) and cursor.status != "ended" and cursor.fetched is None:
            self.schedule.progress.stop(cursor, "ended")

    def state_dict(self) -> State:
        cursor = self._cursor
        return self.schedule.state_dict(cursor if cursor and cursor.status != "redirected" else None)
