"""Where a sampler's next iteration starts, and what its state says. docs/loops.md gives the rules as a table."""

from typing import Literal, NamedTuple

from .cursor import FINISHED, Cursor, Point

# What follows an iteration that nothing redirects. After "next", the next epoch if it finished, and else its own
# start. After "same", the start of its epoch or its own start. After "onward", the point where it stopped.
Sequel = Literal["next", "same", "onward"]


class _Count(NamedTuple):
    """A caller that counts epochs from below a loaded state's, as wrappers that restart at 0 do."""

    said: int  # its latest number
    meant: int  # the epoch that this stands for


class Bookmark:
    """Follows one iteration, and the calls of `set_epoch` and `load` around it."""

    cursor: Cursor | None = None
    redirected = False  # whether set_epoch came after the cursor began
    repeats = 0  # the iterations just before the cursor's that started where it did
    _start = Point(0, 0)
    _loaded: Point | None = None  # in force until an iteration finishes or moves past its epoch
    _asked: int | None = None  # the epoch last set
    _asked_at: int | None = None  # what the cursor had delivered by then; None if a later one has drawn
    _count: _Count | None = None

    def __init__(self, sequel: Sequel) -> None:
        self._sequel = sequel

    def _just_asked(self) -> int | None:
        """The epoch last set, if no sample was drawn since."""
        return self._asked if self._asked_at == (self.cursor.items if self.cursor else 0) else None

    def _follow(self, cursor: Cursor | None) -> None:
        self._asked_at = None if self._just_asked() is None else 0
        self.cursor, self.redirected = cursor, False

    def _after(self, epoch: int) -> Point:
        return Point(epoch + (self._sequel != "same"), 0)

    def _resume(self, loaded: Point, asked: int | None) -> Point:
        if asked is not None and asked > loaded.epoch:
            return Point(asked, 0)
        return self._after(loaded.epoch) if loaded.position == FINISHED and asked != loaded.epoch else loaded

    def start(self) -> Point:
        """Where the next iteration starts."""
        cursor = self.cursor
        if cursor and cursor.finished:
            if self._asked is not None and (self.redirected or self._asked == cursor.shard.epoch):
                return Point(self._asked, 0)
            return self._after(cursor.shard.epoch)
        return cursor.point if cursor and self._sequel == "onward" else self._start

    def following(self) -> Cursor | None:
        """The iteration that the state describes, unless a load or a `set_epoch` is newer."""
        return None if self.redirected and self._just_asked() is not None else self.cursor

    def saved(self) -> Point:
        """The point that a state holds."""
        if cursor := self.following():
            return cursor.point
        asked = self._just_asked()
        return self._loaded if self._loaded and (asked is None or asked <= self._loaded.epoch) else self.start()

    @property
    def resumes(self) -> Point | None:
        """The point loaded, if nothing has been drawn since."""
        return None if self.cursor else self._loaded

    def forget_epochs(self) -> None:
        """As if `set_epoch` had never been called."""
        self._asked = self._count = None

    def set_epoch(self, epoch: int) -> None:
        if self.cursor and self.cursor.finished:
            self._loaded = None
        count = self._count
        if count and 0 <= epoch - count.said <= 1 and not (self._loaded and self._loaded.epoch == epoch):
            self._count = _Count(epoch, count.meant + epoch - count.said)
            epoch = self._count.meant
        self._asked, self._asked_at = epoch, self.cursor.items if self.cursor else 0
        self._start = self._resume(self._loaded, epoch) if self._loaded else Point(epoch, 0)
        self.redirected = True

    def load(self, point: Point) -> None:
        if (count := self._count) and count.meant != point.epoch:
            self._asked, self._count = count.said if self._asked == count.meant else self._asked, None
        self._follow(None)
        self._loaded, self._start = point, self._resume(point, self._just_asked())

    def begin(self, cursor: Cursor, start: Point) -> "Bookmark":
        """A bookmark that follows an iteration from `start`. This one stays as it is, in case that is a peek."""
        new = Bookmark(self._sequel)
        new.__dict__.update(self.__dict__)
        spent = self.cursor and self.cursor.finished
        if spent or (self._loaded and self._loaded.epoch < start.epoch == self._asked):
            new._loaded = None
        if (asked := self._just_asked()) is not None and not (self._count and self._count.meant == asked):
            new._count = _Count(asked, start.epoch) if self._loaded and asked < self._loaded.epoch else None
        new._start = start
        new._follow(cursor)
        return new
