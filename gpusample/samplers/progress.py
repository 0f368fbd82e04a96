"""Decides which of a sampler's iterations its state follows, and warns of loops that see the same samples again."""

from typing import Any, NamedTuple

from ..basics import callers
from .bookmark import Bookmark, Sequel
from .cursor import FINISHED, Cursor, Point
from .trainers import CALLBACK

_ABANDONED = (
    "this gpusample sampler starts from the same place for the third time, because no iteration ran to its end. "
    "To see new samples call set_epoch before each iteration, or pass epoch_size and finish each epoch"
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
    'epoch. Start the loop at state["epoch"]; with Lightning, use ' + CALLBACK + ". To go on, seek(0) after set_epoch"
)


class _Paused(NamedTuple):
    """A running iteration that a newer one has displaced, and how much it had delivered then."""

    bookmark: Bookmark
    cursor: Cursor
    items: int


class Progress:
    """The state follows the iteration that moved last. One that was only a look leaves no trace."""

    def __init__(self, sequel: Sequel = "next") -> None:
        self._now = Bookmark(sequel)
        self._before: Bookmark | None = None  # what the followed iteration displaced
        self._paused: list[_Paused] = []  # oldest first
        self._peeked: tuple[Bookmark, Point] | None = None  # what the last peek left, and the state's point then
        self._warned: set[str] = set()
        self._cycling = False

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_now": self.bookmark(), "_before": None, "_paused": [], "_peeked": None}

    def warn(self, message: str) -> None:
        """Once for this sampler."""
        if message not in self._warned:
            self._warned.add(message)
            callers.warn(message)

    def _switch(self, bookmark: Bookmark) -> None:
        old, cursor = self._now, self._now.cursor
        self._paused = [paused for paused in self._paused if paused.bookmark is not bookmark]
        if cursor and cursor.running:
            self._paused.append(_Paused(old, cursor, cursor.items))
        self._now, self._before = bookmark, None

    def bookmark(self) -> Bookmark:
        """That of the iteration that moved last."""
        for paused in self._paused:
            if paused.cursor.items != paused.items or paused.cursor.ended:
                other = self._now.cursor
                self._switch(paused.bookmark)
                if other and other.items > 1 and (other.shard.order.random or other.saved):
                    self.warn(_SIDE_BY_SIDE)
                break
        return self._now

    def _running(self) -> list[Cursor]:
        cursor = self.bookmark().cursor
        return [paused.cursor for paused in self._paused] + ([cursor] if cursor and cursor.running else [])

    def interrupt(self) -> None:
        """Make every running iteration look at its settings again before its next item."""
        for cursor in self._running():
            cursor.interrupt()

    @property
    def cycling(self) -> bool:
        """Whether `set_epoch` is ignored, so that each finished epoch leads to the next."""
        return self._cycling

    @cycling.setter
    def cycling(self, value: bool) -> None:
        self._cycling = value
        self.bookmark().forget_epochs()

    def set_epoch(self, epoch: int) -> None:
        if self._cycling:
            return
        for bookmark in (self.bookmark(), *(paused.bookmark for paused in self._paused)):
            bookmark.set_epoch(epoch)
        self._before = self._peeked = None

    def load(self, point: Point) -> None:
        """Running iterations go on from here too."""
        for cursor in self._running():
            cursor.interrupt()
            cursor.running = False
        self._paused, self._before, self._peeked = [], None, None
        self._now.load(point)

    def next_start(self, redirected: Cursor | None = None) -> tuple[Bookmark, Point]:
        """The bookmark that a new iteration goes by, and where that starts. `redirected` is one that a load stopped."""
        bookmark = self.bookmark()
        if self._peeked and self._peeked[1] == bookmark.saved() and callers.inside_a_peek():
            bookmark = self._peeked[0]  # peek after peek is somebody's way to draw, so each knows of the last
        if redirected and (saved := bookmark.saved()).position == FINISHED and saved.epoch >= redirected.shard.epoch:
            return bookmark, saved  # a loop that is sent to its epoch's end stops there
        return bookmark, bookmark.start()

    def begin(self, cursor: Cursor, base: Bookmark, start: Point) -> None:
        bookmark, before = base.begin(cursor, start), self._now
        complaint = self._judge(base, bookmark, cursor)
        self._switch(bookmark)
        self._before, self._peeked = before, None
        if complaint:
            self.warn(complaint)

    @staticmethod
    def _judge(base: Bookmark, bookmark: Bookmark, new: Cursor) -> str | None:
        """Count a start that repeats the last one, and say what is wrong with it."""
        old, loaded, bookmark.repeats = base.cursor, base.resumes, 0
        if loaded and 0 < loaded.position < FINISHED and loaded.epoch < new.origin.epoch:
            return _DROPPED.format(loaded, new.origin.epoch)
        if old and old.shard.length is None and old.shard.seed == new.shard.seed and not loaded:
            gap = (new.origin.epoch - old.origin.epoch) * old.shard.order.length + new.origin.position
            if old.origin.epoch < new.origin.epoch and gap < old.point.position and old.shard.order.random:
                return _OVERLAP
        if not old or not old.items or (old.origin, old.shard.seed) != (new.origin, new.shard.seed):
            return None
        if old.shard.order.description != new.shard.order.description:
            return None
        abandoned, batched = not old.finished, old.owner and new.owner
        if abandoned and batched and (old.owner() is not new.owner() or old.batching != new.batching):
            return None if callers.inside_a_peek() else _RESTARTED
        unasked = abandoned and not base.redirected
        if old.running or not (unasked or new.shard.order.random):
            return None
        bookmark.repeats = base.repeats + 1
        return None if bookmark.repeats < 2 else _ABANDONED if unasked else _SAME_EPOCH

    def stop(self, cursor: Cursor, peek: bool = False) -> None:
        """An iteration has ended, or its iterator is gone."""
        now, cursor.running = self._now, False
        if self._paused:
            now = self.bookmark()
            self._paused = [paused for paused in self._paused if paused.cursor is not cursor]
        before, self._before = (self._before, None) if now.cursor is cursor else (None, self._before)
        if before and (peek or (not cursor.ended and self._was_a_look(cursor, before.following()))):
            self._switch(before)
            self._peeked = (now, before.saved()) if peek else None

    @staticmethod
    def _was_a_look(dropped: Cursor, outer: Cursor | None) -> bool:
        """Whether it ran inside a loop that is still running, and took one item or stayed behind that loop."""
        return outer is not None and outer.running and (dropped.items <= 1 or dropped.point <= outer.point)
