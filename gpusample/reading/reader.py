"""One iteration of a sampler: all that loaders, integrations and drop-ins need of one."""

import itertools
import operator
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..devices.choice import CPU
from . import peeks, pieces
from .cursor import Cursor, batching_of
from .schedule import Schedule, sampler_of, schedule_of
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

    def __init__(self, source: Any, owner: object = None) -> None:
        self.sampler, self.schedule, self._made_at = sampler_of(source), schedule_of(source), peeks.place()
        self._batches: Any = None if self.sampler is source else source
        self.batched = self._batches is not None  # whether an item holds the samples of several positions
        owner = self._batches if owner is None else owner
        self._owner = None if owner is None else weakref.ref(owner)

    def __del__(self, exiting: Any = sys.is_finalizing) -> None:  # by then, a module's names may be gone
        if (cursor := self._cursor) and cursor.status == "running" and not exiting():
            self.schedule.progress.stop(cursor, "failed" if self._failed else "dropped")

    def sync(self) -> bool:
        """Call before each item. True if `items` must be called anew: at the start, and after a load or a change."""
        cursor, batches, self._failed = self._cursor, self._batches, False
        if cursor is None or cursor.status == "redirected":
            self.schedule.refresh()
            self._cursor = self.schedule.begin(batching_of(self._batches), self._owner, cursor)
            if cursor is None:
                self._look = peeks.watch(self.schedule.progress, self._cursor, self._made_at)
            return True
        if cursor.status == "running":
            if batches is not None and (batches.batch_size, batches.drop_last) != cursor.batching:
                cursor.rebatch(batching_of(self._batches))
            if cursor.handed == 1:
                self.schedule.progress.observer.going_on(cursor)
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
        if (batching := batching_of(self._batches)) is None:
            return pieces.of_samples(*self._rest())
        output: pieces.Output = getattr(self._batches, "output", "list")
        if output == "tensor" and (landing := self.schedule.placement.landing()) != CPU:
            return ([block[first : first + count]] for block, first, count in self.parts(landing))
        return pieces.of_batches(*self._rest(), batching.size, output)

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
        assert self._cursor
        self._cursor.handed += count
        self._failed = failed
        self.schedule.progress.catch_up()

    def hand_over(self, piece: Iterable[Any]) -> Iterator[Any]:
        """Count each item of a piece as it is taken from the iterator returned."""
        assert self._cursor
        self._cursor.rest = rest = iter(piece)
        self.advance(operator.length_hint(rest))
        return rest

    def end(self) -> None:
        """The loop is being told that there is no more."""
        if (cursor := self._cursor) and cursor.status != "ended":
            self.schedule.progress.stop(cursor, "ended")
            self.schedule.progress.observer.ended()

    @property
    def finished(self) -> bool:
        """Whether this rank's last item has been delivered."""
        return self._cursor is not None and self._cursor.finished

    def state_dict(self) -> State:
        cursor = self._cursor
        return self.schedule.state_dict(cursor if cursor and cursor.status != "redirected" else None)
