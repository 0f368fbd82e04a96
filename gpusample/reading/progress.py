"""Decides which of a sampler's iterations its state follows, and where the next one starts."""

from dataclasses import dataclass, replace
from typing import Any

from ..orders.base import Order
from .cursor import Cursor, Status
from .plan import Plan, Point

READ_AHEAD = (
    "another library's loader has read ahead of training in this gpusample sampler, so the place of the last batch "
    "that was trained on is unknown. Use gpusample.DataLoader, and with Accelerate give that to "
    "gpusample.integrations.accelerate.prepare_loader"
)


@dataclass(slots=True)
class Track:
    """An iteration, if there has been one since the last load, and the plan that it and later calls have left."""

    plan: Plan
    cursor: Cursor | None = None
    asked_at: int = 0  # the items that it had delivered at the last `set_epoch`
    seen: int = 0  # and when the state last stopped following it

    def settled(self) -> Plan:
        """The plan as the items so far have changed it, whether or not the loop goes on."""
        plan, cursor = self.plan, self.cursor
        if cursor is None:
            return plan
        if (plan.fresh or plan.succession == "continue") and cursor.items != self.asked_at:
            plan = plan.draw(cursor.point)
        return plan.finish(cursor.origin.epoch) if cursor.finished else plan

    def for_next_loop(self) -> Plan:
        """The plan if the loop has been left, which makes no difference once it has finished."""
        plan, cursor = self.settled(), self.cursor
        if cursor is None or plan.redirected or plan.succession != "next_epoch" or cursor.finished:
            return plan
        if cursor.batches <= 1 and not cursor.goes_on:
            return plan
        if not (cursor.stream or cursor.goes_on):
            return plan.leave(cursor.origin.epoch, cursor.size * cursor.unit, cursor.shared)
        if cursor.ahead:
            raise RuntimeError(f"this loop must go on from where the last one was left, but {READ_AHEAD}")
        return plan._replace(start=cursor.point, loaded=None)

    @property
    def running(self) -> bool:
        return self.cursor is not None and self.cursor.status == "running"

    @property
    def followed(self) -> Cursor | None:
        """The iteration that the state describes, unless a `set_epoch` is newer than its last item."""
        cursor = self.cursor
        return None if cursor and self.plan.redirected and cursor.items == self.asked_at else cursor

    @property
    def point(self) -> Point:
        """What a state holds."""
        return cursor.point if (cursor := self.followed) else self.settled().resting_point

    @property
    def resumes(self) -> Point | None:
        """The point loaded, if no iteration has begun since."""
        return None if self.cursor else self.plan.loaded


class Progress:
    """The state follows the iteration that moved last. One that was only a look leaves no trace."""

    observer: Any  # the sampler's `diagnostics.loops.Watch`, which is told what happens so that it may warn or raise

    # An integration pauses a sampler between its trainer's fetches. Meanwhile every new iteration is a look, and
    # `set_epoch` only leaves its number in `unheeded`, since the trainer's count of epochs may not be the sampler's.
    paused = False
    unheeded: int | None = None

    def __init__(self, plan: Plan) -> None:
        self.track = Track(plan)  # the one that the state follows
        self.others: list[Track] = []  # those that are still running
        self._before: Track | None = None  # the one before `track`, for as long as that could prove to be a peek

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"track": self.now(), "others": [], "_before": None, "paused": False}

    def _switch(self, track: Track) -> None:
        old, self.track, self._before = self.track, track, None
        old.seen = old.cursor.items if old.cursor else 0
        self.others = [one for one in (*self.others, old) if one.running and one is not track]

    def follow(self, cursor: Cursor) -> None:
        """An iteration has moved."""
        for track in self.others:
            if track.cursor is cursor:
                other = self.track.cursor
                self._switch(track)
                if other:
                    self.observer.overtaken(other, cursor)

    def now(self) -> Track:
        """The iteration of a sampler itself runs no code for each item, so this looks whether one has moved."""
        for track in self.others:
            if track.cursor and track.running and track.cursor.fetched is None and track.cursor.items != track.seen:
                self.follow(track.cursor)
        return self.track

    def running(self) -> list[Cursor]:
        return [track.cursor for track in (self.now(), *self.others) if track.cursor and track.running]

    def interrupt(self, status: Status = "running") -> None:
        """Make every running iteration look at its settings again before its next item."""
        for cursor in self.running():
            cursor.interrupt()
            cursor.status = status

    def reorder(self, order: Order) -> None:
        """Give the iterations an order that has the same past as theirs, and other weights from now on."""
        self.interrupt()
        for cursor in filter(None, (self.track.cursor, *self.running())):
            cursor.shard = replace(cursor.shard, order=order)
        if followed := self.track.followed:
            followed.goes_on = True

    def set_epoch(self, epoch: int) -> None:
        if self.paused:
            self.unheeded = epoch
            return
        for track in {id(one): one for one in (self.now(), self._before, *self.others) if one}.values():
            track.plan, track.asked_at = track.settled().set_epoch(epoch), track.cursor.items if track.cursor else 0

    def load(self, point: Point) -> None:
        """Running iterations go on from here too."""
        self.restart(self.now().settled().load(point))

    def restart(self, plan: Plan) -> None:
        self.interrupt("redirected")
        self.track, self.others, self._before = Track(plan), [], None

    def begin(self, cursor: Cursor, plan: Plan) -> None:
        before = self.track
        if self.others or before.running:
            self._switch(before)
            self.others += [before] * before.running
        self.track, self._before = Track(plan, cursor), before

    def undo(self, cursor: Cursor) -> None:
        if cursor is self.track.cursor and self._before:
            self._switch(self._before)

    def stop(self, cursor: Cursor, status: Status, peek: bool = False) -> None:
        """A peek is undone. So is any loop of one batch that was dropped while another was running."""
        try:
            if status == "ended" and self.others:
                self.follow(cursor)
        finally:
            cursor.status = status
        if status != "ended" and cursor is self.now().cursor and cursor.batches <= 1:
            inside = self._before is not None and self._before.running and self._before.followed
            if peek or inside:
                self.undo(cursor)
            if not inside:
                self.observer.dropped(cursor)
