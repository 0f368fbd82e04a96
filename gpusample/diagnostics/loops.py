"""Loops that would see other samples than were meant."""

import gc
import itertools
import sys
from typing import Any

from ..basics import callers
from ..basics.distributed import has_process_group
from ..reading.cursor import Cursor
from ..reading.progress import Track
from ..reading.schedule import Schedule, schedule_of
from . import lanes, trainers
from .ranks import Comparison

_ONE_BATCH = (
    "this gpusample sampler has shown the same first batch for the third time. A loop of one batch, such as "
    "next(iter(...)), never moves on: to train, keep one iterator and call next on that"
)
_SAME_EPOCH = (
    "this gpusample sampler gives the same shuffled epoch for the third time, since set_epoch holds until it is called "
    "again. Call it before each loop, with a new number for a new order"
)
_SIDE_BY_SIDE = (
    "two iterations of one gpusample sampler or loader are running side by side, {}. Give each a loader and a sampler "
    "of its own, with different seeds"
)
_OVERLAP = (
    "this endless gpusample sampler has already read into the epoch that set_epoch chose, so samples would come again. "
    "Leave out set_epoch, and each loop goes on from the last; or pass epoch_size instead of endless=True"
)
_BATCHED_AGAIN = (
    "this gpusample sampler's batches are being batched again, so the dataset gets a list for each index. Pass it "
    "to the loader as batch_sampler=, with no batch_size"
)
_CYCLED = (
    "itertools.cycle would store this gpusample sampler's first pass and replay it, so the order would never change, "
    "and after a resume only the rest of one epoch would be seen. Pass endless=True to the sampler instead"
)
_STALE = (
    "torchdata's loader with workers keeps a state from before this call, and a resume from that would lose it. Use "
    "gpusample.DataLoader"
)


def _overlaps(old: Cursor, new: Cursor) -> bool:
    """Whether an endless iteration has read past the start of a later epoch."""
    order, epochs = old.shard.order, new.origin.epoch - old.origin.epoch
    alike = old.shard.seed == new.shard.seed and order.random and old.batches > 1
    read = old.origin.position + old.batches * old.size * old.unit * old.shard.world
    return alike and epochs > 0 and epochs * order.length + new.origin.position < read


def _may_be_cycled(cursor: Cursor) -> bool:
    """Whether the code that makes or reads the iterator names `cycle`. That only spares others a search of the heap."""
    codes = [frame.f_code for frame in itertools.islice(callers.users_frames(), 1)]
    return any("cycle" in code.co_names for code in ([*codes, cursor.made_at[1]] if cursor.made_at else codes))


class Watch:
    """Watches one sampler."""

    integrated = False  # whether an integration looks after it under the trainer that is running
    seeds_samples = False  # whether it was given to a loader with seed_samples=True
    _snapshots = False  # whether its last loader keeps the states that it took while fetching ahead
    _cycle_unknown = True  # until its first loop is known to have been read without itertools.cycle
    _repeats = 0  # the loops in a row that the last set_epoch has sent to one place again
    _glimpses: tuple[Any, int] = None, 0  # where the last loops of one batch began, and how many they were

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self.comparison = Comparison()

    def warn(self, message: str | None) -> None:
        """Once for this sampler."""
        if message and message not in self._warned:
            self._warned.add(message)
            callers.warn(message)

    def beginning(self, schedule: Schedule, before: Track, cursor: Cursor) -> bool:
        """An iteration is about to begin. The result says whether to call `going_on`."""
        order, old = cursor.shard.order, before.cursor
        if order.numbered and order.gives_batches() and (cursor.batching or trainers.batches_it()):
            self.warn(_BATCHED_AGAIN)
        if cursor.shared:
            self.warn(trainers.sharded_draw(schedule))
        if order.lanes:
            self.warn(lanes.lost_gain(schedule, cursor))
        if cursor.look:
            return False
        self._snapshots = "torchdata" in sys.modules and trainers.keeps_snapshots()
        if not old and not self.integrated:
            self.warn(trainers.first_loop(cursor, bool(before.resumes), schedule.loaded))
        if self.seeds_samples:
            self.warn(trainers.lost_sample_seeds())
        if old and schedule.endless and before.plan.succession == "next_epoch" and _overlaps(old, cursor):
            raise RuntimeError(_OVERLAP)
        chosen = before.plan.redirected or not old
        again = old and not chosen and before.plan.asked is not None and old.origin == cursor.origin and order.random
        self._repeats = self._repeats + (old.batches > 1) if old and again and old.shard.seed == schedule.seed else 0
        if self._cycle_unknown:
            self._cycle_unknown = not schedule.endless and _may_be_cycled(cursor)
        compared = has_process_group() and self.comparison.beginning(schedule, cursor)
        return compared or self._repeats > 1 or self._cycle_unknown

    def going_on(self, cursor: Cursor) -> None:
        """Its loop has asked for a second batch, or has been told that there is none."""
        replayed = self._cycle_unknown and (cursor.shard.order.random or cursor.origin.position)
        if replayed and any(isinstance(holder, itertools.cycle) for holder in gc.get_referrers(cursor.iterator())):
            raise RuntimeError(_CYCLED)
        self._cycle_unknown = False
        self.warn(_SAME_EPOCH if self._repeats > 1 else None)
        self.comparison.going_on()

    def dropped(self, cursor: Cursor) -> None:
        """It was let go of after one batch, while no other iteration was running."""
        place, count = self._glimpses
        count = count + 1 if place == (here := (cursor.origin, cursor.shard.seed)) else 1
        self._glimpses = here, count
        self.warn(_ONE_BATCH if count > 2 else None)

    def overtaken(self, cursor: Cursor, by: Cursor) -> None:
        """The state followed it, and another iteration has moved since."""
        if cursor.saved:
            raise RuntimeError(_SIDE_BY_SIDE.format("and the state that was just taken describes the other one"))
        if cursor.origin == by.origin and cursor.batches == by.batches > 1 and cursor.shard.order.random:
            raise RuntimeError(_SIDE_BY_SIDE.format("and yield the same samples"))

    def setting_epoch(self, schedule: Schedule, epoch: int) -> None:
        self._glimpses = None, 0
        if not self.integrated:
            self.warn(trainers.under_lightning(schedule, epoch))

    def steering(self, schedule: Schedule) -> None:
        """Call before a reweight, a seek or a skip."""
        if self._snapshots and schedule.progress.now().cursor:
            raise RuntimeError(_STALE)


def watch_of(source: Any) -> Watch:
    return (source if isinstance(source, Schedule) else schedule_of(source)).progress.observer
