"""Decides which of a sampler's iterations its state follows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ..orders.base import Order
from .cursor import Cursor, Status
from .plan import FINISHED, Plan, Point


class Track(NamedTuple):
    """An iteration, and the plan as it stood when that had delivered so many items."""

    plan: Plan
    cursor: Cursor | None = None
    items: int = 0

    def now(self) -> "Track":
        plan, cursor, items = self
        if cursor and cursor.items != items:
            plan, items = plan.draw(cursor.point), cursor.items
        return Track(plan.finish(cursor.origin.epoch) if cursor and cursor.finished else plan, cursor, items)

    def then(self, event: Callable[[Plan], Plan]) -> "Track":
        track = self.now()
        return track._replace(plan=event(track.plan))

    @property
    def running(self) -> bool:
        return self.cursor is not None and self.cursor.status == "running"

    @property
    def followed(self) -> Cursor | None:
        """The iteration that the state describes, unless a `set_epoch` is newer."""
        return None if self.plan.redirected and self.plan.fresh else self.cursor

    @property
    def point(self) -> Point:
        """What a state holds."""
        return cursor.point if (cursor := self.followed) else self.plan.resting_point

    @property
    def resumes(self) -> Point | None:
        """The point loaded, if no iteration has begun since."""
        return None if self.cursor else self.plan.loaded


class Observer:
    """Is told what happens, so that it may warn or raise. This one is silent."""

    def beginning(self, schedule: Any, before: Track, cursor: Cursor) -> None:
        """An iteration is about to begin."""

    def going_on(self, cursor: Cursor) -> None:
        """It has been asked for more after its first items."""

    def ended(self) -> None:
        """Its loop is being told that there is no more."""

    def peeked(self, cursor: Cursor) -> None:
        """It was a peek, and has been undone."""

    def overtaken(self, cursor: Cursor) -> None:
        """An older iteration has moved since this one began."""


class Progress:
    """The state follows the iteration that moved last. One that was only a look leaves no trace."""

    observer = Observer()
    cycling = False
    _newest: Cursor | None = None  # the iteration that began last, for as long as it could prove to be a peek

    def __init__(self, plan: Plan) -> None:
        self._tracks = [Track(plan)]  # the state follows the last. Earlier ones still run, or await a peek's undoing

    def __getstate__(self) -> dict[str, Any]:
        self.catch_up()
        return self.__dict__ | {"_tracks": self._tracks[-1:], "_newest": None}

    def follow(self, cursor: Cursor | None) -> None:
        if cursor is not self._tracks[-1].cursor and any(track.cursor is cursor for track in self._tracks):
            self._tracks[-1], self._newest = self._tracks[-1].now(), None
            self._tracks.sort(key=lambda track: track.cursor is cursor)

    def catch_up(self, ending: Cursor | None = None) -> None:
        """Follow any older iteration that has moved."""
        for _, cursor, items in self._tracks[:-1]:
            if cursor and cursor.status == "running" and (cursor.items != items or cursor is ending):
                other = self._tracks[-1].cursor
                self.follow(cursor)
                if other:
                    self.observer.overtaken(other)

    def now(self) -> Track:
        self.catch_up()
        return self._tracks[-1].now()

    def interrupt(self, status: Status = "running") -> None:
        """Make every running iteration look at its settings again before its next item."""
        self.catch_up()
        for track in self._tracks:
            if track.cursor and track.running:
                track.cursor.interrupt()
                track.cursor.status = status

    def reorder(self, order: Order) -> None:
        """Give the iterations an order that has the same past as theirs."""
        self.interrupt()
        for cursor in filter(None, (track.cursor for track in self._tracks)):
            cursor.shard = replace(cursor.shard, order=order)

    def cycle(self, on: bool) -> None:
        """Ignore `set_epoch`, so that each finished epoch leads to the next; or heed it again."""
        self.cycling = on
        self._tracks[-1] = self.now().then(lambda plan: plan._replace(asked=None, fresh=False, shift=None))

    def set_epoch(self, epoch: int) -> None:
        if not self.cycling:
            self.catch_up()
            self._tracks = [track.then(lambda plan: plan.set_epoch(epoch)) for track in self._tracks]

    def load(self, point: Point) -> None:
        """Running iterations go on from here too."""
        self.interrupt("redirected")
        self._tracks, self._newest = [Track(self.now().plan.load(point))], None

    def next_start(self, redirected: Cursor | None) -> Point:
        """Where a new or redirected iteration starts. A redirected one that is sent to its epoch's end stops there."""
        track = self.now()
        stops = redirected and track.point.position == FINISHED and track.point.epoch >= redirected.origin.epoch
        return track.point if stops else track.plan.start

    def begin(self, cursor: Cursor, start: Point) -> None:
        before = self.now()
        running = [track for track in self._tracks[:-1] if track.running]
        self._tracks, self._newest = [*running, before, Track(before.plan.begin(start), cursor)], cursor

    def undo(self, cursor: Cursor) -> None:
        if cursor is self._newest:
            self.follow(self._tracks[-2].cursor)

    def stop(self, cursor: Cursor, status: Status) -> None:
        """An iteration dropped inside a running loop is undone, unless it took several items and passed that loop."""
        try:
            self.catch_up(cursor if status == "ended" else None)
        finally:
            cursor.status = status
        outer = self._tracks[-2].now() if status != "ended" and cursor is self._newest else None
        if outer and outer.running and outer.followed and (cursor.items <= 1 or cursor.point <= outer.point):
            self.undo(cursor)
