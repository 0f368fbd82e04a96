"""Loops that probably see other samples than were meant, and ranks that disagree."""

import linecache
import re
import sys
import weakref
from typing import Any, cast

from ..basics import callers
from ..basics.agreement import Agreement
from ..basics.distributed import has_process_group
from ..reading import peeks
from ..reading.cursor import Cursor
from ..reading.plan import FINISHED, Point
from ..reading.progress import Observer, Track
from ..reading.ranks import EVERYONE
from ..reading.schedule import Schedule, schedule_of
from ..reading.shard import Shard
from . import lanes, trainers

_ABANDONED = (
    "this gpusample sampler starts from the same place for the third time, because no iteration ran to its end. "
    "To see new samples, keep one iterator, or call set_epoch with a new number before each iteration"
)
_PEEKED = (
    "next(iter(...)) has shown the batch at the same place of this gpusample sampler for the third time. It never "
    "moves on: to train, keep one iterator and call next on that"
)
_SAME_EPOCH = (
    "this gpusample sampler gives the same shuffled epoch for the third time. Call set_epoch with a new number before "
    "each iteration. If you mean to repeat it, call the sampler's seek(0) before each"
)
_SIDE_BY_SIDE = (
    "two iterations of one gpusample sampler or loader are running side by side. They yield the same samples, and the "
    "state describes only the one that moved last. Give each a loader and a sampler of its own, with different seeds"
)
_RESTARTED = (
    "this gpusample sampler was left in mid-epoch, and another loader or batch size is now starting that epoch again. "
    "To continue where it stopped, call sampler.load_state_dict(sampler.state_dict()) first. To start again, seek(0)"
)
_OVERLAP = (
    "this endless gpusample sampler has already read into the epoch that set_epoch chose, so samples come again. "
    "Keep one iterator for the whole run, or pass epoch_size instead of endless=True"
)
_DROPPED = (
    "this gpusample sampler loaded position {0.position} of epoch {0.epoch}, and set_epoch({1}) drops the rest of that "
    'epoch. Start the loop at state["epoch"]; with Lightning, use {2}. To go on, seek(0) after set_epoch'
)
_BATCHED_AGAIN = (
    "this gpusample sampler's batches are being batched again, so the dataset gets a list for each index. Pass it "
    "to the loader as batch_sampler=, with no batch_size"
)
_CYCLED = (
    "itertools.cycle stores the first pass of this gpusample sampler and replays it, so the order never changes, the "
    "state stops, and after a resume only the rest of one epoch is ever seen. Use an endless sampler instead"
)
_OTHER_READER = (
    "something other than this gpusample loader is reading its sampler, perhaps ahead of training, so a resume from "
    f"this state may skip batches. With Accelerate, use {trainers.PREPARE}"
)
_DISAGREE = (
    "the ranks share a gpusample sampler but disagree on it, so samples will be lost and others doubled: this rank has "
    "'{}' and another '{}'. Give every rank the same seed= and the whole dataset. If each is meant to read a sequence "
    "of its own, pass num_replicas=1 and do not shard it"
)
_REWEIGHTED = (
    "the ranks have reweighted a gpusample mixture differently, so samples will be lost and others doubled: this rank "
    "at {:.200}, and another at {:.200}. Call reweight on every rank at the same step, with the same weights"
)
_STALE = (
    "torchdata's loader with workers saves states from before this reweight for its next few steps, and a resume from "
    "one of those has the old weights. Use gpusample.DataLoader"
)
_BATCHERS = ("BatchSampler.__iter__", "_BatchSamplerIterator.")  # torch's, and torchdata's


def _start_of(cursor: Cursor) -> tuple[Point, int, str]:
    return cursor.origin, cursor.shard.seed, cursor.shard.order.description


def _overlaps(old: Cursor, new: Cursor) -> bool:
    """Whether an endless iteration has read past the start of a later epoch."""
    order, epochs = old.shard.order, new.origin.epoch - old.origin.epoch
    alike = old.shard.length is None and old.shard.seed == new.shard.seed and order.random
    return alike and epochs > 0 and epochs * order.length + new.origin.position < old.point.position


class Watch(Observer):
    """Watches one sampler."""

    integrated = False  # whether an integration looks after it under the trainer that is running
    seeds_samples = False  # whether it was given to a loader with seed_samples=True
    _snapshots = False  # whether its loader keeps the states that it took while fetching ahead
    _restarted: Cursor | None = None  # an iteration that restarted an epoch; it warns unless it is a peek
    _peek: Any = None  # where the newest iteration began, and the state's point then

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._agreement = self._reweight = Agreement()
        self._peeks = self._reweights = 0
        self._repeats: Any = weakref.WeakKeyDictionary()  # for each iteration, how many in a row had the same start

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_repeats": {}, "_restarted": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _repeats=weakref.WeakKeyDictionary())

    def warn(self, message: str | None) -> None:
        """Once for this sampler."""
        if message and message not in self._warned:
            self._warned.add(message)
            callers.warn(message)

    def beginning(self, schedule: Schedule, before: Track, cursor: Cursor) -> None:
        shard = cursor.shard
        self._snapshots = callers.frame_of("_StatefulMultiProcessingDataLoaderIter.") is not None
        if "torchdata" in sys.modules and callers.frame_of("_Stateful", "StatefulDataLoader."):
            trainers.check_version("torchdata")
        if shard.order.gives_batches() and (cursor.batching or callers.frame_of(*_BATCHERS)):
            self.warn(_BATCHED_AGAIN)
        if shard.world > 1 or schedule.presharded.step > 1:
            self.warn(trainers.sharded_draw(schedule))
            self.warn(shard.order.advice(shard.world))
        self.warn(lanes.lost_gain(schedule, cursor))
        if shard.order.lanes:
            self.warn(lanes.scattered(getattr(cursor.owner and cursor.owner(), "dataset", schedule.dataset)))
        if before.resumes and shard.position:
            trainers.refuse_second_skip()
        if not (shard.epoch or before.cursor or schedule.loaded) and shard.order.random:
            self.warn(trainers.first_epoch())
        if self.seeds_samples:
            self.warn(trainers.lost_sample_seeds())
        if has_process_group():
            self._compare_ranks(schedule, shard)
        self.warn(self._lost_or_repeated(before, cursor))
        peek = _start_of(cursor), before.point, before.cursor and id(before.cursor)
        self._peeks, self._peek = self._peeks * (peek == self._peek), peek

    def _lost_or_repeated(self, before: Track, new: Cursor) -> str | None:
        old, loaded = before.cursor, before.resumes
        if loaded and 0 < loaded.position < FINISHED and loaded.epoch < new.origin.epoch:
            return _DROPPED.format(loaded, new.origin.epoch, trainers.CALLBACK)
        if old and _overlaps(old, new):
            return _OVERLAP
        if not old or not old.items or _start_of(old) != _start_of(new):
            return None
        abandoned = not old.finished
        if abandoned and old.owner and new.owner and (old.owner() is not new.owner() or old.batching != new.batching):
            self._restarted = new
            return None if peeks.calls_of_next() else _RESTARTED
        unasked = abandoned and not before.plan.redirected
        if before.running or not (unasked or new.shard.order.random):
            return None
        self._repeats[new] = self._repeats.get(old, 0) + 1
        return None if self._repeats[new] < 2 else _ABANDONED if unasked else _SAME_EPOCH

    def setting_epoch(self, schedule: Schedule, epoch: int) -> None:
        for message in trainers.under_lightning(schedule, epoch, self.integrated):
            self.warn(message)

    def going_on(self, cursor: Cursor) -> None:
        if cursor is self._restarted:
            self.warn(_RESTARTED)

    def peeked(self, cursor: Cursor) -> None:
        self._peeks += 1
        self.warn(_PEEKED if self._peeks > 2 else None)

    def overtaken(self, cursor: Cursor) -> None:
        if cursor.items > 1 and (cursor.shard.order.random or cursor.saved):
            self.warn(_SIDE_BY_SIDE)

    def ended(self) -> None:
        self._dispute(self._agreement.look())

    def _compare_ranks(self, schedule: Schedule, shard: Shard) -> None:
        """At the first draw, say what this rank reads. Later, look whether another has said something else."""
        if self._agreement.mine:
            return self._dispute(self._agreement.look())
        if (peers := EVERYONE if trainers.shards_it() else schedule.ranks.peers()) is not None:
            fields = schedule.fields(schedule.describe(shard.order, shard.seed, shard.epoch, 0))
            fields |= {"seed": str(shard.seed)} if shard.order.random else {}
            sequence = " ".join(f"{name}={value}" for name, value in fields.items()).removeprefix("kind=")
            self._dispute(self._agreement.state((peers, shard.epoch, schedule.loaded), sequence))

    def reweighting(self, schedule: Schedule, consumed: int, text: str | None = None) -> None:
        """Say this rank's new weights. Without any, look whether another rank has set some that this one has not."""
        self.warn(_STALE if text and self._snapshots and schedule.progress.now().running else None)
        if not has_process_group() or (peers := schedule.ranks.peers()) is None:
            return
        other, mine = self._reweight.look() if self._reweights else None, self._reweight.mine
        if text and not other:
            self._reweight, self._reweights = self._agreement.about(self._reweights), self._reweights + 1
            other = self._reweight.state(peers, mine := f"{consumed} with {text}")
        elif not other:
            said = self._agreement.about(self._reweights).overhear(peers)
            other, mine = said if said and int(said.split()[0]) < consumed else None, "no such place"
        self.warn(other and _REWEIGHTED.format(mine, other))

    def _dispute(self, other: str | None) -> None:
        self.warn(other and _DISAGREE.format(self._agreement.mine, other))


def watch_of(source: Any) -> Watch:
    return cast(Watch, (source if isinstance(source, Schedule) else schedule_of(source)).progress.observer)


def check_cycle(schedule: Schedule) -> None:
    """Call in `__iter__`."""
    frame = None if schedule.endless else next(callers.users_frames(), None)
    if frame and "cycle" in frame.f_code.co_names:
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        watch_of(schedule).warn(_CYCLED if re.search(r"\bcycle\(", line) else None)


def check_reader(schedule: Schedule, source: Any) -> None:
    """Call when a loader of that sampler or batch sampler is asked for its state."""
    track = schedule.progress.now()
    if track.running and (cursor := track.followed) and not (cursor.owner and cursor.owner() is not source):
        watch_of(schedule).warn(_OTHER_READER)
